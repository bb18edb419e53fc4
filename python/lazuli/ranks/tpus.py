"""Gives each process of a job its TPU chip, and learns which of XLA's devices each rank has."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from lazuli import _native
from lazuli.ranks import jobs, place
from lazuli.tpu import chips, variables


@contextlib.contextmanager
def taking_one_chip() -> Iterator[None]:
    """If libtpu starts in here, it takes only the first visible chip, unless the user has given a grid."""
    if _native.core().lz_runtime_is_started() or "TPU_CHIPS_PER_PROCESS_BOUNDS" in os.environ:
        yield
        return
    given = os.environ.get("TPU_VISIBLE_CHIPS")
    os.environ["TPU_VISIBLE_CHIPS"] = str(chips.visible()[0])
    try:
        yield
    finally:
        if not _native.core().lz_runtime_is_started():  # A later `spawn` may still have them all.
            del os.environ["TPU_VISIBLE_CHIPS"]
            os.environ.update({"TPU_VISIBLE_CHIPS": given} if given else {})


def prepare() -> None:
    """Before libtpu is loaded."""
    here = place.of_process()
    if here.size == 1:
        own = variables.for_lone_process()
    else:
        if place.shares_device and here.local_size == 1:
            own = variables.for_whole_host(here.size)
        else:
            own = variables.for_rank(here.local_rank, here.local_size, here.size)
        # libtpu would wait for the others too, but could not be told that one has ended.
        jobs.exchange_among_processes("the start of the TPUs")
    os.environ.update(own | variables.for_compiler(chips.generation()))


def join() -> None:
    """Once it has started. The ranks of a larger job than the core can number talk through the host."""
    size = place.of_process().size
    if not 1 < size <= jobs.MOST_JOINED or place.shares_device:
        return
    own = ctypes.c_int()
    _native.core().lz_device_id(0, own)
    ids = map(int, jobs.exchange_among_processes("the numbering of the TPUs", str(own.value).encode()))
    _native.core().lz_runtime_join((ctypes.c_int * size)(*ids), size)
    jobs.of_process().has_joined_devices = True
