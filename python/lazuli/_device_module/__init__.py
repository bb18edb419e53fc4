"""`torch.xla`: what scripts use of `torch.cuda`, and what torch itself looks for in a device's module."""

# ruff: noqa: F401

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lazuli import runtime
from lazuli._device_module import amp, memory, nvtx, random, streams
from lazuli._device_module._index import Device, index_of
from lazuli._device_module.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
)
from lazuli._device_module.properties import (
    get_device_capability,
    get_device_name,
    get_device_properties,
    is_bf16_supported,
    is_tf32_supported,
)
from lazuli._device_module.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from lazuli._device_module.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)
from lazuli.runtime import current_device, device_count

# torch.utils.checkpoint saves the device's random state only if this is true.
_initialized = True


def is_available() -> bool:
    return True


def init() -> None:
    device_count()


def is_initialized() -> bool:
    return runtime.is_started()


def set_device(device: Device) -> None:
    runtime.set_device(index_of(device))


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    """As for CUDA, a negative index changes nothing."""
    previous, index = current_device(), index_of(device)
    set_device(previous if index < 0 else index)
    try:
        yield
    finally:
        set_device(previous)


def device_of(obj: torch.Tensor | torch.UntypedStorage) -> contextlib.AbstractContextManager[None]:
    return device(obj.device) if obj.device.type == "xla" else contextlib.nullcontext()


def synchronize(device: Device = None) -> None:
    runtime.end_step(wait=True, index=index_of(device))


def ipc_collect() -> None:
    """There is never anything to collect, since processes cannot share an xla tensor."""


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    raise NotImplementedError(
        "xla fixes its share of a GPU's memory as it starts: set PJRT_ALLOCATOR_FRACTION"
    )


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return tuple(map(runtime.default_generator, range(device_count())))
    note = f": torch.cuda.{name} has no counterpart on xla" if name in torch.cuda.__all__ else ""
    raise AttributeError(f"module 'torch.xla' has no attribute {name!r}{note}")
