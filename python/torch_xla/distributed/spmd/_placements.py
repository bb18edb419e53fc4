"""Between DTensor's terms and a mesh's: a placement for each mesh axis, or axes for each dimension."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_xla.distributed.spmd._mesh import Mesh, PartitionSpec

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def convert_to_xla_mesh(dt_mesh: "DeviceMesh | Mesh") -> Mesh:
    if isinstance(dt_mesh, Mesh):
        return dt_mesh
    if getattr(dt_mesh, "device_type", None) != "xla":
        raise TypeError(f'expected a Mesh or a DeviceMesh of the type "xla", but got {dt_mesh!r}')
    return Mesh(dt_mesh.mesh, dt_mesh.mesh.shape, dt_mesh.mesh_dim_names)


def convert_to_xla_partition_spec(tensor: torch.Tensor, placements: Sequence[Any]) -> PartitionSpec:
    rank = tensor.dim()
    groups: list[list[int]] = [[] for _ in range(rank)]
    for axis, placement in enumerate(placements):
        if placement.is_shard() and not hasattr(placement, "split_factor"):
            if not -rank <= placement.dim < rank:
                raise IndexError(f"{placement!r} names a dimension that a tensor of rank {rank} lacks")
            groups[placement.dim].append(axis)
        elif not placement.is_replicate():
            raise NotImplementedError(
                f"the placement {placement!r} is not implemented under SPMD: use Shard or Replicate"
            )
    return tuple([tuple(axes) if len(axes) > 1 else axes[0] if axes else None for axes in groups])


def spec_on_mesh(tensor: torch.Tensor, mesh: Mesh, placements: Sequence[Any] | None) -> PartitionSpec:
    """Without placements, every device has all of the tensor."""
    if placements is not None and len(placements) != len(mesh.mesh_shape):
        raise ValueError(
            f"a mesh of shape {mesh.mesh_shape} needs a placement for each axis, not {placements}"
        )
    return convert_to_xla_partition_spec(tensor, placements or ())


def dtensor_spec(tensor: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Any:
    """The DTensorSpec that says the same."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    placements: list[Any] = [Replicate()] * len(mesh.mesh_shape)
    for dim, axes in enumerate(mesh.axes(partition_spec)):
        if axes != sorted(axes):
            raise ValueError(
                f"no placements say {partition_spec}: they split in the order of the mesh's axes"
            )
        for axis in axes:
            placements[axis] = Shard(dim)
    device_mesh = DeviceMesh("xla", mesh.get_logical_mesh().tolist(), mesh_dim_names=mesh.axis_names)
    return DTensorSpec(
        device_mesh, tuple(placements), TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    )
