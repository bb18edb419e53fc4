"""The job that the caller is a rank of, and the way into its collectives."""

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Sequence

import torch
from torch._C._distributed_c10d import Store

from lazuli import runtime
from lazuli.ranks import place, store
from lazuli.ranks.calls import Call, Ranks, describe, name_ranks
from lazuli.ranks.processes import ProcessJob
from lazuli.ranks.threads import ThreadJob
from lazuli.ranks.transport import Alone, Transport

Groups = Sequence[Sequence[int]]

# The most processes whose devices the core can join: LZ_MAX_DEVICES.
MOST_JOINED = 128

# Names the process that is the rank, for its children, which inherit the rank's variables.
_RANK_PID = "LAZULI_RANK_PID"


class _Thread(threading.local):
    job: ThreadJob | None = None


_thread = _Thread()
_process_lock = threading.Lock()
_process: ProcessJob | None = None


def of_process() -> ProcessJob:
    global _process
    with _process_lock:
        if _process is not None and _process.pid != os.getpid():
            raise RuntimeError(
                "a process that a rank has forked, such as a loader's worker, cannot join a collective"
            )
        if _process is None or _process.place != place.of_process():
            _process = ProcessJob(place.of_process())
        return _process


def current() -> ProcessJob | ThreadJob:
    return _thread.job or of_process()


def meet_all_processes(purpose: str) -> contextlib.AbstractContextManager[Transport]:
    """For starting the accelerators, which is no collective of the user's."""
    job = of_process()
    everyone = tuple(range(job.place.size))
    return job.meet(describe(purpose), everyone, everyone)


def start_process(given: place.Place, shared: Store | None) -> ProcessJob:
    """Makes this process a rank of the job that uses this store, or else the one at MASTER_ADDR."""
    global _process
    place.adopt(given)
    _process = ProcessJob(given, shared)
    return _process


def end_process(error: BaseException | None) -> None:
    global _process
    job, _process = _process, None
    place.adopt(None)
    if job is not None and job.is_connected and job.pid == os.getpid():
        job.leave(error)


def start_thread(job: ThreadJob | None) -> None:
    """Makes this thread a rank, or with None an ordinary thread again."""
    _thread.job, place.replica.place = job, job.place if job else None


def _leave_at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if _process is not None and _process.is_connected:
        end_process(error)
    elif error is None and os.environ.get(_RANK_PID) == str(os.getpid()):
        with contextlib.suppress(RuntimeError):
            store.say_left(place.of_process())


def install() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and multiprocessing.parent_process() is None:
        os.environ.setdefault(_RANK_PID, str(os.getpid()))
    atexit.register(_leave_at_exit)


def members(groups: Groups | None) -> tuple[Ranks, Ranks]:
    """All the ranks that `groups` lists, and the caller's group."""
    here = place.current()
    if not groups:
        return tuple(range(here.size)), tuple(range(here.size))
    lists = [tuple(map(int, group)) for group in groups]
    everyone = tuple(sorted(rank for group in lists for rank in group))
    if len(set(everyone)) < len(everyone) or not set(everyone) <= set(range(here.size)):
        raise ValueError(f"the groups {groups} must list ranks from 0 to {here.size - 1}, each at most once")
    for group in lists:
        if here.rank in group:
            return everyone, group
    raise ValueError(f"{name_ranks([here.rank])} is in none of the groups {groups}")


@contextlib.contextmanager
def collective(
    call: Call, tensors: Sequence[torch.Tensor] = (), groups: Groups | None = None
) -> Iterator[Transport]:
    """Ends the step, and waits for the other ranks to make the same call. Records no gradients."""
    everyone, group = members(groups)
    with torch.no_grad():
        if len(everyone) == 1:
            yield Alone()
            return
        runtime.start_if_ranks_must_join()
        # A step's errors are raised here, before the others count on this rank's data.
        for index in {tensor.get_device() for tensor in tensors if tensor.device.type == "xla"}:
            runtime.end_step(wait=True, index=index)
        with current().meet(call, everyone, group) as transport:
            yield transport
