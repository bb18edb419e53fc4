"""How far each rank has come, and whether a rank that waits can ever go on.

A rank makes its calls in *lanes*. The calls of one lane meet the other ranks' in order, one at a time, and
the lanes do not wait for each other. A *channel* is a lane with the ranks that meet.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lazuli import RankError, RankMismatchError
from lazuli.ranks.calls import name_ranks, timeout_seconds


class Meeting(NamedTuple):
    lane: str
    ranks: Sequence[int]
    call: str
    number: int  # In its channel, from 1.

    @property
    def channel(self) -> str:
        return f"{self.lane}{list(self.ranks)}"


@dataclasses.dataclass
class Status:
    # Meetings so far, by channel: those that the program has asked for, and those that a lane has reached.
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    arrivals: Counter[str] = dataclasses.field(default_factory=Counter)
    meetings: dict[str, Meeting] = dataclasses.field(default_factory=dict)  # That it is in, by lane.
    blocked_on: str | None = None  # The lane that the program waits for, if just one thread makes its calls.
    has_ended: bool = False
    error: str = ""  # Its own, that ended it.
    mismatch: str = ""  # Or the one among the ranks.

    def call(self, lane: str, ranks: Sequence[int], text: str) -> Meeting:
        meeting = Meeting(lane, ranks, text, 0)
        self.calls[meeting.channel] += 1
        return meeting._replace(number=self.calls[meeting.channel])

    def arrive(self, meeting: Meeting) -> None:
        self.arrivals[meeting.channel] = meeting.number
        self.meetings[meeting.lane] = meeting

    def encode(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def decode(cls, text: bytes) -> "Status":
        status = cls(**json.loads(text))
        status.calls, status.arrivals = Counter(status.calls), Counter(status.arrivals)
        status.meetings = {lane: Meeting(*fields) for lane, fields in status.meetings.items()}
        return status


def _absent(meeting: Meeting, statuses: Mapping[int, Status]) -> list[int]:
    """Of those that have a status."""
    known = (rank for rank in meeting.ranks if rank in statuses)
    return [rank for rank in known if statuses[rank].arrivals[meeting.channel] < meeting.number]


def _obstacles(meeting: Meeting, statuses: Mapping[int, Status]) -> dict[tuple[int, str], Meeting]:
    """The meetings that absent ranks must leave before they can come to this one, by rank and lane."""
    found = {}
    for rank in _absent(meeting, statuses):
        status = statuses[rank]
        has_called = status.calls[meeting.channel] >= meeting.number
        for lane, other in status.meetings.items():
            if lane == meeting.lane or (lane == status.blocked_on and not has_called):
                found[rank, lane] = other
    return found


def check(rank: int, meeting: Meeting, statuses: Mapping[int, Status]) -> None:
    """Raises if the meeting that `rank` is in can never be complete. A busy rank may have no status."""
    waiting = f"rank {rank} waits in {meeting.call}"
    for other, status in statuses.items():
        if status.error:
            raise RankError(f"{waiting}, but rank {other} failed with {status.error}")
    obstacles: dict[tuple[int, str], Meeting] = {}
    unvisited = [meeting]
    while unvisited:
        found = _obstacles(unvisited.pop(), statuses)
        unvisited += [other for key, other in found.items() if key not in obstacles]
        obstacles |= found
    if obstacles.get((rank, meeting.lane)) == meeting:
        lines = [
            f"  rank {other}: {held.call}, with {name_ranks(held.ranks)}"
            for (other, _), held in sorted(obstacles.items())
        ]
        raise RankMismatchError(
            "\n".join(["the ranks wait for each other in different collectives:", *lines])
        )
    if ended := [other for other in _absent(meeting, statuses) if statuses[other].has_ended]:
        raise RankMismatchError(
            statuses[ended[0]].mismatch  # The first rank to find a cycle ends because of it.
            or f"{waiting}, but {name_ranks(ended)} finished without making that call. "
            "A rank that has fewer batches than the others does this."
        )


def timed_out(rank: int, meeting: Meeting, statuses: Mapping[int, Status]) -> RankError:
    absent = {other for other in meeting.ranks if other not in statuses} | set(_absent(meeting, statuses))
    return RankError(
        f"rank {rank} waited {timeout_seconds():.0f} s in {meeting.call} for "
        f"{name_ranks(absent) if absent else 'the data'}. LAZULI_RANK_TIMEOUT sets this limit."
    )
