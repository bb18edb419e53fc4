"""Refuses strided nested tensors on xla, where PyTorch's own constructors would fail an internal assert."""

from typing import Any, NoReturn

import torch

_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "a nested tensor on the xla device needs layout=torch.jagged, not the strided one"
    )


def _from_list(
    keys: torch.DispatchKeySet,
    tensors: list[torch.Tensor],
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
) -> Any:
    """For every device, since the dispatcher does not look at this operator's `device`."""
    target = device or (tensors[0].device if tensors else None)
    if target is not None and target.type == "xla":
        _refuse()
    return torch.ops.aten._nested_tensor_from_tensor_list.default.redispatch(
        keys.remove(torch.DispatchKey.BackendSelect), tensors, dtype, layout, device, pin_memory
    )


def install() -> None:
    _library.impl("_nested_tensor_from_tensor_list", _from_list, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
    _library.impl("_nested_view_from_buffer", _refuse, "XLA")  # type: ignore[no-untyped-call]
