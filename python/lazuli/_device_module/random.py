"""The devices' random streams, under the names of `torch.cuda.random`."""

from collections.abc import Iterable

import torch

from lazuli import runtime
from lazuli._device_module._index import Device, index_of


def get_rng_state(device: Device = None) -> torch.Tensor:
    return runtime.default_generator(index_of(device)).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(runtime.device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    runtime.default_generator(index_of(device)).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def initial_seed() -> int:
    return runtime.default_generator().initial_seed()


def manual_seed(seed: int) -> None:
    runtime.manual_seed(seed, runtime.current_device())


def manual_seed_all(seed: int) -> None:
    runtime.manual_seed(seed)


def seed() -> None:
    runtime.default_generator().seed()


def seed_all() -> None:
    runtime.manual_seed(runtime.default_generator().seed())
