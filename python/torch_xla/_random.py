"""A device's random state, as the single integer that PyTorch/XLA's callers expect."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch

import lazuli.runtime
from torch_xla._devices import Device, resolve


def manual_seed(seed: int, device: Device | None = None) -> None:
    """Seeds one device, by default the current one. `torch.manual_seed` seeds them all, and the CPU."""
    lazuli.runtime.manual_seed(seed, resolve(device).index)


def get_rng_state(device: Device | None = None) -> int:
    """An int64 from which `set_rng_state` replays the draws that follow this call.

    A seed and a position do not fit in one int64, so a stream that has been drawn from is reseeded from both.
    `torch.xla.get_rng_state` returns the whole state and leaves the stream alone.
    """
    generator = lazuli.runtime.default_generator(resolve(device).index)
    state, seed = generator.get_state(), generator.initial_seed()
    if not torch.equal(state, torch.Generator(generator.device).manual_seed(seed).get_state()):
        seed = int.from_bytes(hashlib.blake2b(bytes(state.tolist()), digest_size=8).digest())
        generator.manual_seed(seed)
    return seed - 2**64 if seed >= 2**63 else seed


def set_rng_state(seed: int, device: Device | None = None) -> None:
    """Restores a state from `get_rng_state`. Any other integer serves as a seed."""
    manual_seed(seed, device)


@contextlib.contextmanager
def fork_rng(device: Device | None = None, enabled: bool = True) -> Iterator[None]:
    """After the block, the device draws what it would have drawn without it."""
    if not enabled:
        yield
        return
    generator = lazuli.runtime.default_generator(resolve(device).index)
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)
