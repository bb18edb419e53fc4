"""Activation checkpointing of whole modules, and other forwards for linear layers."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

_Module = TypeVar("_Module", bound=torch.nn.Module)


class _Recomputed:
    """An object and no closure, so that a copy of the module gets a forward of its own."""

    def __init__(self, forward: Any) -> None:
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # The tensors among the keywords go along too, so that their devices' random states are replayed.
        # As in PyTorch/XLA, all of the forward runs again. Results that nothing needs are never computed.
        given = [*args, *kwargs.values()]
        return torch.utils.checkpoint.checkpoint(
            lambda *_: self.__wrapped__(*args, **kwargs), *given, use_reentrant=False, early_stop=False
        )


def checkpoint_module(module: _Module) -> _Module:
    """Makes the module compute its activations again in the backward pass, instead of keeping them."""
    module.forward = _Recomputed(module.forward)
    return module


def apply_xla_patch_to_nn_linear(
    module: _Module, patched_function: Callable[..., Any] | None = None
) -> _Module:
    """Makes `patched_function(layer, input)` the forward of each plain `nn.Linear`. FSDP needs none here."""
    for layer in module.modules():
        if patched_function and getattr(layer.forward, "__func__", None) is torch.nn.Linear.forward:
            layer.forward = types.MethodType(patched_function, layer)
    return module
