"""How an operator that has no row becomes others: as it does on xla, wherever that holds at any sizes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from lazuli.export.sizes import is_symbolic

_aten: Any = torch.ops.aten

# Lazuli has its own composites for these.
_REROUTED = {
    "scaled_dot_product_attention",
    "dropout",
    "instance_norm",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
}
# PyTorch's composites for these take no symbolic size.
_FILLS: dict[str, Callable[[Tensor, Mapping[str, Any]], Any]] = {
    "zeros": lambda x, _: x.zero_(),
    "ones": lambda x, _: x.fill_(1),
    "full": lambda x, given: x.fill_(given["fill_value"]),
    "scalar_tensor": lambda x, given: x.fill_(given["s"]),
    "rand": lambda x, _: x.uniform_(),
    "randn": lambda x, _: x.normal_(),
    "randint": lambda x, given: x.random_(given.get("low", 0), given["high"]),
    "arange": lambda x, given: _aten.arange.start_out(
        given.get("start", 0), given["end"], given.get("step", 1), out=x
    ),
}


def name_of(op: OpOverload) -> str:
    """Without its overload. Empty unless it is ATen's."""
    return op._schema.name.removeprefix("aten::") if op.namespace == "aten" else ""


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, in the order of the schema."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(op._schema.arguments)
    }


def filling(op: OpOverload) -> Callable[[Tensor, Mapping[str, Any]], Any] | None:
    """What gives a factory's new tensor its values, from the arguments by name."""
    return None if op._schema.is_mutable else _FILLS.get(name_of(op).removeprefix("new_"))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As adapter/linear.cpp records it."""
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        product = x @ weight.t()
        return product if bias is None else product + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = rows.mm(weight.t()) if bias is None else bias.addmm(rows, weight.t())
    return product.reshape(*x.shape[:-1], weight.shape[0])


def _upsample(op: OpOverload, x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Any:
    *options, scales = rest
    sizes = sizes or [
        size * int(scale) if not is_symbolic(scale) and scale % 1 == 0 else torch.sym_int(size * scale)
        for size, scale in zip(x.shape[2:], scales, strict=True)
    ]
    return op.overloadpacket.default(x, sizes, *options, *(scales or ()))


def _scatter(op: OpOverload, x: Tensor, source: Tensor, *place: Any, **named: Any) -> Tensor:
    result = x.clone()
    getattr(_aten, name_of(op).removesuffix("_scatter"))(result, *place, **named).copy_(source)
    return result


def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))  # type: ignore[no-untyped-call]


def is_implicit(op: OpOverload) -> bool:
    return _has_kernel(op, DispatchKey.CompositeImplicitAutograd)


def _has_symbols(value: object) -> bool:
    return is_symbolic(value) or (isinstance(value, Tensor) and any(map(is_symbolic, value.shape)))


def candidates(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Callable[..., Any]]:
    """Functions that take the operator's arguments. Try them in order: one may refuse a symbolic size."""
    name = name_of(op)
    if op is _aten.linear.default:
        return [_linear]
    if "upsample_" in name and op._overloadname == "vec":
        return [functools.partial(_upsample, op)]
    if name in ("slice_scatter", "select_scatter", "diagonal_scatter") and not op._schema.is_mutable:
        return [functools.partial(_scatter, op)]
    keys = [DispatchKey.XLA] if name in _REROUTED else []
    keys += [DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeImplicitAutograd]
    if not _has_kernel(op, DispatchKey.CPU):
        keys.append(DispatchKey.CompositeExplicitAutogradNonFunctional)
    kernels = [functools.partial(op._op_dk, key) for key in keys if _has_kernel(op, key)]
    written = [
        op.py_kernels.get(DispatchKey.CompositeImplicitAutograd),
        torch._decomp.decomposition_table.get(op),
    ]
    in_python = [function for function in written if callable(function)]
    # A kernel in C++ may fix a symbolic size for good. An implicit composite's does so with no tensor's, or
    # torch.export would have met that, unless PyTorch has put one in Python in its place.
    looks_at = is_symbolic if is_implicit(op) and not written[0] else _has_symbols
    is_at_risk = name not in _REROUTED and any(map(looks_at, pytree.tree_leaves((args, kwargs))))
    return [*in_python, *kernels] if is_at_risk else [*kernels, *in_python]
