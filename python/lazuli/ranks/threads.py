"""A job whose ranks are threads, each with a device. The last to reach a collective runs it for all."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lazuli import RankError, device_collectives
from lazuli.ranks import calls
from lazuli.ranks.calls import Call, Ranks, Status
from lazuli.ranks.devices import DeviceTransport
from lazuli.ranks.place import Place
from lazuli.ranks.transport import Alone, Transport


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
                    calls.check_progress(rank, self.statuses)
                    if time.monotonic() > deadline:
                        raise calls.timed_out(rank, self.statuses)
                self.changed.wait(calls.POLL_SECONDS)
        if this.results is None:
            raise this.error or AssertionError
        return this.results[ranks.index(rank)]


class ThreadJob:
    def __init__(self, team: Team, rank: int) -> None:
        self.team = team
        self.place = Place(rank, len(team.devices), rank, len(team.devices))
        self._status = team.statuses[rank]

    @contextlib.contextmanager
    def meet(self, call: Call, everyone: Ranks, group: Ranks) -> Iterator[Transport]:
        with self.team.changed:
            self._status.arrive(everyone, call)
        made = self.team.combine(self.place.rank, everyone, call, lambda given: [given] * len(given))
        calls.check_agreement(dict(zip(everyone, made, strict=True)))
        yield _ThreadTransport(self.team, self.place.rank, group) if len(group) > 1 else Alone()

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


class _ThreadTransport(DeviceTransport):
    def __init__(self, team: Team, rank: int, group: Ranks) -> None:
        super().__init__(rank, group, team.devices[rank])
        self._team = team

    def _take_part(self, collective: device_collectives.Collective, tensor: Tensor) -> Tensor:
        result: Tensor = self._team.combine(
            self._rank, self._group, tensor, lambda all: device_collectives.run(collective, all)
        )
        return result

    def exchange(self, payload: bytes) -> list[bytes]:
        return list(self._team.combine(self._rank, self._group, payload, lambda given: [given] * len(given)))
