"""What `distribute_tensor` and `distribute_module` of `torch.distributed.tensor` call under SPMD."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_xla._devices import device
from torch_xla._spmd_mode import use_spmd
from torch_xla.distributed.spmd._marking import mark
from torch_xla.distributed.spmd._placements import convert_to_xla_mesh as convert_to_xla_mesh
from torch_xla.distributed.spmd._placements import (
    convert_to_xla_partition_spec as convert_to_xla_partition_spec,
)
from torch_xla.distributed.spmd._placements import spec_on_mesh
from torch_xla.distributed.spmd.xla_sharded_tensor import XLAShardedTensor, described, unwrap_sharded_tensor
from torch_xla.distributed.spmd.xla_sharding import ShardingSpec

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def auto_policy(mod_name: str, mod: torch.nn.Module, mesh: "DeviceMesh") -> None:
    """As a `partition_fn`, it turns on `use_spmd(auto=True)`, and uploads the module's own tensors."""
    use_spmd(auto=True)
    mod._apply(lambda tensor: tensor.cpu().to(device()), recurse=False)  # type: ignore[no-untyped-call]


def xla_distribute_tensor(
    tensor: torch.Tensor, device_mesh: "DeviceMesh", placements: Sequence[Any] | None = None
) -> XLAShardedTensor:
    """A leaf that is split along each mesh axis as that axis's placement says.

    A tensor that is on the device is itself split, and shares its memory with the result.
    """
    from torch.distributed.tensor import DTensor

    use_spmd()
    if isinstance(tensor, DTensor):
        raise ValueError("under SPMD, distribute_tensor needs the whole tensor, not a DTensor")
    mesh = convert_to_xla_mesh(device_mesh)
    spec = spec_on_mesh(tensor, mesh, placements)
    values = unwrap_sharded_tensor(tensor).detach()
    if values.is_cpu:
        values = ShardingSpec(mesh, spec).upload(values)
    else:
        values = torch.empty_like(values, device=device()) if values.is_meta else values.to(device())
        mark(values, mesh, spec)
    return described(XLAShardedTensor(values, requires_grad=tensor.requires_grad), mesh, spec)


def _with_module(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Before torch 2.3 these functions were not given the module."""
    signature = inspect.signature(function)
    for count, adapted in (3, function), (2, lambda _, values, mesh: function(values, mesh)):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return adapted
    raise ValueError(f"{name} must take the module, its {name[:-3]}s and the mesh, but takes {signature}")


def xla_distribute_module(
    module: torch.nn.Module,
    device_mesh: "DeviceMesh | None" = None,
    partition_fn: Callable[[str, torch.nn.Module, Any], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> torch.nn.Module:
    """Moves the module to the device, and calls `partition_fn(name, submodule, device_mesh)` on each part.

    `input_fn` and `output_fn` get the module, its inputs or outputs, and the mesh, and may replace them.
    """
    use_spmd()
    before = input_fn and _with_module(input_fn, "input_fn")
    after = output_fn and _with_module(output_fn, "output_fn")
    if partition_fn is not auto_policy:
        module.to(device())
    if partition_fn is not None:
        for name, submodule in module.named_modules():
            partition_fn(name, submodule, device_mesh)
    if before is not None:
        module.register_forward_pre_hook(lambda self, inputs: before(self, inputs, device_mesh))
    if after is not None:
        module.register_forward_hook(lambda self, _, outputs: after(self, outputs, device_mesh))
    return module
