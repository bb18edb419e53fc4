"""The devices as a grid with named axes, and what a partition spec means on it."""

import ast
import math
import operator
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy
from numpy.typing import NDArray

from lazuli.sharding import Sharding
from torch_xla import runtime

Axis = str | int
# For each dimension of a tensor, the mesh axes that split it, outermost first.
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]


class MeshError(ValueError, AssertionError):
    """A mesh that does not fit the devices. PyTorch/XLA asserts these things, so callers catch that."""


def integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        flat = values.flatten().tolist() if hasattr(values, "flatten") else values
        return tuple([operator.index(value) for value in flat])
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}") from None


class Mesh:
    """All the devices, laid out in `mesh_shape` in row-major order."""

    def __init__(
        self,
        device_ids: Iterable[SupportsIndex],
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self._ids = ids = integers("device_ids", device_ids)
        self.mesh_shape = shape = integers("mesh_shape", mesh_shape)
        self.axis_names = names = None if axis_names is None else tuple([str(name) for name in axis_names])
        count = runtime.global_runtime_device_count()
        if sorted(ids) != list(range(count)):
            raise MeshError(
                f"a mesh needs each of the {count} devices once, but device_ids is {list(ids)}. "
                "On the CPU, CPU_NUM_DEVICES sets how many there are."
            )
        if math.prod(shape) != count or any(size < 1 for size in shape):
            raise MeshError(f"{count} devices do not fill a mesh of shape {shape}")
        if names is not None and not len(set(names)) == len(names) == len(shape):
            raise MeshError(f"a mesh of shape {shape} needs a distinct name for each axis, not {names}")
        # Made once: torch.compile then guards on one string, however many devices there are.
        self._text = f"{{'device_ids': {list(ids)}, 'mesh_shape': {shape}, 'axis_names': {names}}}"

    def __repr__(self) -> str:
        return f"Mesh({list(self._ids)}, {self.mesh_shape}, {self.axis_names})"

    def __str__(self) -> str:
        return self._text

    @staticmethod
    def from_str(mesh_str: str) -> "Mesh | None":
        """The reverse of `str(mesh)`, or None for other text."""
        try:
            return Mesh(**ast.literal_eval(mesh_str))
        except MeshError:
            raise
        except (SyntaxError, TypeError, ValueError):
            return None

    @property
    def device_ids(self) -> NDArray[numpy.int64]:
        return numpy.array(self._ids)

    def size(self) -> int:
        return len(self._ids)

    def shape(self) -> OrderedDict[Axis, int]:
        """The size of each axis, by its name if it has one."""
        return OrderedDict(zip(self.axis_names or range(len(self.mesh_shape)), self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> NDArray[numpy.int64]:
        """The device ids, in the mesh's shape."""
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        return self.axis_names.index(name) if self.axis_names and name in self.axis_names else None

    def axes(self, partition_spec: PartitionSpec) -> list[list[int]]:
        """For each entry of the spec, the indices of the axes that it names."""
        if not isinstance(partition_spec, (tuple, list)):
            raise TypeError(
                f"a partition spec is a tuple with an entry for each dimension, not {partition_spec!r}"
            )
        groups = [self._axes(entry) for entry in partition_spec]
        used = [axis for group in groups for axis in group]
        if len(set(used)) != len(used):
            raise ValueError(f"the partition spec {partition_spec} uses a mesh axis twice")
        return groups

    def sharding(self, partition_spec: PartitionSpec) -> Sharding:
        """What each device holds. Devices that differ only along axes left out hold the same."""
        groups = self.axes(partition_spec)
        tile_of = [0] * self.size()
        for axis in (axis for group in groups for axis in group):
            size, stride = self.mesh_shape[axis], math.prod(self.mesh_shape[axis + 1 :])
            for position, device in enumerate(self._ids):
                tile_of[device] = tile_of[device] * size + position // stride % size
        parts = (math.prod(self.mesh_shape[axis] for axis in group) for group in groups)
        return Sharding(tuple(parts), tuple(tile_of))

    def _axes(self, entry: Any) -> list[int]:
        if entry is None:
            return []
        return [self._axis(axis) for axis in (entry if isinstance(entry, (tuple, list)) else [entry])]

    def _axis(self, axis: Any) -> int:
        wanted = self.get_axis_name_idx(axis) if isinstance(axis, str) else axis
        for index in range(len(self.mesh_shape)):  # So the result is a constant, even if `axis` is symbolic.
            if wanted == index:
                return index
        raise ValueError(f"the mesh has no axis {axis!r}; its axes are {list(self.shape())}")


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    """Keeps a mesh for libraries that look for one."""
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    """All the devices in a row."""
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
