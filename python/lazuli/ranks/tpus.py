"""Gives each process of a job its TPU chip, and learns which of XLA's devices each rank has."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from lazuli import _native
from lazuli.ranks import calls, jobs, place
from lazuli.ranks.transport import Transport
from lazuli.tpu import chips, native, variables

_MOST_PROCESSES = 128  # LZ_MAX_DEVICES


@contextlib.contextmanager
def _everyone(purpose: str) -> Iterator[Transport]:
    job = jobs.of_process()
    ranks = tuple(range(job.place.size))
    with job.meet(calls.describe(purpose), ranks, ranks) as transport:
        yield transport


def prepare() -> None:
    """Before libtpu is loaded."""
    here = place.of_process()
    if here.size == 1:
        own = variables.for_lone_process()
    else:
        own = variables.for_rank(here.local_rank, here.local_size, here.size)
        # libtpu would wait for the others too, but could not be told that one has ended.
        with _everyone("the start of the TPUs"):
            pass
    os.environ.update(own | variables.for_compiler(chips.generation()))


def join() -> None:
    """Once it has started. The ranks of a larger job than the core can number talk through the host."""
    size = place.of_process().size
    if not 1 < size <= _MOST_PROCESSES:
        return
    own = ctypes.c_int()
    native.call(_native.core(), "lz_device_id", 0, own)
    with _everyone("the numbering of the TPUs") as transport:
        ids = [int(text) for text in transport.exchange(str(own.value).encode())]
        native.call(_native.core(), "lz_runtime_join", (ctypes.c_int * size)(*ids), size)
    jobs.of_process().has_joined_devices = True
