"""Records the default Adam and AdamW update of xla parameters as one operator.

PyTorch's default is eight `_foreach_` calls and a list of temporaries, which is most of the host's work for a
model of small layers. The optimizer's state stays as PyTorch has it, with its step counts on the CPU.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from lazuli import _native
from lazuli.patches import registry

Tensors = list[torch.Tensor]

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_MUST_BE_UNSET = ("has_complex", "capturable", "differentiable")
_MUST_BE_NONE = ("grad_scale", "found_inf")
# A torch that passes any other option may mean something else by the call.
_OPTIONS = {*_NUMBERS, *_MUST_BE_UNSET, *_MUST_BE_NONE, "amsgrad", "maximize", "decoupled_weight_decay"}


def _is_plain(lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if len(lists) != 6 or not lists[0] or not lists[0][0].is_xla or options.keys() != _OPTIONS:
        return False
    return (
        all(type(options[name]) in (int, float) for name in _NUMBERS)
        and not any(options[name] for name in _MUST_BE_UNSET)
        and all(options[name] is None for name in _MUST_BE_NONE)
        and type(lists[0][0]) in (torch.Tensor, torch.nn.Parameter)
    )


def _update(update_by_lists: Callable[..., None], *lists: Tensors, **options: Any) -> None:
    is_plain = not torch.compiler.is_compiling() and _is_plain(lists, options)
    # Parameters that share memory take their updates in turn, and narrower floats round after each call.
    count = _native.call("common_count", lists[0], lists[5]) if is_plain else None
    if count is None:
        update_by_lists(*lists, **options)
        return
    *states, steps = lists
    step = torch.full((), count + 1, dtype=torch.float32, device=states[0][0].device)
    fused: Any = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    fused(
        *states,
        [step] * len(steps),
        **{name: options[name] for name in (*_NUMBERS, "amsgrad", "maximize")},
    )
    _native.call("advance_counts", steps)


def install() -> None:
    registry.around(sys.modules["torch.optim.adam"], "_multi_tensor_adam")(_update)
