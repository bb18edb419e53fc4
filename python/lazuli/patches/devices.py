"""Adds xla to the places where torch's Python code lists its devices."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from lazuli import _device_module
from lazuli.patches import registry

_DEVICE_LISTS = (
    "_get_foreach_kernels_supported_devices",
    "_get_fused_kernels_supported_devices",
    # The foreach optimizers, now the default, would otherwise refuse capturable=True.
    "_get_capturable_supported_devices",
)


def _with_xla(list_devices: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    return [*list_devices(*args, **kwargs), "xla"]


def _choose_implementation(
    choose: Callable[..., tuple[bool, bool]], params: list[Any], *args: Any, **kwargs: Any
) -> tuple[bool, bool]:
    """(fused, foreach). A foreach call takes no mixture of meshes, and the CPU's default does."""
    fused, foreach = choose(params, *args, **kwargs)
    if (
        foreach
        and params
        and getattr(params[0], "is_xla", False)
        and "torch.distributed.tensor" in sys.modules
    ):
        first = getattr(params[0], "device_mesh", None)
        foreach = all(getattr(parameter, "device_mesh", None) == first for parameter in params)
    return fused, foreach


def _type(
    convert: Callable[..., Any],
    self: torch.Tensor,
    dtype: Any = None,
    non_blocking: bool = False,
    **kwargs: Any,
) -> Any:
    """`y.type()` gives "torch.xla.FloatTensor", which `x.type(name)` looks up in a table that lacks xla."""
    if not (isinstance(dtype, str) and dtype.startswith("torch.xla.")):
        return convert(self, dtype, non_blocking, **kwargs)
    try:
        dtype = convert(torch.empty(0, device="cpu"), dtype.replace(".xla.", ".", 1)).dtype
    except ValueError:
        raise ValueError(f"invalid type: {dtype!r}") from None
    return self.to(self.device if self.device.type == "xla" else "xla", dtype, non_blocking, **kwargs)


def install() -> None:
    torch._register_device_module("xla", _device_module)
    for name in ("amp", "memory", "nvtx", "random", "streams"):
        sys.modules[f"torch.xla.{name}"] = getattr(_device_module, name)
    registry.around(torch.Tensor, "type")(_type)
    # Each optimizer's module has imported the functions by name.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("torch.optim.", "torch.utils._foreach_utils")):
            for name in vars(module).keys() & _DEVICE_LISTS:
                registry.around(module, name)(_with_xla)
            if hasattr(module, "_default_to_fused_or_foreach"):
                registry.around(module, "_default_to_fused_or_foreach")(_choose_implementation)
