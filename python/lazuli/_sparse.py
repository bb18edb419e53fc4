"""Kernels for sparse COO tensors, as far as the gradients of embeddings and their optimizers need them.

A tensor that is not coalesced may repeat an index, and an entry may be zero. These kernels use that freedom
to keep every shape independent of the data. Only `coalesce` has to read from the device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazuli import _native

aten = torch.ops.aten

# The CPU's kernels for these only rearrange a tensor's parts, or call dense operators on them.
_BORROWED = """
    _coalesced_ _dimI _dimV _indices _nnz _values dense_dim indices is_coalesced sparse_dim values
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty.memory_format empty_like
    resize_as_sparse_ sparse_resize_ sparse_resize_and_clear_ zero_ zeros.out
    clone copy_ copy_sparse_to_sparse_ _to_dense
    div.Tensor div.out div_.Tensor neg neg.out neg_ pow.Tensor_Scalar pow.Tensor_Scalar_out
    abs abs.out abs_ isinf isnan nan_to_num nan_to_num.out nan_to_num_ sign sign.out sign_
    sqrt sqrt.out sqrt_ sum
"""

_libraries: list[torch.library.Library] = []


def _make(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool = False) -> Tensor:
    sparse: Tensor = aten._sparse_coo_tensor_unsafe(
        indices, values, shape, dtype=values.dtype, device=values.device, is_coalesced=is_coalesced
    )
    return sparse


def _ranks(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each entry's index among the distinct ones, in their order; and how many those are."""
    indices = sparse._indices()
    keys = indices.new_zeros(sparse._nnz())
    for size, row in zip(sparse.shape, indices, strict=False):
        keys = keys * size + row
    keys, order = keys.sort()
    rising = torch.cat([keys.new_zeros(1), keys[1:] != keys[:-1]]).cumsum(0)
    return torch.empty_like(order).scatter_(0, order, rising), rising[-1] + 1


def _sum_by_rank(values: Tensor, ranks: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, ranks, values)


def totals(sparse: Tensor) -> Tensor:
    """For each entry, the sum of all those that have its index. There must be an entry."""
    if sparse.is_coalesced():
        return sparse._values()
    ranks, _ = _ranks(sparse)
    return _sum_by_rank(sparse._values(), ranks, len(ranks)).index_select(0, ranks)


def _merge(sparse: Tensor, ranks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """So many indices and values. Those beyond the distinct indices repeat the first entry's, with zeros."""
    indices = sparse._indices()
    merged = indices[:, :1].repeat(1, count).index_copy_(1, ranks, indices)
    return merged, _sum_by_rank(sparse._values(), ranks, count)


def _coalesce(self: Tensor) -> Tensor:
    if self._nnz() < 2:
        return self.clone()._coalesced_(True)
    ranks, count = _ranks(self)
    return _make(*_merge(self, ranks, int(count)), self.shape, is_coalesced=True)


def spread(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Its dense form, and a float that is positive for each index that it has. Both can be summed."""
    present = sparse._values().new_zeros(sparse.shape[: sparse.sparse_dim()], dtype=torch.float32)
    return sparse.to_dense(), present.index_put_(tuple(sparse._indices()), present.new_ones(()))


def collect(dense: Tensor, present: Tensor) -> Tensor:
    """The reverse. The zeros of the indices that are absent go to one that is present."""
    keys = torch.arange(present.numel(), device=present.device)
    keys = keys.where(present.flatten() > 0, present.argmax())
    indices = [keys // stride % size for size, stride in zip(present.shape, present.stride(), strict=True)]
    return _make(torch.stack(indices), dense.flatten(0, present.dim() - 1), dense.shape)


def _check_operands(name: str, self: Tensor, other: Tensor) -> None:
    if self.device != other.device:
        raise RuntimeError(
            f"{name}: expected tensors on the same device, not {self.device} and {other.device}"
        )
    if self.shape != other.shape:
        raise RuntimeError(f"{name}: the sizes {list(self.shape)} and {list(other.shape)} differ")


def _check_cast(dtype: torch.dtype, self: Tensor) -> None:
    if not torch.can_cast(dtype, self.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {self.dtype}")


def _scaled(sparse: Tensor, dtype: torch.dtype, alpha: Any) -> Tensor:
    values = sparse._values().to(dtype, copy=True)
    return values if alpha == 1 else values.mul_(alpha)


def _add_to_dense(dense: Tensor, sparse: Tensor, alpha: Any) -> Tensor:
    values = _scaled(sparse, dense.dtype, alpha)
    if sparse.sparse_dim() == 0:
        return dense.add_(values.sum(0))
    return dense.index_put_(tuple(sparse._indices()), values, accumulate=True)


def _add(self: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    if not isinstance(other, Tensor):
        raise RuntimeError("add: a number cannot be added to a sparse tensor")
    _check_operands("add", self, other)
    dtype = torch.result_type(self, other)
    if not self.is_sparse:
        return _add_to_dense(self.to(dtype, copy=True), other, alpha)
    if not other.is_sparse:
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    if not other._nnz():
        return self.to(dtype, copy=True)
    if not self._nnz():
        return _make(other._indices().clone(), _scaled(other, dtype, alpha), other.shape)
    if self.sparse_dim() != other.sparse_dim():
        raise RuntimeError(
            f"add: the operands have {self.sparse_dim()} and {other.sparse_dim()} sparse dimensions"
        )
    indices = torch.cat([self._indices(), other._indices()], 1)
    both = _make(indices, torch.cat([self._values().to(dtype), _scaled(other, dtype, alpha)]), self.shape)
    # A running sum, such as an accumulated gradient, must not grow for ever.
    most = math.prod(self.shape[: self.sparse_dim()])
    return both if both._nnz() <= most else _make(*_merge(both, _ranks(both)[0], most), self.shape)


def _add_(self: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    _check_cast(torch.result_type(self, other), self)
    if self.is_sparse:
        return self.copy_(_add(self, other, alpha))
    _check_operands("add_", self, other)
    return _add_to_dense(self, other, alpha)


def _sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    _check_operands("sparse_mask", self, mask)
    values = (self.to_dense() if self.is_sparse else self)[tuple(mask._indices())]
    return _make(mask._indices().clone(), values, mask.shape, mask.is_coalesced())


def _factors(self: Tensor, other: Any) -> tuple[Tensor, Any]:
    """The sparse operand, and what its values are multiplied by."""
    sparse, factor = (self, other) if getattr(self, "is_sparse", False) else (other, self)
    if not isinstance(factor, Tensor) or (factor.dim() == 0 and not factor.is_sparse):
        return sparse, factor
    return sparse, _sparse_mask(factor if factor.is_sparse else factor.expand(sparse.shape), sparse)._values()


def _mul(self: Tensor, other: Any) -> Tensor:
    sparse, factor = _factors(self, other)
    return _make(sparse._indices().clone(), sparse._values() * factor, sparse.shape, sparse.is_coalesced())


def _mul_(self: Tensor, other: Any) -> Tensor:
    if not self.is_sparse:
        return self.mul_(other.to_dense())
    self._values().mul_(_factors(self, other)[1])
    return self


def _vector_norm(
    self: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    if dim or keepdim or ord < 0:  # The zeros that are not stored would count.
        return torch.linalg.vector_norm(self.to_dense(), ord, dim, keepdim, dtype=dtype)
    values = self._values()
    if not self._nnz():
        values = values.new_zeros(1)
    elif not self.is_coalesced():
        values = _sum_by_rank(values, _ranks(self)[0], len(values))
    return torch.linalg.vector_norm(values, ord, dtype=dtype)


def _embedding_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    if scale_grad_by_freq:
        raise RuntimeError("embedding_backward: scale_grad_by_freq not supported with sparse gradients")
    rows, values = indices.reshape(-1).long(), grad.reshape(indices.numel(), grad.shape[-1])
    if padding_idx != -1 and indices.numel():
        # torch drops these entries. Here they become zeros for a row that was looked up anyway.
        is_padding = rows == padding_idx
        looked_up = rows.masked_fill(is_padding, -1).amax()
        rows = torch.where(is_padding & (looked_up >= 0), looked_up, rows)
        values = values.masked_fill(is_padding[:, None], 0)
    # Copies cost nothing here, and clipping writes a gradient's values in place.
    return _make(rows[None].clone(), values.clone(), (num_weights, grad.shape[-1]))


_KERNELS: dict[str, Callable[..., Any]] = {
    "_coalesce": _coalesce,
    "add.Tensor": _add,
    "add_.Tensor": _add_,
    "sub.Tensor": lambda self, other, alpha=1: _add(self, other, -alpha),
    "sub_.Tensor": lambda self, other, alpha=1: _add_(self, other, -alpha),
    "mul.Tensor": _mul,
    "mul.out": lambda self, other, out: _mul_(self, other) if out is self else out.copy_(_mul(self, other)),
    "mul_.Tensor": _mul_,
    "sparse_mask": _sparse_mask,
    "linalg_vector_norm": _vector_norm,
    "norm.ScalarOpt_dim": lambda self, p, *rest: _vector_norm(self, 2 if p is None else p, *rest),
}


def install() -> None:
    for name in _BORROWED.split():
        _native.call("borrow_sparse_kernel", name)
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    for name, kernel in _KERNELS.items():
        # Library.impl takes a key by its name, and torch cannot parse this one's.
        library.m.impl(name, torch.DispatchKey.SparseXLA, kernel, False)
    for key in ("XLA", "AutogradXLA"):
        library.impl("embedding_sparse_backward", _embedding_backward, key)
