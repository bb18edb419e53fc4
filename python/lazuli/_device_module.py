"""`torch.xla`: what checkpointing, fork_rng, autocast and FSDP look for in a device's module."""

import contextlib
from collections.abc import Iterator

import torch

from lazuli import _native, runtime
from lazuli._queues import Event as Event
from lazuli._queues import Stream as Stream
from lazuli._queues import current_stream as current_stream
from lazuli._queues import stream as stream
from lazuli.runtime import current_device as current_device
from lazuli.runtime import device_count as device_count

_Device = torch.device | str | int | None

# torch.utils.checkpoint saves the device's random state only if this is true.
_initialized = True


def _index(device: _Device) -> int:
    if isinstance(device, str | torch.device):
        parsed = torch.device(device)
        if parsed.type != "xla":
            raise ValueError(f"expected an xla device, but got {parsed}")
        device = parsed.index
    return current_device() if device is None else device


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return runtime.is_started()


def set_device(device: _Device) -> None:
    runtime.set_device(_index(device))


@contextlib.contextmanager
def device(device: _Device) -> Iterator[None]:
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def synchronize(device: _Device = None) -> None:
    runtime.end_step(wait=True, index=_index(device))


def empty_cache() -> None:
    """Frees the memory that the CPU keeps for later steps. An accelerator's plugin keeps its own."""
    _native.core().lz_runtime_release_memory()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return runtime.default_generator(_index(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    runtime.default_generator(_index(device)).set_state(new_state)


def initial_seed() -> int:
    return runtime.default_generator().initial_seed()


def manual_seed(seed: int) -> None:
    runtime.manual_seed(seed, current_device())


def manual_seed_all(seed: int) -> None:
    runtime.manual_seed(seed)
