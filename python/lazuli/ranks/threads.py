"""A job whose ranks are threads, each with a device. The last to reach a collective runs it for all."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazuli import RankError, device_collectives
from lazuli.ranks import calls, progress
from lazuli.ranks.calls import DEVICE_LANE, Call, Group, Ranks
from lazuli.ranks.payloads import Part
from lazuli.ranks.place import Place
from lazuli.ranks.progress import Status


@dataclasses.dataclass
class _Round:
    given: dict[int, Any] = dataclasses.field(default_factory=dict)
    results: Sequence[Any] | None = None
    error: BaseException | None = None


class Team:
    """What the threads share."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.statuses = {rank: Status() for rank in range(len(devices))}
        self.turn = threading.RLock()
        self.changed = threading.Condition()
        self._rounds: dict[Ranks, _Round] = {}

    def has_ended(self) -> bool:
        return all(status.has_ended for status in self.statuses.values())

    def abandon(self, error: BaseException) -> None:
        """Makes every collective raise from now on."""
        with self.changed:
            self.statuses[0].error = calls.summary_of(error)
            self.changed.notify_all()

    def combine(self, rank: int, ranks: Ranks, value: Any, run: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """This rank's part of what `run` makes of everyone's values."""
        with self.changed:
            this = self._rounds.setdefault(ranks, _Round())
            this.given[rank] = value
            if is_last := len(this.given) == len(ranks):
                del self._rounds[ranks]
        if is_last:
            try:
                this.results = run([this.given[member] for member in ranks])
            except BaseException as error:
                this.error = error
        deadline = time.monotonic() + calls.timeout_seconds()
        with self.changed:
            if is_last:
                self.changed.notify_all()
            while this.results is None and this.error is None:
                if len(this.given) < len(ranks):
                    meeting = self.statuses[rank].meetings[DEVICE_LANE]
                    progress.check(rank, meeting, self.statuses)
                    if time.monotonic() > deadline:
                        raise progress.timed_out(rank, meeting, self.statuses)
                self.changed.wait(calls.POLL_SECONDS)
        if this.results is None:
            raise this.error or AssertionError
        return this.results[ranks.index(rank)]


class ThreadJob:
    has_joined_devices = True

    def __init__(self, team: Team, rank: int) -> None:
        self.team = team
        self.place = Place(rank, len(team.devices), rank, len(team.devices))
        self._status = team.statuses[rank]

    def start(self, call: Call, group: Group, parts: Sequence[Part]) -> None:
        """Also finishes it."""
        self._meet(call, group)
        for collective, source, result, _ in parts:
            run = functools.partial(device_collectives.run, collective)
            made = self.team.combine(self.place.rank, group.members, source, run)
            assert result is not None
            result.copy_(made.view(result.shape))

    def exchange(self, call: Call, group: Group, payload: bytes) -> list[bytes]:
        self._meet(call, group)
        return self._share(group.members, payload)

    def _meet(self, call: Call, group: Group) -> None:
        with self.team.changed:
            self._status.arrive(self._status.call(DEVICE_LANE, group.everyone, str(call)))
        calls.check_agreement(dict(zip(group.everyone, self._share(group.everyone, call), strict=True)))

    def _share(self, ranks: Ranks, value: Any) -> list[Any]:
        return list(self.team.combine(self.place.rank, ranks, value, lambda given: [given] * len(given)))

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        with self.team.turn:
            yield

    def leave(self, error: BaseException | None) -> None:
        with self.team.changed:
            self._status.has_ended = True
            if error is not None and not isinstance(error, RankError):
                self._status.error = calls.summary_of(error)
            self.team.changed.notify_all()
