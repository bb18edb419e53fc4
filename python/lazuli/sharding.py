"""SPMD, in which xla:0 spans all of the plugin's devices, and how its tensors are split over them."""

import math
from typing import NamedTuple

import torch

from lazuli import _native, _settings


class Sharding(NamedTuple):
    """A tensor cut into a grid of tiles, each held by equally many devices."""

    parts: tuple[int, ...]  # Along each dimension.
    tile_of: tuple[int, ...]  # For each device, counting the grid in row-major order.

    def tile_shape(self, shape: torch.Size) -> tuple[int, ...]:
        """Rounded up: where a size does not divide, the last tiles are padded."""
        return tuple(-(-size // count) for size, count in zip(shape, self.parts, strict=True))

    def indices(self, shape: torch.Size, device: int) -> tuple[slice, ...]:
        """The part of a tensor that a device holds."""
        indices = []
        for dim, (size, length) in enumerate(zip(shape, self.tile_shape(shape), strict=True)):
            place = self.tile_of[device] // math.prod(self.parts[dim + 1 :]) % self.parts[dim]
            indices.append(slice(min(place * length, size), min((place + 1) * length, size)))
        return tuple(indices)

    def __str__(self) -> str:
        """As XLA writes it, such as "{devices=[2,1]0,1}"."""
        copies = len(self.tile_of) // math.prod(self.parts)
        if copies == len(self.tile_of):
            return "{replicated}"
        grid = ",".join(map(str, self.parts if copies == 1 else (*self.parts, copies)))
        devices = ",".join(map(str, sorted(range(len(self.tile_of)), key=self.tile_of.__getitem__)))
        return f"{{devices=[{grid}]{devices}{'' if copies == 1 else ' last_tile_dim_replicate'}}}"


def use_spmd() -> None:
    """Does not start the runtime, and cannot be undone."""
    _native.call("use_spmd")


def is_spmd() -> bool:
    core = _native.core()
    return bool(core.lz_runtime_is_spmd()) or (
        not core.lz_runtime_is_started() and _settings.flag("XLA_USE_SPMD")
    )


def hardware_count() -> int:
    """How many devices the plugin has, in either mode."""
    return int(_native.call("hardware_count"))


def shard(tensor: torch.Tensor, sharding: Sharding) -> None:
    """Changes no value, so autograd is not told."""
    _native.call("shard", tensor, *sharding)


def sharding_of(tensor: torch.Tensor) -> Sharding:
    """Ends the step if the tensor is pending or a view, since XLA decides when it compiles."""
    parts, tile_of = _native.call("sharding_of", tensor)
    return Sharding(tuple(parts), tuple(tile_of))
