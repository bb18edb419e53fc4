"""Which rank the caller is. Asking connects to nothing."""

import os
import threading
from typing import NamedTuple

import torch

from lazuli import _settings

# The folder that the ranks of one `spawn` share.
JOB_FOLDER = "LAZULI_JOB_FOLDER"
DEFAULT_MASTER_PORT = "12355"


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: int = 0


class _Replica(threading.local):
    place: Place | None = None


replica = _Replica()  # Set on a thread that is a rank.
_adopted: Place | None = None
shares_device = False  # Whether SPMD makes the job's processes one replica.


def _number(name: str, default: int = 0) -> int:
    text = _settings.text(name) or str(default)
    if not text.isdecimal():
        raise RuntimeError(f"{name} is {text!r}; it must be a whole number")
    return int(text)


def of_process() -> Place:
    """From the variables that torchrun and `spawn` set."""
    if _adopted is not None:
        return _adopted
    environment = os.environ
    if "RANK" not in environment or not (JOB_FOLDER in environment or "MASTER_ADDR" in environment):
        return Place()
    rank, size = _number("RANK"), _number("WORLD_SIZE", 1)
    if rank >= size:
        raise RuntimeError(f"RANK is {rank}, which is not below WORLD_SIZE, {size}")
    local_size = max(1, _number("LOCAL_WORLD_SIZE", size))
    local_rank = _number("LOCAL_RANK", rank % local_size)
    return Place(rank, size, local_rank, local_size, _number("GROUP_RANK", rank // local_size))


def current() -> Place:
    if shares_device:
        return of_process()._replace(rank=0, size=1, local_rank=0)
    return replica.place or of_process()


def adopt(place: Place | None) -> None:
    """For a process that learns its rank from `init_process_group`'s arguments."""
    global _adopted
    _adopted = place


def share_cores() -> None:
    """Gives XLA and PyTorch this process's share of the host's cores, unless the user has chosen."""
    if (ranks := of_process().local_size) > 1:
        share = max(1, len(os.sched_getaffinity(0)) // ranks)
        os.environ.setdefault("PJRT_NPROC", str(share))
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(share, torch.get_num_threads()))
