"""Batch normalization over the ranks, and the patch that gives it to `torch.nn.SyncBatchNorm`.

It calls the same operators as PyTorch's function for CUDA. That one reads the ranks' counts on the host, and
gives a rank without samples no gradients, which the other ranks would then wait for.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lazuli import sharding
from lazuli._untraced import traced_as_constant, untraced
from lazuli.patches import registry
from lazuli.ranks import place
from torch_xla import _collectives
from torch_xla._devices import is_xla_tensor


def _gather(row: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return _collectives.all_gather(row[None])  # type: ignore[no-any-return]
    rows = [torch.empty_like(row) for _ in range(group.size())]
    dist.all_gather(rows, row, group)
    return torch.stack(rows)


def _add_up(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return _collectives.all_reduce(_collectives.REDUCE_SUM, values)  # type: ignore[no-any-return]
    dist.all_reduce(values, group=group)
    return values


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: tuple[Tensor | None, Tensor | None],
        momentum: float,
        eps: float,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        channels = x.size(1)
        mean, inverse_std = torch.batch_norm_stats(x, eps)
        rows = _gather(torch.cat([mean, inverse_std, mean.new_full((1,), x.numel() // channels)]), group)
        means, inverse_stds, counts = rows[:, :channels], rows[:, channels:-1], rows[:, -1]
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, *running, momentum, eps, counts
        )
        ctx.save_for_backward(x, mean, inverse_std, weight, counts)
        ctx.group = group
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, weight, counts = ctx.saved_tensors
        saved, x_grad = (grad, x, mean, inverse_std, weight), None
        *sums, weight_grad, bias_grad = torch.batch_norm_backward_reduce(*saved, *ctx.needs_input_grad[:3])
        if ctx.needs_input_grad[0]:
            total, centered_total = _add_up(torch.stack(sums), ctx.group)
            x_grad = torch.batch_norm_backward_elemt(*saved, total, centered_total, counts)
        # The parameters' gradients are this rank's, to be averaged like any others.
        return x_grad, weight_grad, bias_grad, None, None, None, None


@untraced  # A schema hides that the running statistics are written, so a graph would drop that.
def normalize(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """As `F.batch_norm` in training, over the ranks of `group` or else of the job."""
    if not is_xla_tensor(x):
        raise ValueError(f"SyncBatchNorm expected its input on the xla device, not on {x.device}")
    running = running_mean, running_var
    return _Normalize.apply(x, weight, bias, running, momentum, eps, group)  # type: ignore[no-any-return]


@traced_as_constant
def is_alone() -> bool:
    """Whether the caller sees the whole batch, as it also does under SPMD."""
    return place.current().size == 1 or sharding.is_spmd()


def _forward(forward: Callable[..., Tensor], self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if not (self.training and is_xla_tensor(input)):
        return forward(self, input)
    group = (self.process_group or dist.group.WORLD) if dist.is_initialized() else None
    if is_alone() or (group is not None and dist.get_world_size(group) <= 1):
        return nn.modules.batchnorm._BatchNorm.forward(self, input)
    self._check_input_dim(input)
    self._check_non_zero_input_channels(input)
    momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
    if not self.track_running_stats:
        running = None, None
    elif self.num_batches_tracked is not None:
        self.num_batches_tracked.add_(1)
        if self.momentum is None:
            momentum = 1 / int(self.num_batches_tracked)
    return normalize(input, *running, self.weight, self.bias, momentum, self.eps, group)


def install() -> None:
    registry.around(nn.SyncBatchNorm, "forward")(_forward)
