"""A process's connections to the other ranks. It waits by Gloo, and learns of failures from the store."""

import contextlib
import copy
import ctypes
import datetime
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from lazuli import RankError, RankMismatchError
from lazuli.ranks import calls, progress, store
from lazuli.ranks.calls import Ranks
from lazuli.ranks.gloo import GlooTransport
from lazuli.ranks.place import Place
from lazuli.ranks.progress import Meeting, Status

CONNECT_POLL_SECONDS = 0.01
# How long a rank that has lost a connection waits for the others to say what happened.
_INQUEST_SECONDS = 2.0


def _status_key(rank: int) -> str:
    return f"status/{rank}"


def say_ended(shared: Store, rank: int) -> None:
    """Speaks for a rank that exited without a word."""
    if not shared.check([f"ended/{rank}"]):
        shared.set(_status_key(rank), Status(has_ended=True).encode())


class _Thread(threading.local):
    meeting: Meeting


class Peers:
    def __init__(self, place: Place, shared: Store) -> None:
        self._place, self._store = place, shared
        self.lock = threading.RLock()  # For the status.
        self.status = Status()
        self.broken_by: BaseException | None = None
        self._is_published = False
        self._transports: dict[tuple[str, Ranks], GlooTransport] = {}
        self._thread = _Thread()

    @contextlib.contextmanager
    def attending(self, meeting: Meeting) -> Iterator[None]:
        """A failure in here leaves the ranks out of step, so a later message could pair with any other."""
        self.refuse_if_broken(meeting.call)
        self._thread.meeting = meeting
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            with self.lock:
                if self._is_published and not self.broken_by:
                    self._is_published = False  # Whoever still waits publishes again.
                    with contextlib.suppress(RuntimeError):
                        self._store.set(_status_key(self._place.rank), "")

    def refuse_if_broken(self, call: str) -> None:
        if cause := self.broken_by:
            kind = type(cause) if isinstance(cause, RankError) else RankError
            raise kind(f"rank {self._place.rank} cannot go on to {call} after {calls.summary_of(cause)}")

    def give_up(self, error: BaseException) -> None:
        """Ends every wait, now and later."""
        self.broken_by = self.broken_by or error

    def transport(self, name: str, ranks: Ranks) -> GlooTransport:
        """For one thread, while it attends a meeting."""
        if (name, ranks) not in self._transports:
            # Gloo blocks a store while it waits there, and other lanes may be connecting too.
            shared = PrefixStore(f"{name}/{ranks}", self._store.clone())
            shared.set(f"here/{self._place.rank}", "")

            # Gloo would wait too, but could be neither interrupted nor told that a rank has ended.
            def are_all_here() -> bool:
                time.sleep(CONNECT_POLL_SECONDS)
                return shared.check([f"here/{rank}" for rank in ranks])

            self._wait_until(are_all_here)
            address = store.listening_address(self._place, store.master_of(shared))
            position = ranks.index(self._place.rank)
            self._transports[name, ranks] = GlooTransport(
                shared, position, len(ranks), self._place.host, address, self._finish
            )
        return self._transports[name, ranks]

    def leave(self, error: BaseException | None) -> None:
        """Tells the others that this rank will make no more calls."""
        with self.lock, contextlib.suppress(RuntimeError):  # The store's host may have gone first.
            is_cause = error is not None and not isinstance(error, RankError)
            self.status.error = calls.summary_of(error) if error and is_cause else ""
            self.status.mismatch = str(error) if isinstance(error, RankMismatchError) else ""
            self.status.has_ended = True
            self._publish()
            self._store.set(f"ended/{self._place.rank}", "")

    def disconnect(self) -> None:
        for transport in self._transports.values() if self.broken_by else ():
            # Leaked, since its destructor would wait for work that may never finish.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport.backend))
        self._transports.clear()  # Joins Gloo's threads, which must not outlive the interpreter.

    def _finish(self, work: Any) -> None:
        def is_done() -> bool:
            try:
                work.wait(datetime.timedelta(seconds=calls.POLL_SECONDS))
            except RuntimeError:
                if not work.is_completed():
                    return False
                work.wait()  # It may have completed just after the time ran out.
            return True

        self._wait_until(is_done)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        started = looked = time.monotonic()
        try:
            while not is_done():
                self.refuse_if_broken(self._thread.meeting.call)
                if (now := time.monotonic()) - looked >= calls.POLL_SECONDS:
                    looked, statuses = now, self._compare_progress()
                    if now - started > calls.timeout_seconds():
                        raise progress.timed_out(self._place.rank, self._thread.meeting, statuses)
        except RankError:
            raise
        except RuntimeError as cause:
            raise self._explain_loss() from cause

    def _explain_loss(self) -> RankError:
        meeting, deadline, silent = self._thread.meeting, time.monotonic() + _INQUEST_SECONDS, []
        try:
            while time.monotonic() < deadline:
                statuses = self._compare_progress()
                silent = [rank for rank in meeting.ranks if rank not in statuses]
                time.sleep(calls.POLL_SECONDS / 4)
        except RankError as error:
            return error
        except RuntimeError:
            silent = []
        peers = silent or set(meeting.ranks) - {self._place.rank}
        return RankError(
            f"rank {self._place.rank} waits in {meeting.call}, but has lost its connection to "
            f"{calls.name_ranks(peers)}. A rank has exited or been killed, or its host cannot be reached."
        )

    def _compare_progress(self) -> dict[int, Status]:
        with self.lock:
            self._publish()
            statuses = {self._place.rank: copy.deepcopy(self.status)}
        for rank in range(self._place.size):
            key = _status_key(rank)
            if rank not in statuses and self._store.check([key]) and (text := self._store.get(key)):
                statuses[rank] = Status.decode(text)
        progress.check(self._place.rank, self._thread.meeting, statuses)
        return statuses

    def _publish(self) -> None:
        self._store.set(_status_key(self._place.rank), self.status.encode())
        self._is_published = True
