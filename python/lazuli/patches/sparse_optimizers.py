"""Optimizers whose work on a sparse gradient has the same shapes in every step.

SparseAdam and Adagrad do without `coalesce`. Entries with the same index compute the same new row, so it
does not matter which of them writes it.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import SGD, _functional

from lazuli import _sparse
from lazuli.patches import registry

_Update = Callable[..., None]


def _adam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float,
    maximize: bool,
) -> None:
    if not grad._nnz():
        return
    rows, values = tuple(grad._indices()), _sparse.totals(-grad if maximize else grad)
    exp_avg[rows] = mean = exp_avg[rows].lerp(values, 1 - beta1)
    exp_avg_sq[rows] = mean_square = exp_avg_sq[rows].lerp(values * values, 1 - beta2)
    step_size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    param[rows] -= step_size * (mean / (mean_square.sqrt() + eps))


def _adagrad(
    param: Tensor,
    grad: Tensor,
    state_sum: Tensor,
    step: Tensor,
    *,
    lr: float,
    lr_decay: float,
    eps: float,
    maximize: bool,
    **_: Any,
) -> None:
    step += 1
    if not grad._nnz():
        return
    rows, values = tuple(grad._indices()), _sparse.totals(-grad if maximize else grad)
    state_sum[rows] = squares = state_sum[rows] + values * values
    param[rows] -= lr / (1 + (step.item() - 1) * lr_decay) * (values / (squares.sqrt() + eps))


def _divert(
    update: _Update, original: _Update, lists: tuple[list[Any], ...], options: dict[str, Any]
) -> None:
    """Updates the parameters that have a sparse gradient on xla, and leaves the others to torch."""
    others = []
    for position, grad in enumerate(lists[1]):
        if grad.is_xla and grad.is_sparse:
            update(*(each[position] for each in lists), **options)
        else:
            others.append(position)
    original(*([each[position] for position in others] for each in lists), **options)


def _sparse_adam(original: _Update, *lists: list[Any], **options: Any) -> None:
    return _divert(_adam, original, lists, options) if len(lists) == 5 else original(*lists, **options)


def _single_tensor_adagrad(original: _Update, *lists: list[Any], **options: Any) -> None:
    # torch refuses a weight decay.
    if len(lists) == 4 and options["has_sparse_grad"] and not options["weight_decay"]:
        return _divert(_adagrad, original, lists, options)
    return original(*lists, **options)


def _init_sgd_group(
    original: Callable[..., bool], self: Any, group: Any, params: Any, grads: list[Any], momenta: list[Any]
) -> bool:
    """A sparse momentum would grow in each step, as a new tensor, which a failed step cannot take back."""
    has_sparse_grad = original(self, group, params, grads, momenta)
    if has_sparse_grad and group["momentum"]:
        for tensors in (grads, momenta):
            tensors[:] = [x.to_dense() if x is not None and x.is_xla else x for x in tensors]
    return has_sparse_grad


def install() -> None:
    registry.around(SGD, "_init_group")(_init_sgd_group)
    registry.around(_functional, "sparse_adam")(_sparse_adam)
    registry.around(sys.modules["torch.optim.adagrad"], "_single_tensor_adagrad")(_single_tensor_adagrad)
