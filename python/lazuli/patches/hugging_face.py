"""Where Hugging Face's libraries take an xla device to be a TPU, or to be nothing that they know."""

from collections.abc import Callable
from typing import Any

from lazuli.patches import registry
from lazuli.patches.imports import after_import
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
    initialize(state, *args, **kwargs)
    if state.backend == "xla" and state.local_process_index < 0:
        state.local_process_index = place.current().local_rank


def install() -> None:
    after_import("kernels._internals.layer.kernelize", _accept_xla)
    after_import(
        "accelerate.state", lambda module: registry.around(module.PartialState, "__init__")(_initialize_state)
    )
