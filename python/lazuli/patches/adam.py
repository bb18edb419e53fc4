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


def _local_parts(lists: tuple[Tensors, ...]) -> tuple[Tensors, ...] | None:
    """If these are xla DTensors, and each parameter is split as its gradient and its state are."""
    if torch.compiler.is_compiling() or len(lists) != 6 or not lists[0] or not hasattr(lists[0][0], "_spec"):
        return None
    states: list[list[Any]] = [tensors for tensors in lists[:-1] if tensors]
    for first, *others in zip(*states, strict=True):
        if not all(hasattr(tensor, "_spec") for tensor in (first, *others)) or not first.is_xla:
            return None
        is_split_alike = all(
            (t.device_mesh, t.placements) == (first.device_mesh, first.placements) for t in others
        )
        if not is_split_alike or any(placement.is_partial() for placement in first.placements):
            return None
    return (*([tensor._local_tensor for tensor in tensors] for tensors in lists[:-1]), lists[-1])  # type: ignore[attr-defined]


def _update(update_by_lists: Callable[..., None], *lists: Tensors, **options: Any) -> None:
    if parts := _local_parts(lists):
        torch.autograd.graph.increment_version(lists[0])
        lists = parts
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
