"""Marking a tensor through an operator, which `torch.compile` can put in a graph.

A mark changes no value, so the operator is declared to write nothing, and neither autograd nor
functionalization acts on it. It is only kept from being deleted, and marks the real tensor when it runs.
"""

import ast
import functools

import torch
import torch.fx

from lazuli._untraced import traced_as_constant
from lazuli.sharding import Sharding, hardware_count, is_spmd, shard
from torch_xla import runtime
from torch_xla.distributed.spmd._mesh import Mesh, PartitionSpec


def check_spmd() -> None:
    if not is_spmd():
        raise RuntimeError("sharding a tensor needs SPMD: call torch_xla.runtime.use_spmd() first")


def checked_axes(mesh: Mesh, partition_spec: PartitionSpec) -> list[list[int]]:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a torch_xla.distributed.spmd.Mesh, but got {mesh!r}")
    return mesh.axes(partition_spec)


@functools.lru_cache(1024)
def _sharding(mesh: str, axes: str) -> Sharding:
    return Mesh(**ast.literal_eval(mesh)).sharding(ast.literal_eval(axes))


def _run(tensor: torch.Tensor, mesh: str, axes: str) -> None:
    """With no mesh, every device gets all of the tensor."""
    if mesh:
        check_spmd()
        shard(tensor, _sharding(mesh, axes))
    elif is_spmd():
        shard(tensor, Sharding((1,) * tensor.dim(), (0,) * hardware_count()))


_library = torch.library.Library("xla", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("mark_sharding(Tensor tensor, str mesh, str axes) -> ()")  # type: ignore[no-untyped-call]
_library.impl("mark_sharding", _run, "XLA")  # type: ignore[no-untyped-call]
_library.impl("mark_sharding", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]
torch.fx.node.has_side_effect(torch.ops.xla.mark_sharding.default)

# Code that marks tensors asks these.
traced_as_constant(runtime.is_spmd)
traced_as_constant(runtime.global_runtime_device_count)


def mark(tensor: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"only a tensor can be sharded, not a {type(tensor).__name__}")
    if tensor.device.type != "xla":
        raise ValueError(f"only an xla tensor can be sharded, but this one is on {tensor.device}")
    axes = checked_axes(mesh, partition_spec)
    if len(axes) != tensor.dim():
        raise ValueError(
            f"the partition spec {partition_spec} needs an entry for each dimension of {list(tensor.shape)}"
        )
    torch.ops.xla.mark_sharding.default(tensor, mesh._text, str(axes))
    return tensor


def mark_whole(tensor: torch.Tensor) -> None:
    if tensor.device.type == "xla":
        torch.ops.xla.mark_sharding.default(tensor, "", "")
