"""Gives each process of a job its GPU, and lets the plugin find the others through the job's store."""

import ctypes
import os

from torch._C._distributed_c10d import PrefixStore, Store

from lazuli import _c_api
from lazuli.ranks import jobs

_NO_VALUE, _UNREACHABLE = -1, -2  # As in lazuli.h.

# The plugin may call these for as long as the process lives.
_offered: list[_c_api.Store] = []


def callbacks_for(shared: Store) -> _c_api.Store:
    """Keys are written in hexadecimal, since the plugin's are bytes and the store's are text."""

    def put(key: int, key_size: int, value: int, value_size: int) -> bool:
        try:
            shared.set(ctypes.string_at(key, key_size).hex(), ctypes.string_at(value, value_size))  # type: ignore[arg-type]
        except BaseException:  # Nothing may cross the plugin's frames.
            return False
        return True

    def get(key: int, key_size: int, out_value: int, capacity: int) -> int:
        try:
            name = ctypes.string_at(key, key_size).hex()
            if not shared.check([name]):
                return _NO_VALUE
            value = shared.get(name)
        except BaseException:
            return _UNREACHABLE
        if len(value) <= capacity:
            ctypes.memmove(out_value, value, len(value))
        return len(value)

    _offered.append(_c_api.Store(_c_api.StorePut(put), _c_api.StoreGet(get)))
    return _offered[-1]


def choose_and_join(options: _c_api.RuntimeOptions, identifiers: list[str]) -> None:
    """Waits for the other ranks. NCCL refuses ranks that share a GPU, so those talk through the host."""
    job = jobs.of_process()
    here = job.place
    options.has_one_gpu, options.gpu = True, here.local_rank % len(identifiers)
    mine = identifiers[options.gpu] + os.environ.get("NCCL_HOSTID", "")
    taken = set(jobs.exchange_among_processes("the start of the GPUs", mine.encode()))
    job.has_joined_devices = len(taken) == here.size <= jobs.MOST_JOINED
    if job.has_joined_devices:
        options.store = callbacks_for(PrefixStore("pjrt", job.store()))
        options.process_index, options.process_count = here.rank, here.size
