"""`torch.accelerator`, for a device that is not among those compiled into torch.

torch's C++ would still name CUDA or nothing, so torch and the installed libraries keep their answers. Only
the user's own code finds xla, and only on a machine where torch has no accelerator. The public functions stay
as they are, since Dynamo knows them by identity. What they call in `torch._C` is replaced.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from lazuli import _device_module as xla
from lazuli import _lines, runtime
from lazuli._device_module import memory, streams
from lazuli.patches import registry

# The modules that lie between a caller and this one. The last two mark a function as deprecated.
_BETWEEN = (__name__, registry.__name__, "torch.accelerator", "typing_extensions", "warnings")


@functools.cache
def _has_accelerator() -> bool:
    """Counts its devices, because to ask whether CUDA is available would start it, and rule out a fork."""
    built_for = torch._C._accelerator_getAccelerator.__wrapped__()  # type: ignore[attr-defined]
    return built_for is not None and getattr(torch, built_for.type).device_count() > 0


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller_finds_xla() -> bool:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame for frame in stack if not _module_of(frame).startswith(_BETWEEN)), None)
    if caller is None:
        return False
    # Its masks are made on the accelerator by default, even on one that the machine lacks.
    makes_mask = _module_of(caller) == "torch.nn.attention.flex_attention"
    if not (torch._C._has_cuda if makes_mask else _lines.is_users(caller)) or _has_accelerator():
        return False
    # Dynamo traces with torch's answer, and checks it again from whichever frame calls a compiled one.
    return not any(_module_of(frame).startswith("torch._dynamo") for frame in stack)


def _exchange_device(index: int) -> int:
    previous = runtime.current_device()
    xla.set_device(index)
    return previous


_FOR_XLA: dict[str, Callable[..., Any]] = {
    "_accelerator_getAccelerator": lambda: torch.device("xla"),
    "_accelerator_getDeviceIndex": runtime.current_device,
    "_accelerator_setDeviceIndex": xla.set_device,
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _exchange_device,
    "_accelerator_getStream": streams.current_stream,
    "_accelerator_setStream": streams.set_stream,
    "_accelerator_synchronizeDevice": xla.synchronize,
    "_accelerator_isAllocatorInitialized": lambda: True,
    "_accelerator_emptyCache": memory.empty_cache,
    "_accelerator_emptyHostCache": memory.empty_cache,
    "_accelerator_getDeviceStats": memory.memory_stats_as_nested_dict,
    "_accelerator_resetAccumulatedStats": memory.reset_accumulated_memory_stats,
    "_accelerator_resetPeakStats": memory.reset_peak_memory_stats,
    "_accelerator_getMemoryInfo": memory.mem_get_info,
    "_accelerator_getDefaultGenerator": runtime.default_generator,
}


def _choose(for_xla: Callable[..., Any], original: Callable[..., Any], *args: Any) -> Any:
    return (for_xla if not torch.compiler.is_dynamo_compiling() and _caller_finds_xla() else original)(*args)


def _pin_memory(pin: Callable[..., torch.Tensor], self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Whoever has found an accelerator may pin for it, and an upload to xla needs no special memory."""
    if self.is_cpu and not (args or kwargs or torch.compiler.is_compiling()) and _caller_finds_xla():
        return self.clone()
    return pin(self, *args, **kwargs)


def install() -> None:
    for name, for_xla in _FOR_XLA.items():
        if hasattr(torch._C, name):  # An older torch lacks some.
            registry.around(torch._C, name)(functools.partial(_choose, for_xla))
    registry.around(torch.Tensor, "pin_memory")(_pin_memory)
