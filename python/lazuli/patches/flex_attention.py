"""Lets `flex_attention` and its masks use xla. lazuli/_flex_attention.py computes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazuli.patches import registry
from lazuli.patches.imports import after_import

_AUTOCAST_XLA = torch._C._dispatch_key_parse("AutocastXLA")


def _attend(*args: Any, **kwargs: Any) -> Any:
    from lazuli import _flex_attention  # It imports Dynamo.

    return _flex_attention.attend(*args, **kwargs)


def _add_kernels(module: Any) -> None:
    operator = module.flex_attention

    def autocast(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("xla")
        operands = [x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)]
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_XLA)):
            return operator(*operands, *rest, **kwargs)

    operator.py_impl(_AUTOCAST_XLA)(autocast)
    for key in (torch.DispatchKey.XLA, torch.DispatchKey.AutogradXLA):
        operator.py_impl(key)(_attend)


def _validate_device(validate: Callable[..., None], query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.device.type != "xla":
        validate(query, key, value)


def _apply_kernel_options(apply: Callable[..., Any], query: Tensor, *args: Any, **kwargs: Any) -> Any:
    options = apply(query, *args, **kwargs)
    if query.device.type == "xla":
        options["SKIPS_BLOCKS"] = torch.compiler.is_dynamo_compiling()
    return options


def _patch(module: Any) -> None:
    registry.around(module, "_validate_device")(_validate_device)
    registry.around(module, "_apply_kernel_options")(_apply_kernel_options)


def install() -> None:
    after_import("torch._higher_order_ops.flex_attention", _add_kernels)
    after_import("torch.nn.attention.flex_attention", _patch)
