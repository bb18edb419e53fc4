"""Saying how a tensor is split over a mesh."""

import dataclasses
from typing import Any

import torch

from lazuli import runtime
from lazuli._untraced import untraced
from torch_xla import _refusals
from torch_xla._devices import Device, resolve
from torch_xla.distributed.spmd._batches import spans_processes, upload_minibatch
from torch_xla.distributed.spmd._hybrid_mesh import HybridMesh as HybridMesh
from torch_xla.distributed.spmd._linear import XLAPatchedLinear as XLAPatchedLinear
from torch_xla.distributed.spmd._linear import apply_xla_patch_to_nn_linear as apply_xla_patch_to_nn_linear
from torch_xla.distributed.spmd._linear import xla_patched_nn_linear_forward as xla_patched_nn_linear_forward
from torch_xla.distributed.spmd._marking import check_spmd, checked_axes, mark, mark_whole
from torch_xla.distributed.spmd._mesh import Mesh as Mesh
from torch_xla.distributed.spmd._mesh import PartitionSpec as PartitionSpec
from torch_xla.distributed.spmd._mesh import get_1d_mesh as get_1d_mesh
from torch_xla.distributed.spmd._mesh import get_global_mesh as get_global_mesh
from torch_xla.distributed.spmd._mesh import set_global_mesh as set_global_mesh
from torch_xla.distributed.spmd._shards import ShardingType as ShardingType
from torch_xla.distributed.spmd.xla_sharded_tensor import XLAShardedTensor, described
from torch_xla.distributed.spmd.xla_sharded_tensor import unwrap_sharded_tensor as unwrap_sharded_tensor
from torch_xla.distributed.spmd.xla_sharded_tensor import wrap_as_sharded_tensor as wrap_as_sharded_tensor
from torch_xla.distributed.spmd.xla_sharded_tensor import wrap_if_sharded as wrap_if_sharded

_MANUAL = "it serves Pallas kernels. Use mark_sharding, and XLA divides the operators by itself"
enable_manual_sharding = _refusals.Refused("enable_manual_sharding", _MANUAL)
disable_manual_sharding = _refusals.Refused("disable_manual_sharding", _MANUAL)
shard_as = _refusals.Refused("shard_as", "it needs JAX. Give both tensors the same spec with mark_sharding")


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Splits `t` itself, which stays so when it is updated. Its values and its gradients do not change.

    For each dimension, the spec has None, or the name or index of a mesh axis, or a tuple of those.
    """
    return described(wrap_as_sharded_tensor(mark(t, mesh, partition_spec)), mesh, partition_spec)


# PyTorch/XLA needs this for a tensor that is already marked.
annotate_custom_sharding = mark_sharding


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    """Gives every device all of `t`."""
    mark_whole(t)
    return described(t, None, None).global_tensor if isinstance(t, XLAShardedTensor) else t


class MarkShardingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
        ctx.mesh, ctx.partition_spec = mesh, partition_spec
        return mark(tensor.clone(), mesh, partition_spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return mark(grad.clone(), ctx.mesh, ctx.partition_spec), None, None


def mark_sharding_with_gradients(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    """A sharded copy of `t`. The gradient that flows back through it is sharded in the same way."""
    result: torch.Tensor = MarkShardingFunction.apply(unwrap_sharded_tensor(t), mesh, partition_spec)
    return result


@untraced
def _finish_gradients(module: torch.nn.Module, grad_input: Any, _grad_output: Any) -> None:
    gradients: list[Any] = [*grad_input, *(parameter.grad for parameter in module.parameters())]
    runtime.barrier(gradient for gradient in gradients if getattr(gradient, "is_xla", False))


def apply_backward_optimization_barrier(m: torch.nn.Module) -> None:
    """Has XLA compute the module's gradients before it goes on to earlier layers, and so free its inputs."""
    if not isinstance(m, torch.nn.Module):
        raise TypeError(f"apply_backward_optimization_barrier needs a module, not a {type(m).__name__}")
    m.register_full_backward_hook(_finish_gradients)


@dataclasses.dataclass
class ShardingSpec:
    """How to split the tensors of a batch. With `minibatch`, each process has loaded only its own rows."""

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        checked_axes(self.mesh, self.partition_spec)

    def can_apply(self, t: torch.Tensor) -> bool:
        """Whether the spec has an entry for each dimension of `t`."""
        return len(self.partition_spec) == t.dim()

    def fitted_to(self, t: torch.Tensor) -> "ShardingSpec | None":
        """What a loader uses for this tensor of a batch. None leaves it whole."""
        if self.can_apply(t):
            return self
        if self.minibatch and t.dim() and self.partition_spec and spans_processes():
            # Such as the labels. They differ between processes, so they cannot be copies of one tensor.
            return ShardingSpec(self.mesh, (self.partition_spec[0], *[None] * (t.dim() - 1)), True)
        return None

    def apply(self, t: torch.Tensor) -> None:
        mark(t, self.mesh, self.partition_spec)

    def upload(self, cpu_tensor: torch.Tensor, device: Device | None = None) -> torch.Tensor:
        """A sharded copy, which autograd does not track. Each device is sent only its part."""
        check_spmd()
        source = cpu_tensor.detach()
        if self.minibatch and source.dim() and self.can_apply(source):
            return upload_minibatch(source.cpu(), self.mesh.sharding(self.partition_spec), resolve(device))
        if 0 in source.stride():  # Otherwise the step being recorded would expand it.
            source = source.contiguous()
        result = torch.empty_like(source, device=resolve(device))
        self.apply(result)
        return result.copy_(source)
