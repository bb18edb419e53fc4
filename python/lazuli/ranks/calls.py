"""What ranks tell each other of their collectives, and the errors that follow from it."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from lazuli import RankError, RankMismatchError, _lines, _settings

Ranks = tuple[int, ...]

# A rank that waits looks this often for a reason to stop.
POLL_SECONDS = 0.25
_DEFAULT_TIMEOUT_SECONDS = 1800


class Call(NamedTuple):
    """One collective. Ranks must agree on the digest; the rest is for messages."""

    digest: str
    text: str
    line: str

    def __str__(self) -> str:
        return f"{self.text} at {self.line}" if self.line else self.text


def _type_of(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def describe(
    name: str, tensors: Sequence[torch.Tensor] = (), unseen: object = None, **options: object
) -> Call:
    """`unseen` must agree too, but is too long to show."""
    types = [_type_of(tensor) for tensor in tensors]
    words = (
        types if len(types) <= 3 else [f"{len(types)} tensors of {sum(t.numel() for t in tensors)} elements"]
    )
    words = [*words, *(f"{key}={value!r}" for key, value in options.items() if value is not None)]
    text = f"{name}({', '.join(words)})"
    digest = hashlib.blake2b(repr((text, types, unseen)).encode(), digest_size=16).hexdigest()
    return Call(digest, text, _lines.current())


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(map(str, numbers))}"


def check_agreement(calls: Mapping[int, Call]) -> None:
    by_digest: dict[str, list[int]] = {}
    for rank, call in calls.items():
        by_digest.setdefault(call.digest, []).append(rank)
    if len(by_digest) == 1:
        return
    lines = [f"  {name_ranks(ranks)}: {calls[ranks[0]]}" for ranks in by_digest.values()]
    if len({call.text for call in calls.values()}) < len(by_digest):
        lines.append("Calls that read alike differ in which tensors they pass, or in those tensors' shapes.")
    else:
        lines.append("Each rank must make the same calls in the same order, and so needs as many batches.")
    raise RankMismatchError("\n".join(["the ranks disagree on a collective:", *lines]))


@dataclasses.dataclass
class Status:
    """How far a rank has come."""

    arrivals: dict[str, int] = dataclasses.field(default_factory=dict)  # Meetings so far, by `str(ranks)`.
    waits_for: Sequence[int] = ()  # The ranks of the meeting that it is in.
    call: str = ""
    has_ended: bool = False
    error: str = ""

    def arrive(self, ranks: Ranks, call: Call) -> None:
        self.arrivals[str(ranks)] = self.arrivals.get(str(ranks), 0) + 1
        self.waits_for, self.call = ranks, str(call)

    def is_ahead_of(self, other: "Status") -> bool:
        """Whether `other` has yet to reach the meeting that this rank is in."""
        key = str(tuple(self.waits_for))
        return other.arrivals.get(key, 0) < self.arrivals.get(key, 0)


def _awaited(rank: int, statuses: Mapping[int, Status]) -> list[int]:
    status = statuses[rank]
    return [other for other in status.waits_for if other in statuses and status.is_ahead_of(statuses[other])]


def check_progress(rank: int, statuses: Mapping[int, Status]) -> None:
    """Raises if the meeting that `rank` is in can never be complete. A busy rank may have no status."""
    waiting = f"rank {rank} waits in {statuses[rank].call}"
    for other, status in statuses.items():
        if status.error:
            raise RankError(f"{waiting}, but rank {other} failed with {status.error}")
    blockers: set[int] = set()
    unvisited = [rank]
    while unvisited:
        found = set(_awaited(unvisited.pop(), statuses)) - blockers
        blockers |= found
        unvisited += found
    if rank in blockers:
        lines = [
            f"  rank {other}: {statuses[other].call}, with {name_ranks(statuses[other].waits_for)}"
            for other in sorted(blockers)
            if statuses[other].waits_for
        ]
        raise RankMismatchError(
            "\n".join(["the ranks wait for each other in different collectives:", *lines])
        )
    # Last, since the first rank to find a cycle ends because of it.
    if ended := [other for other in _awaited(rank, statuses) if statuses[other].has_ended]:
        raise RankMismatchError(
            f"{waiting}, but {name_ranks(ended)} finished without making that call. "
            "A rank that has fewer batches than the others does this."
        )


def timeout_seconds() -> float:
    text = _settings.text("LAZULI_RANK_TIMEOUT") or str(_DEFAULT_TIMEOUT_SECONDS)
    if not text.isdecimal() or int(text) < 1:
        raise RuntimeError(
            f"LAZULI_RANK_TIMEOUT is {text!r}; it must be a whole number of seconds, at least 1"
        )
    return float(text)


def absent_ranks(rank: int, statuses: Mapping[int, Status]) -> list[int]:
    """Those that `rank` waits for and that have not been seen at its meeting."""
    status = statuses[rank]
    return [other for other in status.waits_for if status.is_ahead_of(statuses.get(other, Status()))]


def timed_out(rank: int, statuses: Mapping[int, Status]) -> RankError:
    absent = absent_ranks(rank, statuses)
    return RankError(
        f"rank {rank} waited {timeout_seconds():.0f} s in {statuses[rank].call} for "
        f"{name_ranks(absent) if absent else 'the data'}. LAZULI_RANK_TIMEOUT sets this limit."
    )


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
