"""Lets an "xla" DeviceMesh be a mesh of ranks, for DTensor and FSDP2. torch takes every one to mean SPMD."""

import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist

from lazuli import runtime, sharding
from lazuli.patches import registry
from lazuli.patches.imports import after_import


def _means_spmd() -> bool:
    """A lone process may make its mesh first, and call `use_spmd` afterwards."""
    return sharding.is_spmd() or not (dist.is_initialized() or "RANK" in os.environ)


class _XlaUnderSpmd(str):
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True and _means_spmd()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _narrow_test_for_xla(function: FunctionType) -> None:
    """Has its `device_type == "xla"` hold only under SPMD. In place, since many modules import it by name."""
    constants = [
        _XlaUnderSpmd(c) if type(c) is str and c == "xla" else c for c in function.__code__.co_consts
    ]
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))
    registry.patched.add(function.__qualname__)


def _set_up_world(set_up: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.device_type == "xla":
        if not dist.is_initialized():
            dist.init_process_group("xla", init_method="xla://")
        if "xla" not in dist.get_backend() and dist.get_backend() != "fake":
            raise RuntimeError(
                f'an "xla" DeviceMesh needs the backend "xla", not {dist.get_backend()!r}. '
                'Call init_process_group("xla", init_method="xla://").'
            )
        runtime.device_count()  # Otherwise torch would choose xla:LOCAL_RANK, and a rank has only xla:0.
    return set_up(self, *args, **kwargs)


def _patch_meshes(module: Any) -> None:
    _narrow_test_for_xla(module.DeviceMesh.__init__)
    registry.around(module.DeviceMesh, "_setup_world_group_and_device")(_set_up_world)


def _patch_dtensor(module: Any) -> None:
    _narrow_test_for_xla(module.distribute_tensor)
    _narrow_test_for_xla(module.distribute_module)


def _make_default_mesh(make: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    return make("xla" if "xla" in dist.get_backend() else device_type, *args, **kwargs)


def _patch_default_mesh(module: Any) -> None:
    registry.around(module, "init_device_mesh")(_make_default_mesh)


def _initialize_fsdp(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A bare number would mean a CUDA device. A rank has one device, whatever its number on the host."""
    if isinstance(kwargs.get("device_id"), int) and dist.is_initialized() and "xla" in dist.get_backend():
        kwargs["device_id"] = torch.device("xla", runtime.current_device())
    initialize(*args, **kwargs)


def _patch_fsdp(module: Any) -> None:
    registry.around(module.FullyShardedDataParallel, "__init__")(_initialize_fsdp)


def _add_fsdp_kernels(module: Any) -> None:
    """Older releases register these composites only for a list of devices."""
    for name in ("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"fsdp::{name}", "CPU"):
            kernel = torch.library.get_kernel(f"fsdp::{name}", "CPU")
            module.lib.impl(name, kernel.call_boxed, "XLA", with_keyset=True)


def install() -> None:
    after_import("torch.distributed.device_mesh", _patch_meshes)
    after_import("torch.distributed.tensor._api", _patch_dtensor)
    after_import("torch.distributed.fsdp.fully_sharded_data_parallel", _patch_fsdp)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_init", _patch_default_mesh)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_collectives", _add_fsdp_kernels)
