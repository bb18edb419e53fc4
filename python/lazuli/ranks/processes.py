"""A job whose ranks are processes.

A call has two stages, each on a lane's thread: the ranks *meet*, to compare what they were asked to do, and
then they move the data, once it is computed. A program has to wait only for the first.
"""

import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from torch._C._distributed_c10d import Store

from lazuli import RankError
from lazuli.ranks import calls, payloads, store
from lazuli.ranks.calls import DEVICE_LANE, Call, Group
from lazuli.ranks.gloo import GlooTransport
from lazuli.ranks.lanes import Lane
from lazuli.ranks.payloads import Part, Payload, Promise
from lazuli.ranks.peers import CONNECT_POLL_SECONDS, Peers
from lazuli.ranks.place import Place
from lazuli.ranks.progress import Meeting

_CALL_BYTES = 512
# How long a rank that has failed waits for its lanes to notice.
_CLOSING_SECONDS = 3.0


def _encode(call: Call) -> bytes:
    return b"\n".join(part.replace("\n", " ").encode()[-230:] for part in call)


def _decode(data: bytes) -> Call:
    return Call(*data.rstrip(b" ").decode(errors="replace").split("\n"))


class Ticket(NamedTuple):
    """A call that is under way."""

    lane: str
    met: Future[None]
    # Gives the payloads of an exchange, or the error of a step that left a rank without data.
    done: Future[Any]


class ProcessJob:
    def __init__(self, place: Place, shared: Store | None = None) -> None:
        self.place = place
        self.pid = os.getpid()
        self.has_joined_devices = False
        self._calls = 0
        self._calls_told = 0  # The program knows of any failure among so many of its first calls.
        self._failure: tuple[int, BaseException] | None = None  # The latest, with its call's number.
        self._store = shared
        self._peers: Peers | None = None
        self._lock = threading.RLock()
        self._order_locks: dict[str, threading.RLock] = {}  # By lane.
        self._lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._latest: dict[str, Ticket] = {}  # By lane.
        self._callers: set[int] = set()

    @property
    def is_connected(self) -> bool:
        return self._store is not None

    def store(self, call: str = "its start") -> Store:
        with self._lock:
            if self._store is None:
                self._store = store.connect(self.place, call)
            return self._store

    def _connected(self, call: str = "its start") -> Peers:
        with self._lock:
            self._peers = self._peers or Peers(self.place, self.store(call))
            return self._peers

    # ---- On the program's threads ----

    def start(self, call: Call, group: Group, parts: Sequence[Part]) -> Ticket:
        self._refuse_if_broken(call)
        # A source may need an earlier call's result, so calls are queued in the order that they take theirs.
        with self._order_locks.setdefault(group.lane, threading.RLock()):
            taken = payloads.take(parts)
            uses_xla = self.has_joined_devices and group.lane == DEVICE_LANE
            move = functools.partial(_move, self._connected(), call, group, taken, uses_xla)
            return self._queue(call, group, taken, move)

    def exchange(self, call: Call, group: Group, payload: bytes) -> list[bytes]:
        """The members' payloads, once the lane's earlier calls are done."""
        self._refuse_if_broken(call)
        ticket = self._queue(call, group, [], lambda transport: transport.exchange(payload))
        return self.wait(ticket, ticket.done) or [payload]

    def wait(self, ticket: Ticket, stage: Future[Any], seconds: float | None = None) -> Any:
        try:
            with self._blocked_on(ticket) if seconds is None else contextlib.nullcontext():
                return stage.result(seconds)
        except concurrent.futures.TimeoutError:
            raise RankError(f"rank {self.place.rank} waited {seconds} s for a collective") from None
        except BaseException:
            self.note_told()
            raise

    @contextlib.contextmanager
    def _blocked_on(self, ticket: Ticket) -> Iterator[None]:
        status = self._connected().status
        status.blocked_on = ticket.lane if self._callers == {threading.get_ident()} else None
        try:
            yield
        finally:
            status.blocked_on = None

    def finish(self) -> None:
        """Waits for every call, and raises an error that the program has not been told of."""
        for ticket in list(self._latest.values()):
            with self._blocked_on(ticket):
                ticket.done.exception()
        if self._failure and self._failure[0] > self._calls_told:
            self.note_told()
            raise self._failure[1]

    def note_told(self) -> None:
        self._calls_told = self._calls

    def leave(self, error: BaseException | None) -> None:
        peers = self._connected()
        peers.leave(error)
        if not all(ticket.done.done() for ticket in self._latest.values()):
            peers.give_up(error or RankError("its end"))
        for lane in self._lanes.values():
            lane.close(_CLOSING_SECONDS)
        peers.disconnect()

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
            time.sleep(CONNECT_POLL_SECONDS)
        try:
            yield
        finally:
            shared.set(key, "free")

    def _refuse_if_broken(self, call: Call) -> None:
        peers = self._connected(str(call))
        if peers.broken_by:
            self.note_told()
            peers.refuse_if_broken(str(call))

    def _queue(
        self, call: Call, group: Group, taken: Sequence[Payload], move: Callable[[GlooTransport], Any]
    ) -> Ticket:
        peers = self._connected()
        # The device's data waits for its steps, and the program's later calls must not wait behind it.
        data_lane = f"{group.lane}/data" if group.lane == DEVICE_LANE else group.lane

        def conclude() -> Any:
            try:
                met.result()
                with peers.attending(meeting):
                    return move(peers.transport(data_lane, group.members)) if len(group.members) > 1 else None
            except BaseException as error:
                self._failure = number, error
                _abandon(taken, calls.summary_of(error))
                raise

        with self._lock:
            with peers.lock:
                meeting = peers.status.call(group.lane, group.everyone, str(call))
            self._callers.add(threading.get_ident())
            number = self._calls = self._calls + 1
            met = self._lanes[group.lane].submit(lambda: _meet(peers, call, meeting))
            ticket = self._latest[group.lane] = Ticket(
                group.lane, met, self._lanes[data_lane].submit(conclude)
            )
        return ticket


# ---- On the lanes' threads ----


def _meet(peers: Peers, call: Call, meeting: Meeting) -> None:
    ranks = tuple(meeting.ranks)
    with peers.attending(meeting):
        with peers.lock:
            peers.status.arrive(meeting)
        made = peers.transport(meeting.lane, ranks).exchange_padded(_encode(call), _CALL_BYTES)
        with peers.lock:
            del peers.status.meetings[meeting.lane]
    calls.check_agreement(dict(zip(ranks, map(_decode, made), strict=True)))


def _await_sources(peers: Peers, call: Call, taken: Sequence[Payload]) -> str:
    """Why one could not be computed, if so."""
    try:
        for payload in taken:
            while not payload.is_computed():
                peers.refuse_if_broken(str(call))
    except RankError:
        raise
    except RuntimeError as error:
        return str(error)
    return ""


def _move(
    peers: Peers, call: Call, group: Group, taken: Sequence[Payload], uses_xla: bool, transport: GlooTransport
) -> RankError | None:
    """A failed step fails the call on every rank, and leaves them in step."""
    failures = transport.exchange(_await_sources(peers, call, taken).encode())
    for rank, failure in zip(group.members, failures, strict=True):
        if failure:
            reason = f"{call} lacks the data of rank {rank}: {failure.decode()}"
            _abandon(taken, reason)
            return RankError(reason)
    for payload in taken:
        if uses_xla and isinstance(payload, Promise):
            payload.join(group.members)
        else:
            transport.run(payload)
        payload.end(None)
    return None


def _abandon(taken: Sequence[Payload], reason: str) -> None:
    for payload in taken:
        payload.end(reason)
