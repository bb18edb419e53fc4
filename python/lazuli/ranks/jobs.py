"""The job that the caller is a rank of."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence

from torch._C._distributed_c10d import Store

from lazuli import RankError, RankMismatchError, _exit
from lazuli.ranks import place, store
from lazuli.ranks.calls import Group, describe, name_ranks
from lazuli.ranks.processes import ProcessJob
from lazuli.ranks.threads import ThreadJob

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


def exchange_among_processes(purpose: str, payload: bytes = b"") -> list[bytes]:
    """Every process's payload. For starting the accelerators, which is no collective of the user's."""
    job = of_process()
    everyone = tuple(range(job.place.size))
    return job.exchange(describe(purpose), Group(everyone, everyone), payload)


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


def finish() -> None:
    """Waits for this process's collectives, and raises an error of theirs that nobody has been told of."""
    if _process is not None and _process.pid == os.getpid():
        _process.finish()


def raise_rank_error(message: str) -> None:
    """For the core, when the program uses the result of a collective that failed."""
    if _process is not None:
        _process.note_told()
    raise (RankMismatchError if f"{RankMismatchError.__name__}: " in message else RankError)(message)


def start_thread(job: ThreadJob | None) -> None:
    """Makes this thread a rank, or with None an ordinary thread again."""
    _thread.job, place.replica.place = job, job.place if job else None


def _leave_at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if _process is not None and _process.is_connected:
        try:
            if error is None:
                finish()
        finally:
            end_process(error)
    elif error is None and os.environ.get(_RANK_PID) == str(os.getpid()):
        with contextlib.suppress(RuntimeError):
            store.say_left(place.of_process())


def install() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and multiprocessing.parent_process() is None:
        os.environ.setdefault(_RANK_PID, str(os.getpid()))
    _exit.check_at_exit(_leave_at_exit)


def group_of(groups: Groups | None) -> Group:
    """The caller's among `groups`, all of whose ranks make the call."""
    here = place.current()
    if not groups:
        return Group(tuple(range(here.size)), tuple(range(here.size)))
    lists = [tuple(map(int, group)) for group in groups]
    everyone = tuple(sorted(rank for group in lists for rank in group))
    if len(set(everyone)) < len(everyone) or not set(everyone) <= set(range(here.size)):
        raise ValueError(f"the groups {groups} must list ranks from 0 to {here.size - 1}, each at most once")
    for group in lists:
        if here.rank in group:
            return Group(everyone, group)
    raise ValueError(f"{name_ranks([here.rank])} is in none of the groups {groups}")
