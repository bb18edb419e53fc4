"""What `xm`'s collectives come down to, in a form that `torch.compile` can keep in a graph.

An operator takes no nested lists, so groups are JSON here, or empty for all ranks.
"""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from lazuli._untraced import traced_as_constant
from lazuli.device_collectives import Collective, Kind
from lazuli.ranks import collectives, jobs
from lazuli.ranks.calls import Group, Ranks, describe


def _group_of(groups: str) -> Group:
    return jobs.group_of(json.loads(groups) if groups else None)


@traced_as_constant
def members_of(groups: str) -> Ranks:
    return _group_of(groups).members


def run(
    tensors: Sequence[Tensor],
    kind: int,
    reduction: str,
    positions: Sequence[int],
    groups: str,
    scale: float,
    name: str,
    options: str,
    unseen: str,
) -> list[Tensor]:
    call = describe(name, tensors, unseen, options)
    return collectives.run(
        call, Collective(Kind(kind), reduction, positions), tensors, _group_of(groups), scale
    )


def _run_apart(*arguments: object) -> list[Tensor]:
    """An operator's results must each have a storage of their own."""
    return [result.clone() for result in run(*arguments)]  # type: ignore[arg-type]


def _run_fake(
    tensors: Sequence[Tensor], kind: int, _reduction: str, _positions: object, groups: str, *_: object
) -> list[Tensor]:
    size = len(members_of(groups))
    return [tensor.new_empty(collectives.result_shape(kind, tensor.shape, size)) for tensor in tensors]


_library = torch.library.Library("lazuli", "FRAGMENT")  # type: ignore[no-untyped-call]
_name = _library.define(  # type: ignore[no-untyped-call]
    "xm_collective(Tensor[] tensors, int kind, str reduction, int[] positions, str groups, float scale, "
    "str name, str options, str unseen) -> Tensor[]"
)
_library.impl(_name, _run_apart, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_library.impl(_name, _run_fake, "Meta")  # type: ignore[no-untyped-call]
operator = torch.ops.lazuli.xm_collective.default
# A rank that ignores the result must still take part.
torch.fx.node.has_side_effect(operator)
