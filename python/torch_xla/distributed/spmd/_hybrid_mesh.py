"""A mesh whose devices are ordered by how they are connected."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from torch_xla import runtime
from torch_xla.distributed.spmd._mesh import Mesh, MeshError, integers

_Attributes = dict[str, Any]


def _slices(attributes: list[_Attributes], count: int) -> list[list[int]]:
    """The devices of each slice. Devices that are all of one slice are dealt out by process."""
    found: dict[int, list[int]] = {}
    for device, own in enumerate(attributes):
        found.setdefault(own.get("slice_index", 0), []).append(device)
    size = len(attributes) // count
    if len(found) == 1:
        ordered = sorted(range(len(attributes)), key=lambda at: attributes[at].get("process_index", 0))
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
    slices = [found[index] for index in sorted(found)]
    if [len(devices) for devices in slices] != [size] * count:
        raise MeshError(
            f"dcn_mesh_shape must have a place for each slice, and has {count}, "
            f"but the slices have {[len(devices) for devices in slices]} devices"
        )
    return slices


def _factors(size: int, lengths: list[int]) -> list[int]:
    """How much of each physical axis makes a mesh axis: whole ones if possible, whose links form rings."""
    axes = [axis for axis, length in enumerate(lengths) if length > 1]
    for count in range(len(axes), 0, -1):
        for chosen in itertools.combinations(axes, count):
            if math.prod(lengths[axis] for axis in chosen) == size:
                return [length if axis in chosen else 1 for axis, length in enumerate(lengths)]
    factors: list[int] = []
    for length in lengths:
        factors.append(math.gcd(length, size // math.prod(factors)))
    return factors


def _arrange(devices: list[int], attributes: list[_Attributes], shape: tuple[int, ...]) -> NDArray[Any]:
    """One slice as a grid. The last axis, which is taken to communicate most, chooses its links first."""
    grid = numpy.array(devices).reshape(shape)
    own = [attributes[device] for device in devices]
    if not all("coords" in device for device in own):
        return grid
    places = numpy.array([[device.get("core_on_chip", 0), *device["coords"]] for device in own])
    places -= places.min(0)
    lengths = (places.max(0) + 1).tolist()
    if not math.prod(lengths) == len(numpy.unique(places, axis=0)) == len(devices):
        return grid
    indices = numpy.zeros((len(shape), len(devices)), int)
    for axis in reversed(range(len(shape))):
        stride = 1
        for physical, factor in enumerate(_factors(shape[axis], lengths)):
            indices[axis] += places[:, physical] % factor * stride
            places[:, physical] //= factor
            lengths[physical] //= factor
            stride *= factor
    grid[tuple(indices)] = devices
    return grid


class HybridMesh(Mesh):
    """A grid of slices, `dcn_mesh_shape`, each of which is a grid of devices, `ici_mesh_shape`.

    An axis has the product of its two sizes. Put the axes that communicate most last.
    """

    def __init__(
        self,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner = integers("ici_mesh_shape", ici_mesh_shape)
        outer = (1,) * len(inner) if dcn_mesh_shape is None else integers("dcn_mesh_shape", dcn_mesh_shape)
        if len(inner) != len(outer):
            raise MeshError(f"ici_mesh_shape {inner} and dcn_mesh_shape {outer} must have as many axes")
        attributes: list[_Attributes] = sorted(
            runtime.global_runtime_device_attributes(), key=lambda own: int(str(own["name"]).split(":")[-1])
        )
        if math.prod(inner + outer) != len(attributes) or any(size < 1 for size in inner + outer):
            raise MeshError(
                f"{len(attributes)} devices do not fill ici_mesh_shape {inner} times dcn_mesh_shape {outer}"
            )
        slices = [_arrange(devices, attributes, inner) for devices in _slices(attributes, math.prod(outer))]
        # Each axis counts slices, and within that a slice's devices.
        order = [axis + half for axis in range(len(inner)) for half in (0, len(inner))]
        grid = numpy.stack(slices).reshape(outer + inner).transpose(order)
        super().__init__(grid, [a * b for a, b in zip(outer, inner, strict=True)], axis_names)
        self.ici_mesh_shape, self.dcn_mesh_shape, self.device_attributes = inner, outer, attributes
