"""Collectives that autograd can pass through, and layers that span the ranks.

As in PyTorch/XLA, the backward passes of `all_reduce` and `all_gather` do not communicate: they take it that
every rank computes the same loss from the result, and give that loss's gradient for this rank's input. Those
of the others do, and serve ranks that each have a batch and a loss of their own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lazuli.ranks import place
from lazuli.ranks.jobs import Groups
from torch_xla import _collectives, _sync_batch_norm


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, reduce_type: str, scale: float, groups: Groups | None) -> Tensor:
        result: Tensor = _collectives.all_reduce(reduce_type, value, groups=groups)
        ctx.slope = scale
        if reduce_type == _collectives.REDUCE_MUL:
            # The product of the others, which dividing would lose at a zero.
            is_zero = value == 0
            zeros = _collectives.all_reduce(_collectives.REDUCE_SUM, is_zero.int(), groups=groups)
            nonzero = value.masked_fill(is_zero, 1)
            others = _collectives.all_reduce(reduce_type, nonzero, groups=groups) / nonzero
            ctx.slope = others.masked_fill(zeros > is_zero, 0).conj() * scale
        elif reduce_type in (_collectives.REDUCE_MIN, _collectives.REDUCE_MAX):
            ctx.slope = (value == result).to(value.dtype) * scale
        return result if scale == 1 else (result * scale).to(result.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.slope, None, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, dim: int) -> Tensor:
        ctx.dim, ctx.shape, ctx.place = dim, value.shape, place.current()
        gathered: Tensor = _collectives.all_gather(value, dim)
        return gathered.clone()  # A view could not be modified in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        length = grad.size(ctx.dim) // ctx.place.size
        return grad.narrow(ctx.dim, ctx.place.rank * length, length).reshape(ctx.shape), None


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups | None = None) -> Tensor:
    return AllReduce.apply(value, reduce_type, scale, groups)  # type: ignore[no-any-return]


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    return AllGather.apply(value, dim)  # type: ignore[no-any-return]


class AllReduceSumLayer(torch.autograd.Function):
    """The sum over the ranks, of values and of gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        return _collectives.all_reduce(_collectives.REDUCE_SUM, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _collectives.all_reduce(_collectives.REDUCE_SUM, grad)


class _ShardedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: Tensor, x: Tensor) -> Any:
        ctx.size = place.current().size
        # Of every rank's columns, the rows that this rank's part of the weight multiplies.
        rows = _collectives.all_to_all(x, 0, 1, ctx.size)
        partial = w @ rows
        ctx.save_for_backward(w, rows)
        return _collectives.reduce_scatter(_collectives.REDUCE_SUM, partial, 1.0, 1, ctx.size).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        w, rows = (
            saved.to(grad.dtype) for saved in ctx.saved_tensors
        )  # Autocast may have narrowed the result.
        grads, (needs_w, needs_x) = _collectives.all_gather(grad, 1), ctx.needs_input_grad
        return (
            grads @ rows.mH / ctx.size if needs_w else None,
            _collectives.all_to_all(w.mH @ grads, 1, 0, ctx.size) if needs_x else None,
        )


def distributed_mm(w: Tensor, x: Tensor, split: int = 1) -> Tensor:
    """`torch.cat(every rank's w, 1) @ x`, for `split` runs of the columns of `x` in turn.

    Each rank has its own `x`, whose gradient is that of its own loss. That of `w` is the mean over the ranks.
    """
    size = place.current().size
    if w.dim() != 2 or x.dim() != 2 or x.size(0) != w.size(1) * size:
        raise ValueError(
            f"distributed_mm: cannot multiply {size} parts of {list(w.shape)} by {list(x.shape)}"
        )
    if split < 1:
        raise ValueError(f"distributed_mm: split must be at least 1, not {split}")
    return torch.cat([_ShardedMatmul.apply(w, columns) for columns in x.chunk(split, 1)], 1)


class SyncBatchNorm(nn.Module):
    """Normalizes [batch, channel, ...] by the statistics of all ranks' batches, which may differ in size."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, batch: Tensor) -> Tensor:
        if batch.dim() < 2 or batch.size(1) != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expected [batch, {self.num_features}, ...], not {list(batch.shape)}"
            )
        state = self.running_mean, self.running_var, self.weight, self.bias
        if not self.training or _sync_batch_norm.is_alone():
            return F.batch_norm(batch, *state, self.training, self.momentum, self.eps)
        return _sync_batch_norm.normalize(batch, *state, self.momentum, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
