"""Starts a process for each rank, and ends them all when one fails."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from lazuli import RankError, runtime
from lazuli.ranks import jobs, peers, place, store
from lazuli.tpu.hosts import Hosts

_POLL_SECONDS = 0.05
# How long a failure that is only a consequence waits for its cause, and a signal for its effect.
_GRACE_SECONDS = 2.0


class _Report(NamedTuple):
    trace: str
    is_consequence: bool


def _report_file(folder: Path, rank: int) -> Path:
    return folder / f"error-{rank}"


def _die_with_parent(folder: Path) -> None:
    parent, pid = multiprocessing.parent_process(), os.getppid()
    while parent and parent.is_alive() and os.getppid() == pid:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _run_rank(
    function: Callable[..., object],
    args: Sequence[Any],
    here: place.Place,
    master: str,
    folder: Path,
    is_forked: bool,
) -> None:
    os.setpgid(0, 0)  # So that its own children, such as a loader's workers, can be ended with it.
    threading.Thread(target=_die_with_parent, args=(folder,), name="lazuli-parent", daemon=True).start()
    numbers = {
        "RANK": here.rank,
        "LOCAL_RANK": here.local_rank,
        "WORLD_SIZE": here.size,
        "GROUP_RANK": here.host,
        "LOCAL_WORLD_SIZE": here.local_size,
    }
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ["CPU_NUM_DEVICES"] = "1"
    if here.size == here.local_size:
        os.environ[place.JOB_FOLDER] = str(folder)
        jobs.start_process(here, store.in_folder(folder))
    else:
        os.environ.setdefault("MASTER_ADDR", master)
        os.environ.setdefault("MASTER_PORT", place.DEFAULT_MASTER_PORT)
        jobs.start_process(here, None)
    if is_forked:
        torch.set_num_threads(1)  # OpenMP would wait for the threads that the parent had.
    place.share_cores()
    try:
        try:
            function(here.rank, *args)
        except SystemExit as request:
            if request.code:
                raise
        runtime.finish()
        jobs.finish()
    except BaseException as error:
        # Reported before anything else can fail or block, and whole or not at all.
        draft = folder / f"draft-{here.rank}"
        draft.write_bytes(pickle.dumps(_Report(traceback.format_exc(), isinstance(error, RankError))))
        draft.replace(_report_file(folder, here.local_rank))
        jobs.end_process(error)
        with contextlib.suppress(Exception):  # What its unfinished collectives leave undone is no news.
            runtime.finish()
        sys.exit(1)
    jobs.end_process(None)


class SpawnContext:
    """This host's processes of a job, with the methods of `torch.multiprocessing.ProcessContext`."""

    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[Any],
        count: int,
        daemon: bool,
        method: str,
        hosts: Hosts,
    ) -> None:
        context: Any = torch.multiprocessing.get_context(method)
        if method == "fork" and runtime.is_started():
            raise RuntimeError(
                "ranks cannot be forked, because this process has already used the xla device. "
                "Use it only inside the spawned function, or pass start_method='spawn'."
            )
        self.processes: list[Any] = []
        self._folder = Path(tempfile.mkdtemp(prefix="lazuli-job-"))
        self._ended: set[int] = set()
        self._first_rank = hosts.own * count
        self._remove_folder = weakref.finalize(
            self, _remove_when_unused, self._folder, self.processes, os.getpid()
        )
        try:
            for rank in range(count):
                arguments = (
                    function,
                    args,
                    place.Place(self._first_rank + rank, len(hosts.names) * count, rank, count, hosts.own),
                    hosts.names[0],
                    self._folder,
                    method == "fork",
                )
                process = context.Process(
                    target=_run_rank, args=arguments, daemon=daemon, name=f"rank-{rank}"
                )
                process.start()
                self.processes.append(process)
        except BaseException:
            self._stop(signal.SIGTERM)
            raise

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None) -> bool:
        """Whether all have finished. If one has failed, ends the others and raises its error."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while not (failures := self._failures()):
                if len(self._ended) == len(self.processes):
                    self._remove_folder()
                    return True
                if deadline is not None and time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
            deadline = time.monotonic() + _GRACE_SECONDS
            while (
                failures[0][0]
                and len(failures) + len(self._ended) < len(self.processes)
                and time.monotonic() < deadline
            ):
                time.sleep(_POLL_SECONDS)
                failures = self._failures()
            raise failures[0][1]
        except BaseException as error:
            self._stop(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
            raise

    def _failures(self) -> list[tuple[bool, Exception]]:
        """Each with whether it is only a consequence of another. Those that are not come first."""
        failures: list[tuple[bool, Exception]] = []
        for rank, process in enumerate(self.processes):
            # Not its sentinel, which its own children keep open.
            code, file = process.exitcode, _report_file(self._folder, rank)
            if file.exists():
                report = pickle.loads(file.read_bytes())
                message = f"rank {self._first_rank + rank} failed:\n\n{report.trace}"
                failures.append((report.is_consequence, ProcessRaisedException(message, rank, process.pid)))
            elif code:
                how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
                name = _signal_name(-code) if code < 0 else None
                failures.append(
                    (
                        False,
                        ProcessExitedException(
                            f"rank {self._first_rank + rank} {how}", rank, process.pid, code, name
                        ),
                    )
                )
            elif code == 0 and rank not in self._ended:
                self._ended.add(rank)
                peers.say_ended(store.in_folder(self._folder), rank)
        return sorted(failures, key=lambda failure: failure[0])

    def _signal(self, number: signal.Signals) -> None:
        for process in self.processes:
            try:
                os.killpg(process.pid, number)
            except ProcessLookupError:
                if process.exitcode is None:  # It has yet to make its group.
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, number)

    def _stop(self, polite: signal.Signals) -> None:
        try:
            self._signal(polite)
            self._wait_for_exits(_GRACE_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._wait_for_exits(_GRACE_SECONDS)
            self._remove_folder()

    def _wait_for_exits(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any([process.exitcode is None for process in self.processes]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _remove_when_unused(folder: Path, ranks: list[Any], owner: int) -> None:
    if os.getpid() == owner and all(process.exitcode is not None for process in ranks):
        shutil.rmtree(folder, ignore_errors=True)
