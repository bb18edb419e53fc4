"""Where torchao insists on the CPU, or reads a tensor to see whether it is a fake one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazuli.patches import registry
from lazuli.patches.imports import after_import


def _safe_int_mm(multiply: Callable[..., Tensor], input: Tensor, mat2: Tensor) -> Tensor:
    is_ours = input.device.type == "xla" and input.dtype == mat2.dtype == torch.int8
    return torch._int_mm(input, mat2) if is_ours else multiply(input, mat2)


def _quantize_int4(quantize: Callable[..., Tensor], w: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if w.device.type != "xla":
        return quantize(w, *args, **kwargs)
    return quantize(w.cpu(), *args, **kwargs).to(w.device)


def _int4_linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    x = input if weight.act_pre_scale is None else input * weight.act_pre_scale
    y: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(
        x.reshape(-1, x.size(-1)), weight.qdata, weight.block_size[1], weight.scale_and_zero
    )
    y = y[:, : weight.shape[0]].reshape(*x.shape[:-1], weight.shape[0])
    return y if bias is None else (y + bias).to(y.dtype)


def _accept_xla(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def choose(function: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        is_ours = args[0].is_xla and getattr(args[1], "act_mapping_type", None) is None
        return _int4_linear(*args, **kwargs or {}) if is_ours else linear(function, types, args, kwargs)

    return choose


# Other releases lack some of these names, and are then left as they are.


def _patch_int4(module: Any) -> None:
    tensor: Any = getattr(module, "Int4OpaqueTensor", None)
    functions = {
        "_ATEN_OP_TABLE": torch.ops.aten.linear.default,
        "_TORCH_FN_TABLE": torch.nn.functional.linear,
    }
    for name, function in functions.items():
        if function in (table := getattr(tensor, name, {}).get(tensor, {})):
            table[function] = _accept_xla(table[function])
    if hasattr(tensor, "from_hp"):
        registry.around(tensor, "from_hp")(_quantize_int4)
        registry.put(tensor, "from_hp", staticmethod(tensor.from_hp))


def _patch_int_mm(module: Any) -> None:
    if hasattr(module, "safe_int_mm"):
        registry.around(module, "safe_int_mm")(_safe_int_mm)


def install() -> None:
    after_import("torchao.prototype.quantization.int4.int4_opaque_tensor", _patch_int4)
    after_import("torchao.kernel.intmm", _patch_int_mm)
