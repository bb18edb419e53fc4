"""What ranks tell each other of a collective, and how they find that they disagree."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from lazuli import RankMismatchError, _lines, _settings
from lazuli._untraced import untraced

Ranks = tuple[int, ...]

# A rank that waits looks this often for a reason to stop.
POLL_SECONDS = 0.25
_DEFAULT_TIMEOUT_SECONDS = 1800


# For all of `xm`, and for tensors on the device.
DEVICE_LANE = "device"


class Group(NamedTuple):
    """Who takes part in a call."""

    everyone: Ranks  # Those that make it.
    members: Ranks  # Those of them with which this rank shares data, by position.
    lane: str = DEVICE_LANE


class Call(NamedTuple):
    """One collective. Ranks must agree on the digest; the rest is for messages."""

    digest: str
    text: str
    line: str

    def __str__(self) -> str:
        return f"{self.text} at {self.line}" if self.line else self.text


def _type_of(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


@untraced
def describe(
    name: str, tensors: Sequence[torch.Tensor] = (), unseen: object = None, more: str = "", **options: object
) -> Call:
    """`unseen` must agree too, but is too long to show. `more` is options that are text already."""
    types = [_type_of(tensor) for tensor in tensors]
    words = (
        types if len(types) <= 3 else [f"{len(types)} tensors of {sum(t.numel() for t in tensors)} elements"]
    )
    words = [*words, *(f"{key}={value!r}" for key, value in options.items() if value is not None)]
    text = f"{name}({', '.join(filter(None, [*words, more]))})"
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


def timeout_seconds() -> float:
    text = _settings.text("LAZULI_RANK_TIMEOUT") or str(_DEFAULT_TIMEOUT_SECONDS)
    if not text.isdecimal() or int(text) < 1:
        raise RuntimeError(
            f"LAZULI_RANK_TIMEOUT is {text!r}; it must be a whole number of seconds, at least 1"
        )
    return float(text)


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
