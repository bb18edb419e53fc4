"""Functions that PyTorch/XLA traces once, to save its cost of recording.

Here they are recorded at each call, like any other code, so one that is not pure after all is still right.
`torch.compile(backend="openxla")` is what replays a function without running its Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla import _random, _refusals

_refusals.refuse(globals(), "j2t_autograd", _refusals.JAX)


def assume_pure(fn: Callable[..., Any], *, add_rng_seed_argument: bool = False) -> Callable[..., Any]:
    """With `add_rng_seed_argument`, each call needs `rng_seed=`, which decides what the device draws."""
    if not add_rng_seed_argument:
        return fn

    @functools.wraps(fn)
    def seeded(*args: Any, rng_seed: int | torch.Tensor, **kwargs: Any) -> Any:
        with _random.fork_rng():
            _random.manual_seed(int(rng_seed))
            return fn(*args, **kwargs)

    return seeded


assume_pure_torch = assume_pure


class PureModule(torch.nn.Module):
    """The module, under the key that it has in PyTorch/XLA's state dicts."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)
