"""Pads a packed sequence with one scatter, whose gradient is one gather.

PyTorch's composites write a slice for each length, and the gradient of each write copies the whole sequence.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten: Any = torch.ops.aten


def run_composite(operator: Any, *args: Any) -> Any:
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args)


def checked_sizes(rows: Tensor, batch_sizes: Tensor) -> list[int]:
    """How many of the rows each step has, or nothing if the two do not make a packed sequence."""
    is_list = type(batch_sizes) is Tensor and batch_sizes.is_cpu and batch_sizes.dim() == 1
    if not is_list or batch_sizes.dtype != torch.int64 or torch._C._are_functorch_transforms_active():
        return []
    sizes = batch_sizes.tolist()
    fits = (
        sizes and sizes[-1] > 0 and sizes == sorted(sizes, reverse=True) and rows.shape[:1] == (sum(sizes),)
    )
    return sizes if fits else []


def _spread(rows: Tensor, batch_sizes: Tensor, steps: int, batch: int, fill: float) -> tuple[Tensor, Tensor]:
    """The rows as [steps, batch, ...], and on the host the length of each sequence."""
    is_taken = torch.arange(batch, device="cpu") < batch_sizes[:, None]
    places = is_taken.flatten().nonzero()[:, 0].to(rows.device)
    padded = rows.new_full((steps * batch, *rows.shape[1:]), fill).index_copy(0, places, rows)
    return torch.unflatten(padded, 0, (steps, batch)), is_taken.sum(0)


def _pad(rows: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total_length: int) -> Any:
    sizes = checked_sizes(rows, batch_sizes)
    if not sizes or 0 < total_length < len(sizes):
        return run_composite(
            _aten._pad_packed_sequence.default, rows, batch_sizes, batch_first, fill, total_length
        )
    padded, lengths = _spread(rows, batch_sizes, max(total_length, len(sizes)), sizes[0], fill)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _pack_backward(grad: Tensor, shape: Sequence[int], batch_sizes: Tensor, batch_first: bool) -> Any:
    sizes = checked_sizes(grad, batch_sizes)
    steps, batch = (shape[1::-1] if batch_first else shape[:2]) if len(shape) > 1 else (0, 0)
    if not sizes or steps < len(sizes) or batch < sizes[0] or grad.shape[1:] != tuple(shape[2:]):
        return run_composite(
            _aten._pack_padded_sequence_backward.default, grad, shape, batch_sizes, batch_first
        )
    padded = _spread(grad, batch_sizes, steps, batch, 0)[0]
    return padded.transpose(0, 1) if batch_first else padded


KERNELS: dict[str, Callable[..., Any]] = {
    "_pad_packed_sequence": _pad,
    "_pack_padded_sequence_backward": _pack_backward,
}
