"""Gives each process of a job its TPU chip, and learns which of XLA's devices each rank has."""

import ctypes
import os

from lazuli import _native
from lazuli.ranks import jobs, place
from lazuli.tpu import chips, variables


def prepare() -> None:
    """Before libtpu is loaded."""
    here = place.of_process()
    if here.size == 1:
        own = variables.for_lone_process()
    else:
        own = variables.for_rank(here.local_rank, here.local_size, here.size)
        # libtpu would wait for the others too, but could not be told that one has ended.
        with jobs.meet_all_processes("the start of the TPUs"):
            pass
    os.environ.update(own | variables.for_compiler(chips.generation()))


def join() -> None:
    """Once it has started. The ranks of a larger job than the core can number talk through the host."""
    size = place.of_process().size
    if not 1 < size <= jobs.MOST_JOINED:
        return
    own = ctypes.c_int()
    _native.core().lz_device_id(0, own)
    with jobs.meet_all_processes("the numbering of the TPUs") as transport:
        ids = [int(text) for text in transport.exchange(str(own.value).encode())]
        _native.core().lz_runtime_join((ctypes.c_int * size)(*ids), size)
    jobs.of_process().has_joined_devices = True
