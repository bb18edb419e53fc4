"""Makes one SPMD device of the accelerators of all the processes of a job."""

import ctypes
import json
import os
import secrets

from lazuli import _native, sharding, streams
from lazuli.ranks import jobs, place
from lazuli.tpu import hosts

_is_spanning = False


def _become_rank_of_hosts() -> None:
    """The hosts of a TPU each run the script, with no launcher, and so tell themselves what one would."""
    slice_hosts = hosts.several()
    numbers = {
        "RANK": slice_hosts.own,
        "GROUP_RANK": slice_hosts.own,
        "WORLD_SIZE": len(slice_hosts.names),
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
    }
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.setdefault("MASTER_ADDR", slice_hosts.names[0])
    os.environ.setdefault("MASTER_PORT", place.DEFAULT_MASTER_PORT)


def prepare(platform: str) -> None:
    """Settles this process's place, if SPMD is on. Connects to nothing."""
    if platform not in ("CUDA", "TPU") or not sharding.is_spmd():
        return
    if platform == "TPU" and place.of_process().size == 1 and hosts.are_several():
        _become_rank_of_hosts()
    place.shares_device = place.of_process().size > 1


def require_joined_devices() -> None:
    if not jobs.of_process().has_joined_devices:
        raise RuntimeError(
            f"SPMD across processes needs a device for each process, and at most {jobs.MOST_JOINED} in all, "
            f"but this job has {place.of_process().size} processes, or some of them share a GPU"
        )


def _own_device_ids() -> list[int]:
    core, count, own = _native.core(), ctypes.c_int(), ctypes.c_int()
    core.lz_runtime_hardware_count(count)
    ids = []
    for device in range(count.value):
        core.lz_device_id(device, own)
        ids.append(own.value)
    return ids


def span() -> None:
    """Once the runtime has started. Waits for the other processes."""
    global _is_spanning
    if _is_spanning or not place.shares_device:
        return
    jobs.finish()
    own = json.dumps([secrets.randbits(63), _own_device_ids()]).encode()
    seeds, lists = zip(*map(json.loads, jobs.exchange_among_processes("the start of SPMD", own)), strict=True)
    ids = [device for devices in lists for device in devices]
    processes = [process for process, devices in enumerate(lists) for _ in devices]
    numbers = ctypes.c_int * len(ids)
    _native.core().lz_runtime_span(numbers(*ids), numbers(*processes), len(ids))
    # A program of the devices' own could start between two steps in one process, and after both in another.
    jobs.of_process().has_joined_devices = False
    streams.share_unchosen(seeds[0])
    _is_spanning = True


def gather_digests(words: list[int]) -> list[int]:
    """For the core, before it launches a step."""
    payloads = jobs.exchange_among_processes("a step of SPMD", json.dumps(words).encode())
    return [word for payload in payloads for word in json.loads(payload)]
