"""XLA's collectives among the devices of this process.

One thread calls for all devices. Each function takes n tensors of one shape and dtype on n distinct devices,
changes none, and returns a new contiguous tensor on each of those devices, which autograd does not track.
With several devices it ends their steps, and returns when the results exist.
"""

import enum
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from lazuli import _native


class Kind(enum.IntEnum):
    """lz_collective_kind."""

    ALL_REDUCE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    ALL_TO_ALL = 3
    BROADCAST = 4
    PERMUTE = 5


class Collective(NamedTuple):
    """lz_collective."""

    kind: Kind
    reduction: str = ""
    positions: Sequence[int] = ()


def run(collective: Collective, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    kind, reduction, positions = collective
    indices = [operator.index(at) for at in positions]
    return list(_native.call("collective", int(kind), list(tensors), reduction, indices))


def all_reduce(tensors: Sequence[torch.Tensor], op: str) -> list[torch.Tensor]:
    """Combines the tensors by "sum", "mul", "min", "max", or the bitwise "and" or "or"."""
    return run(Collective(Kind.ALL_REDUCE, op), tensors)


def all_gather(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Stacks the tensors: each result is [n, *shape]."""
    return run(Collective(Kind.ALL_GATHER), tensors)


def reduce_scatter(tensors: Sequence[torch.Tensor], op: str) -> list[torch.Tensor]:
    """Of tensors [n, *rest], result i combines the rows i, and is [*rest]."""
    return run(Collective(Kind.REDUCE_SCATTER, op), tensors)


def all_to_all(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of tensors [n, *rest], row j of result i is row i of tensor j."""
    return run(Collective(Kind.ALL_TO_ALL), tensors)


def broadcast(tensors: Sequence[torch.Tensor], root: int) -> list[torch.Tensor]:
    """Each result is a copy of `tensors[root]`."""
    return run(Collective(Kind.BROADCAST, positions=[root]), tensors)


def permute(tensors: Sequence[torch.Tensor], pairs: Iterable[Sequence[int]]) -> list[torch.Tensor]:
    """For each (source, target), result `target` is a copy of `tensors[source]`. The others are zeros."""
    positions = [at for source, target in pairs for at in (source, target)]
    return run(Collective(Kind.PERMUTE, positions=positions), tensors)
