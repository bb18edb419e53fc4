"""PyTorch's default planners, taught to read and write a tensor of the SPMD device shard by shard."""

import collections
import dataclasses
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lazuli import runtime
from lazuli.sharding import write_shards
from torch_xla.experimental.distributed_checkpoint._helpers import (
    Layout,
    Shards,
    _is_sharded_tensor,
    is_on_mesh,
)


class _Entries:
    """The two halves of a planner's flattened state dict."""

    state_dict: dict[str, Any]

    @property
    def sharded_state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self.state_dict.items() if _is_sharded_tensor(value)}

    @property
    def unsharded_state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self.state_dict.items() if not _is_sharded_tensor(value)}

    def _settled_tensors(self) -> dict[str, torch.Tensor]:
        """Those of the SPMD device. All processes end the step here, since later they do different things."""
        tensors = {key: value for key, value in sorted(self.state_dict.items()) if is_on_mesh(value)}
        if tensors:
            runtime.end_step()
        return tensors


class SPMDSavePlanner(_Entries, DefaultSavePlanner):
    """Has each process write the shards of its own devices. What several devices hold is written once."""

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        shards = {key: Shards.of(tensor) for key, tensor in self._settled_tensors().items()}
        self.state_dict = {**self.state_dict, **shards}

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        plans, metadata = super().create_global_plan(all_plans)
        # PyTorch makes this check only when there are several plans.
        for key, value in self.state_dict.items():
            if isinstance(value, Shards):
                saved = metadata.state_dict_metadata.get(key)
                chunks = saved.chunks if isinstance(saved, TensorStorageMetadata) else []
                if sum(chunk.sizes.numel() for chunk in chunks) != value.numel():
                    raise RuntimeError(
                        f"other processes hold parts of {key}, so all must save it together: "
                        'call init_process_group("gloo", init_method="xla://") first'
                    )
        return plans, metadata


class _Target:
    """A tensor that is being loaded, and the parts of it that have been read so far."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.as_subclass(torch.Tensor).detach()
        self.layout = Layout.of(self.tensor)
        self._parts: dict[int, torch.Tensor] = {}

    def read_items(self, key: str, saved: object) -> list[ReadItem]:
        if not isinstance(saved, TensorStorageMetadata):
            raise ValueError(f"{key} is a tensor here, but not in the checkpoint")
        chunks = [tile.chunk for tile in self.layout.tiles]
        items = [item for item in create_read_items_for_chunk_list(key, saved, chunks) if all(item.lengths)]
        if sum(item.lengths.numel() for item in items) != sum(chunk.sizes.numel() for chunk in chunks):
            raise ValueError(f"the checkpoint holds only a part of {key}")
        return items

    def part(self, number: int) -> torch.Tensor:
        if number not in self._parts:
            sizes = self.layout.tiles[number].chunk.sizes
            self._parts[number] = torch.empty(sizes, dtype=self.tensor.dtype, device="cpu")
        return self._parts[number]

    def write(self) -> None:
        tiles = enumerate(self.layout.tiles)
        parts = {device: self.part(number) for number, tile in tiles for device in tile.devices}
        write_shards(self.tensor, self.layout.sharding, parts)
        self._parts = {}


class SPMDLoadPlanner(_Entries, DefaultLoadPlanner):
    """Has each process read the shards of its own devices, however the checkpoint was split.

    A tensor keeps its sharding, and is sent to the devices as soon as its last part has been read.
    """

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()  # Which checks keys and sizes.
        assert self.metadata is not None
        saved = self.metadata.state_dict_metadata
        self._targets = {
            key: _Target(value) for key, value in self._settled_tensors().items() if key in saved
        }
        own = [item for key, target in self._targets.items() for item in target.read_items(key, saved[key])]
        self._unread = collections.Counter(item.dest_index.fqn for item in own)
        others = [item for item in plan.items if item.dest_index.fqn not in self._targets]
        return dataclasses.replace(plan, items=others + own)

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        for key, target in self._targets.items():
            if key not in self._unread and not target.layout.is_view:  # Its local parts are all empty.
                target.write()
        if not self._unread:
            self._write_views()
        return super().finish_plan(new_plan)

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        target = self._targets.get(index.fqn)
        return target.part(index.index) if target else super().lookup_tensor(index)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        key = read_item.dest_index.fqn
        if key not in self._unread:
            return
        self._unread[key] -= 1
        if self._unread[key] == 0:
            del self._unread[key]
            if not self._targets[key].layout.is_view:
                self._targets[key].write()
            if not self._unread:
                self._write_views()

    def _write_views(self) -> None:
        """Last, and in the order of their keys: each process reads in an order of its own."""
        for target in self._targets.values():
            if target.layout.is_view:
                target.write()
