"""Copying the parts that this process's devices hold to the host, and back."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from types import EllipsisType

import torch

from lazuli.sharding import Sharding, local_devices, read_shard, sharding_of, write_shards
from torch_xla._spmd_mode import global_runtime_device_attributes


class ShardingType(enum.IntEnum):
    """XLA's kinds of sharding. A tensor here is REPLICATED, TILED, or PARTIAL if its tiles have copies."""

    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


def type_of(sharding: Sharding) -> ShardingType:
    tiles = math.prod(sharding.parts)
    if tiles == 1:
        return ShardingType.REPLICATED
    return ShardingType.TILED if tiles == len(sharding.tile_of) else ShardingType.PARTIAL


def _unpadded(data: torch.Tensor, indices: Sequence[slice]) -> torch.Tensor:
    return data[tuple(slice(index.stop - index.start) for index in indices)]


@dataclasses.dataclass
class XLAShard:
    """A copy, on the CPU, of what one device holds."""

    data: torch.Tensor  # Padded with zeros to the shape that all shards have.
    indices: tuple[slice, ...] | EllipsisType  # Its place in the whole; `...` if it is the whole.
    shard_device: str
    replica_id: int  # Counts the devices that hold the same part.

    @property
    def unpadded_data(self) -> torch.Tensor:
        return self.data if self.indices is ... else _unpadded(self.data, self.indices)

    @unpadded_data.setter
    def unpadded_data(self, values: torch.Tensor) -> None:
        self.unpadded_data[...] = values


def _local_names() -> dict[int, str]:
    attributes = global_runtime_device_attributes()
    return {device: str(attributes[device]["name"]) for device in local_devices()}


def read_local_shards(tensor: torch.Tensor) -> list[XLAShard]:
    sharding, shards = sharding_of(tensor), []
    is_whole, shape = type_of(sharding) is ShardingType.REPLICATED, sharding.tile_shape(tensor.shape)
    for device, name in _local_names().items():
        data, indices = read_shard(tensor, device), sharding.indices(tensor.shape, device)
        if data.shape != shape:
            part, data = data, data.new_zeros(shape)
            _unpadded(data, indices).copy_(part)
        replica = sharding.tile_of[:device].count(sharding.tile_of[device])
        shards.append(XLAShard(data, ... if is_whole else indices, name, replica))
    return shards


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(*(x.resolve_conj().contiguous().view(-1).view(torch.uint8) for x in (a, b)))


def load_local_shards(tensor: torch.Tensor, shards: Sequence[XLAShard]) -> None:
    sharding, names = sharding_of(tensor), _local_names()
    if type_of(sharding) is ShardingType.REPLICATED:
        raise RuntimeError("this tensor is whole on every device, so it has no shards to load: use copy_")
    given = {shard.shard_device: shard.data for shard in shards}
    if sorted(shard.shard_device for shard in shards) != sorted(names.values()):
        raise RuntimeError(
            f"expected a shard for each of {list(names.values())}, "
            f"but got {[shard.shard_device for shard in shards]}"
        )
    shape, parts = sharding.tile_shape(tensor.shape), {}
    first_of_tile: dict[int, int] = {}
    for device, name in names.items():
        data = given[name]
        if (data.shape, data.dtype) != (shape, tensor.dtype):
            raise RuntimeError(
                f"a shard of this tensor is {tensor.dtype} {list(shape)}, with its padding, "
                f"but that of {name} is {data.dtype} {list(data.shape)}"
            )
        parts[device] = _unpadded(data, sharding.indices(tensor.shape, device))
        first = first_of_tile.setdefault(sharding.tile_of[device], device)
        if first != device and not _same_bits(parts[first], parts[device]):
            raise RuntimeError(f"{names[first]} and {name} hold the same part, but their shards differ")
    write_shards(tensor, sharding, parts)
