"""Defines `torch.ops.xla.dynamo_mark_sharding`, which is how PyTorch/XLA marks inside `torch.compile`."""

import ast

import torch


def _mark(
    input: torch.Tensor, device_ids: list[int], mesh_shape: list[int], axis_names: str, partition_spec: str
) -> torch.Tensor:
    # Here, since every script imports this module and few use SPMD.
    from torch_xla.distributed.spmd._marking import mark
    from torch_xla.distributed.spmd._mesh import Mesh

    mesh = Mesh(device_ids, mesh_shape, ast.literal_eval(axis_names))
    return mark(input, mesh, ast.literal_eval(partition_spec))


_library = torch.library.Library("xla", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "dynamo_mark_sharding(Tensor(a) input, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec) -> Tensor(a)"
)
_library.impl("dynamo_mark_sharding", _mark, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding.default)

# A step donates each input that nothing else refers to, so this request needs no action.
_library.define("dynamo_set_buffer_donor_(Tensor(a) t, bool should_donate) -> Tensor(a)")  # type: ignore[no-untyped-call]
_library.impl("dynamo_set_buffer_donor_", lambda t, _: t, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
