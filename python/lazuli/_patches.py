"""Adds xla to the places where torch's Python code lists its devices."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lazuli import _adam, _device_module, _optimizer_steps, _storages, runtime
from lazuli.profiling import torch_profiler
from lazuli.ranks import jobs

_DEVICE_LISTS = (
    "_get_foreach_kernels_supported_devices",
    "_get_fused_kernels_supported_devices",
    # The foreach optimizers, now the default, would otherwise refuse capturable=True.
    "_get_capturable_supported_devices",
)


def _with_xla(list_devices: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def devices(*args: Any, **kwargs: Any) -> list[str]:
        return [*list_devices(*args, **kwargs), "xla"]

    return devices


def _extend_device_lists() -> None:
    # Each optimizer's module has imported the functions by name.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("torch.optim.", "torch.utils._foreach_utils")):
            for name in vars(module).keys() & _DEVICE_LISTS:
                setattr(module, name, _with_xla(getattr(module, name)))


def _follow_torch_seed() -> None:
    # torch.manual_seed and torch.seed both end here, under whatever name they were imported.
    seed_custom_device = torch.random._seed_custom_device

    @functools.wraps(seed_custom_device)
    def seed_devices(seed: int) -> None:
        runtime.seed_as_rank(seed)
        seed_custom_device(seed)

    torch.random._seed_custom_device = seed_devices
    runtime.seed_as_rank(torch.initial_seed())


def _accept_own_type_names() -> None:
    # `y.type()` gives "torch.xla.FloatTensor", which `x.type(name)` looks up in a table that lacks xla.
    convert = torch.Tensor.type

    @functools.wraps(convert)
    def type(self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if not (isinstance(dtype, str) and dtype.startswith("torch.xla.")):
            return convert(self, dtype, non_blocking, **kwargs)
        try:
            dtype = convert(torch.empty(0, device="cpu"), dtype.replace(".xla.", ".", 1)).dtype
        except ValueError:
            raise ValueError(f"invalid type: {dtype!r}") from None
        return self.to(self.device if self.device.type == "xla" else "xla", dtype, non_blocking, **kwargs)

    torch.Tensor.type = type  # type: ignore[assignment, method-assign]


def install() -> None:
    torch._register_device_module("xla", _device_module)
    _extend_device_lists()
    _follow_torch_seed()
    _accept_own_type_names()
    _adam.install()
    _storages.install()
    torch_profiler.install()
    jobs.install()
    register_optimizer_step_post_hook(_optimizer_steps.end_step_if_unmarked)
