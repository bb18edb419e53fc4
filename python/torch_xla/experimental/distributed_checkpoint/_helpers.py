"""A sharded tensor in the terms of `torch.distributed.checkpoint`: the chunks that this process holds."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from lazuli import _native, runtime
from lazuli.sharding import Sharding, is_spmd, local_devices, read_shard, shard, sharding_of
from torch_xla._devices import is_xla_tensor
from torch_xla._nests import map_tensors


def is_on_mesh(value: object) -> bool:
    """Whether it is a tensor of the SPMD device, with elements."""
    if not isinstance(value, torch.Tensor) or isinstance(value, DTensor):
        return False
    return is_xla_tensor(value) and value.numel() > 0 and is_spmd()


def _is_sharded_tensor(value: Any) -> bool:
    """Whether the devices hold different parts of it."""
    if isinstance(value, Shards):
        return math.prod(value.layout_on_mesh.sharding.parts) > 1
    return is_on_mesh(value) and math.prod(sharding_of(value).parts) > 1


class Tile(NamedTuple):
    chunk: ChunkStorageMetadata
    devices: list[int]  # This process's that hold it.


class Layout(NamedTuple):
    sharding: Sharding
    tiles: list[Tile]  # This process's, each once.
    # Reading or writing it then takes a program, which all processes must run in the same order.
    is_view: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """Call with no step pending."""
        steps = _native.core().lz_runtime_uncapped_step_count
        before, sharding = steps(), sharding_of(tensor)
        is_view = steps() != before or tensor.nbytes != tensor.untyped_storage().nbytes()
        tiles: dict[int, Tile] = {}
        for device in local_devices():
            indices = sharding.indices(tensor.shape, device)
            chunk = ChunkStorageMetadata(
                torch.Size(index.start for index in indices),
                torch.Size(index.stop - index.start for index in indices),
            )
            tiles.setdefault(sharding.tile_of[device], Tile(chunk, [])).devices.append(device)
        return cls(sharding, list(tiles.values()), is_view)


class Shards(torch.Tensor):
    """Stands for a tensor in a state dict, as a DTensor would, and reads a shard when it is asked for one.

    It is a tensor, with no data, because the planners look inside only those lists that hold tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    layout_on_mesh: Layout
    _source: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """Call with no step pending."""
        result = torch.Tensor._make_subclass(
            cls, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        )
        source = tensor.as_subclass(torch.Tensor).detach()
        result.layout_on_mesh = layout = Layout.of(source)
        if layout.is_view:
            source = source.clone(memory_format=torch.contiguous_format)
            shard(source, layout.sharding)
            runtime.end_step()
        result._keep(source)
        return result

    def _keep(self, source: torch.Tensor) -> None:
        self._source = source

    def _tiles(self) -> dict[torch.Size, Tile]:
        """Those with elements, by their offsets."""
        return {tile.chunk.offsets: tile for tile in self.layout_on_mesh.tiles if tile.chunk.sizes.numel()}

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(fqn, tile.chunk.offsets, number),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(tile.chunk, properties, self.shape),
            )
            for number, tile in enumerate(self._tiles().values())
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return read_shard(self._source, self._tiles()[index.offset].devices[0])


class _CpuShards(Shards):
    """The same, with this process's shards already on the host."""

    def _keep(self, source: torch.Tensor) -> None:
        self._copies = {at: read_shard(source, tile.devices[0]) for at, tile in self._tiles().items()}

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return self._copies[index.offset]


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", copy=True)
    return tensor.as_subclass(torch.Tensor).detach().to("cpu", copy=True)


def _holds_tensors(value: object) -> bool:
    """Whether the planners look inside it. They pickle anything else as one object."""
    return isinstance(value, torch.Tensor | Mapping) or (
        isinstance(value, list) and any(map(_holds_tensors, value))
    )


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _CpuShards.of(value) if _is_sharded_tensor(value) else _host_copy(value)
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if _holds_tensors(value):
        return [_snapshot(item) for item in value]
    return copy.deepcopy(
        map_tensors(value, lambda tensor: _host_copy(tensor) if is_xla_tensor(tensor) else tensor)
    )


def _sharded_cpu_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy for SPMDSavePlanner that shares nothing with the original, and needs no device."""
    states = {
        key: item.state_dict() if isinstance(item, Stateful) else item for key, item in state_dict.items()
    }
    if runtime.is_started():
        runtime.end_step()
    return {key: _snapshot(item) for key, item in states.items()}
