"""A job whose ranks are processes. They compare calls by Gloo, and learn of failures from the store."""

import contextlib
import ctypes
import dataclasses
import datetime
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from lazuli import RankError
from lazuli.ranks import calls, store
from lazuli.ranks.calls import Call, Ranks, Status
from lazuli.ranks.devices import JoinedTransport
from lazuli.ranks.gloo import GlooTransport
from lazuli.ranks.place import Place
from lazuli.ranks.transport import Alone, Transport

_CALL_BYTES = 512
_CONNECT_POLL_SECONDS = 0.01
# How long a rank that has lost a connection waits for the others to say what happened.
_INQUEST_SECONDS = 2.0


def _encode(call: Call) -> bytes:
    return b"\n".join(part.replace("\n", " ").encode()[-230:] for part in call)


def _decode(data: bytes) -> Call:
    return Call(*data.rstrip(b" ").decode(errors="replace").split("\n"))


def _status_key(rank: int) -> str:
    return f"status/{rank}"


def say_ended(shared: Store, rank: int) -> None:
    """Speaks for a rank that exited without a word."""
    if not shared.check([f"ended/{rank}"]):
        shared.set(_status_key(rank), json.dumps(dataclasses.asdict(Status(has_ended=True))))


class ProcessJob:
    def __init__(self, place: Place, shared: Store | None = None) -> None:
        self.place = place
        self.pid = os.getpid()
        self.has_joined_devices = False
        self._store = shared
        self._lock = threading.RLock()
        self._status = Status()
        self._is_published = False
        self._transports: dict[Ranks, GlooTransport] = {}
        self._broken_by = ""

    @property
    def is_connected(self) -> bool:
        return self._store is not None

    def store(self, call: str = "its start") -> Store:
        with self._lock:
            if self._store is None:
                self._store = store.connect(self.place, call)
            return self._store

    @contextlib.contextmanager
    def meet(self, call: Call, everyone: Ranks, group: Ranks) -> Iterator[Transport]:
        """Waits until `everyone` has made the same call, and gives the way to those of them in `group`."""
        with self._lock:
            if self._broken_by:
                raise RankError(f"rank {self.place.rank} cannot go on to {call} after {self._broken_by}")
            self.store(str(call))
            self._status.arrive(everyone, call)
            try:
                with self._breaking():
                    made = self._transport(everyone).exchange_padded(_encode(call), _CALL_BYTES)
                calls.check_agreement(dict(zip(everyone, map(_decode, made), strict=True)))
                with self._breaking():
                    yield self._fastest_transport(group) if len(group) > 1 else Alone()
            finally:
                if not self._broken_by:
                    self._status.waits_for = ()
                    self._withdraw()

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Excludes the other ranks of this host."""
        shared, key, mine = (
            self.store("MpSerialExecutor.run"),
            f"turn/{self.place.host}",
            str(self.place.rank),
        )
        if shared.compare_set(key, "", "free").decode() == mine:
            yield
            return
        while shared.compare_set(key, "free", mine).decode() != mine:
            time.sleep(_CONNECT_POLL_SECONDS)
        try:
            yield
        finally:
            shared.set(key, "free")

    def leave(self, error: BaseException | None) -> None:
        """Tells the others that this rank will make no more calls."""
        is_cause = error is not None and not isinstance(error, RankError)
        self._status.error = calls.summary_of(error) if error and is_cause else ""
        self._status.has_ended = True
        with contextlib.suppress(RuntimeError):  # The store's host may have gone first.
            self._publish()
            self.store().set(f"ended/{self.place.rank}", "")
        if not self._broken_by:
            self._transports.clear()  # Joins Gloo's threads, which must not outlive the interpreter.

    @contextlib.contextmanager
    def _breaking(self) -> Iterator[None]:
        """A failure in here leaves the ranks out of step, so a later message could pair with any other."""
        try:
            yield
        except BaseException as error:
            self._broken_by = calls.summary_of(error)
            for transport in self._transports.values():
                # Leaked, since its destructor would wait for work that may never finish.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport.backend))
            raise

    def _fastest_transport(self, ranks: Ranks) -> Transport:
        host = self._transport(ranks)
        return JoinedTransport(self.place.rank, ranks, host) if self.has_joined_devices else host

    def _transport(self, ranks: Ranks) -> GlooTransport:
        if ranks not in self._transports:
            shared = PrefixStore(f"group/{ranks}", self.store())
            shared.set(f"here/{self.place.rank}", "")

            # Gloo would wait too, but could be neither interrupted nor told that a rank has ended.
            def are_all_here() -> bool:
                time.sleep(_CONNECT_POLL_SECONDS)
                return shared.check([f"here/{rank}" for rank in ranks])

            self._wait_until(are_all_here)
            address = store.listening_address(self.place, store.master_of(shared))
            position = ranks.index(self.place.rank)
            self._transports[ranks] = GlooTransport(shared, position, len(ranks), address, self._finish)
        return self._transports[ranks]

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
                if (now := time.monotonic()) - looked >= calls.POLL_SECONDS:
                    looked, statuses = now, self._compare_progress()
                    if now - started > calls.timeout_seconds():
                        raise calls.timed_out(self.place.rank, statuses)
        except RankError:
            raise
        except RuntimeError as cause:
            raise self._explain_loss() from cause

    def _explain_loss(self) -> RankError:
        deadline, silent = time.monotonic() + _INQUEST_SECONDS, []
        try:
            while time.monotonic() < deadline:
                statuses = self._compare_progress()
                silent = [rank for rank in self._status.waits_for if rank not in statuses]
                time.sleep(calls.POLL_SECONDS / 4)
        except RankError as error:
            return error
        except RuntimeError:
            silent = []
        peers = silent or set(self._status.waits_for) - {self.place.rank}
        return RankError(
            f"rank {self.place.rank} waits in {self._status.call}, but has lost its connection to "
            f"{calls.name_ranks(peers)}. A rank has exited or been killed, or its host cannot be reached."
        )

    def _compare_progress(self) -> dict[int, Status]:
        if not self._is_published:
            self._publish()
        shared, statuses = self.store(), {}
        for rank in range(self.place.size):
            if shared.check([_status_key(rank)]) and (fields := json.loads(shared.get(_status_key(rank)))):
                statuses[rank] = Status(**fields)
        calls.check_progress(self.place.rank, statuses)
        return statuses

    def _publish(self) -> None:
        self.store().set(_status_key(self.place.rank), json.dumps(dataclasses.asdict(self._status)))
        self._is_published = True

    def _withdraw(self) -> None:
        if self._is_published:
            self._is_published = False
            with contextlib.suppress(RuntimeError):
                self.store().set(_status_key(self.place.rank), "null")
