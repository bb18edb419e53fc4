"""Where Hugging Face's libraries take an xla device to be a TPU, or to be nothing that they know."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from lazuli import runtime
from lazuli.patches import registry
from lazuli.patches.imports import after_import, catch_up
from lazuli.ranks import place


def _validate_device_type(validate: Callable[[str], None], device_type: str) -> None:
    """No kernel is mapped to xla, so each layer then keeps its own `forward`."""
    if device_type != "xla":
        validate(device_type)


def _accept_xla(module: Any) -> None:
    if hasattr(module, "_validate_device_type"):  # Other releases have it elsewhere, or not at all.
        registry.around(module, "_validate_device_type")(_validate_device_type)


def _initialize_state(initialize: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    """Off a TPU it reads LOCAL_RANK, which a lone process lacks."""
    catch_up()  # Every `Trainer` comes through here.
    initialize(state, *args, **kwargs)
    if state.backend == "xla" and state.local_process_index < 0:
        state.local_process_index = place.current().local_rank


# ---- generate asks one token late whether to stop, as on CUDA, and prepares the next meanwhile ----


class _Unread:
    """Stands for a host tensor that an asynchronous copy fills. It is read when its value is used."""

    def __init__(self, value: torch.Tensor) -> None:
        self._value = value

    def copy_(self, source: torch.Tensor, non_blocking: bool) -> None:
        self._value = source.clone()

    def clone(self) -> torch.Tensor:
        return self._value.cpu()

    def __bool__(self) -> bool:
        return bool(self._value)


class _StepEnd:
    """Stands for the event after such copies."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index

    def record(self) -> None:
        runtime.end_step(index=self._index)

    def synchronize(self) -> None:
        """Reading waits."""


def _can_defer(
    is_supported: Callable[..., bool], device: torch.device, cache: Any, *args: Any, **kwargs: Any
) -> bool:
    if device.type != "xla":
        return is_supported(device, cache, *args, **kwargs)
    # A cache that grows makes each token a new program, which is cheaper to launch in parts.
    is_static = "Static" in type(getattr(cache, "self_attention_cache", cache)).__name__
    as_on_cuda = is_supported(torch.device("cuda"), cache, *args, **kwargs | {"is_compiled": True})
    return is_static and as_on_cuda and runtime.backend() == "executor"


def _initialize_check(
    initialize: Callable[..., None], check: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    if input_ids.device.type != "xla":
        initialize(check, input_ids, *args, **kwargs)
        return
    # It would make events of the device that it finds the tokens on.
    initialize(check, torch.empty(input_ids.shape, device="cpu"), *args, **kwargs)
    for index, (should_stop, tokens, _) in enumerate(list(check.slots)):
        check.slots[index] = _Unread(should_stop), _Unread(tokens), _StepEnd(input_ids.device)


def _defer_stopping(module: Any) -> None:
    check = getattr(module, "DeferredStopCheck", None)
    # Other releases lack it, or work in another way.
    if check is None or not {"slots", "record", "synchronize"} <= set(check.__call__.__code__.co_names):
        return
    if "is_compiled" in inspect.signature(check.is_supported).parameters:
        registry.around(check, "is_supported")(_can_defer)
        registry.around(check, "__init__")(_initialize_check)


def install() -> None:
    after_import("transformers.generation.utils", _defer_stopping)
    after_import("kernels._internals.layer.kernelize", _accept_xla)
    after_import(
        "accelerate.state", lambda module: registry.around(module.PartialState, "__init__")(_initialize_state)
    )
