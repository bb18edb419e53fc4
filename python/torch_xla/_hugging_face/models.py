"""`save_pretrained` of a model that FSDP has wrapped."""

import inspect
from collections.abc import Callable
from typing import Any

from lazuli.patches import registry
from lazuli.patches.imports import after_import
from torch_xla import _nests, _transfer
from torch_xla.distributed.fsdp import _plain


def _save_pretrained(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _plain.is_sharded(model):
        return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    options = (
        call.arguments
        if "state_dict" in call.signature.parameters
        else call.arguments.setdefault("kwargs", {})
    )
    state = options.get("state_dict")
    if state is not None and any("_fsdp_wrapped_module." in name for name in state):
        raise ValueError(
            "this state_dict has only one rank's parts of the weights. Call save_pretrained without one on "
            "every rank, or give it accelerator.get_state_dict(model)."
        )
    # With a state, which is whole, only one rank may be calling.
    with _plain.whole(model) if state is None else _plain.without_wrappers(model):
        if state is not None:
            state = {_plain.original_name(name): value for name, value in state.items()}
            options["state_dict"] = _nests.map_tensors(state, _transfer.HostCopier())
        return save(*call.args, **call.kwargs)


def _patch(model_class: type) -> None:
    registry.around(model_class, "save_pretrained")(_save_pretrained)


def install() -> None:
    after_import("transformers.modeling_utils", lambda module: _patch(module.PreTrainedModel))
    after_import("peft.peft_model", lambda module: _patch(module.PeftModel))
