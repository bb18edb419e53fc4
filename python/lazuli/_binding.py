"""Binds each row of the core's table to the ATen overloads that it names and to their other forms."""

import enum
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch._C import FunctionSchema

from lazuli import _native

# The adapter's copy_ calls this row itself, for tensors on one device.
_ADAPTER_KERNELS = frozenset({"copy_"})
# Without a kernel of their own, these would take a composite that throws for xla.
_NEED_A_KERNEL = ("convolution", "convolution_backward", "mode.values")


class Form(enum.IntEnum):
    """lz_form."""

    FUNCTIONAL = 0
    IN_PLACE = 1
    OUT = 2
    FOREACH = 3
    FOREACH_IN_PLACE = 4


class Row(NamedTuple):
    position: int
    name: str
    overloads: list[str]
    has_foreach: bool


class Binding(NamedTuple):
    row: Row
    form: Form


def rows() -> Iterator[Row]:
    core = _native.core()
    for position in itertools.count():
        if not (op := core.lz_op_at(position)):
            return
        overloads = core.lz_op_overloads(op).decode().split()
        yield Row(position, core.lz_op_name(op).decode(), overloads, core.lz_op_has_foreach(op))


@functools.cache
def schemas(name: str) -> dict[str, FunctionSchema]:
    """An ATen operator's overloads, without those that only TorchScript has."""
    found = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return {
        schema.overload_name or "default": schema
        for schema in found
        if torch._C._dispatch_has_kernel(f"aten::{full_name(schema)}")
    }


def full_name(schema: FunctionSchema) -> str:
    return f"{schema.name.removeprefix('aten::')}.{schema.overload_name}".rstrip(".")


def would_lose_autograd(name: str) -> bool:
    """Whether autograd knows the operator only through its composite, which a kernel would replace."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _input_types(schema: FunctionSchema) -> list[str]:
    return [str(argument.type) for argument in schema.arguments if not argument.is_out]


def _out_types(schema: FunctionSchema) -> list[str]:
    return [str(argument.type) for argument in schema.arguments if argument.is_out]


def _named_form(schema: FunctionSchema) -> Form:
    if _out_types(schema):
        return Form.OUT
    returns_self = any(result.alias_info is not None for result in schema.returns)
    return Form.IN_PLACE if returns_self else Form.FUNCTIONAL


def _twins(name: str, functional: FunctionSchema) -> Iterator[tuple[FunctionSchema, Form]]:
    inputs = _input_types(functional)
    results = [str(result.type) for result in functional.returns]
    if set(results) != {"Tensor"}:
        return
    for schema in schemas(name).values():
        if _out_types(schema) == results and _input_types(schema) == inputs:
            yield schema, Form.OUT
    in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
    for schema in schemas(in_place).values():
        if _named_form(schema) == Form.IN_PLACE and _input_types(schema) == inputs:
            yield schema, Form.IN_PLACE


def _foreach_twins(name: str) -> Iterator[tuple[FunctionSchema, Form]]:
    name = name.rstrip("_")
    for suffix, form in (("", Form.FOREACH), ("_", Form.FOREACH_IN_PLACE)):
        for schema in schemas(f"_foreach_{name}{suffix}").values():
            # `Tensor scalars` is a list of numbers in a CPU tensor, which the composite unpacks.
            packs_scalars = any(a.name == "scalars" and str(a.type) == "Tensor" for a in schema.arguments)
            if not _out_types(schema) and not packs_scalars:
                yield schema, form


def bindings() -> dict[str, Binding]:
    """What serves each overload. A row that names an overload wins over one from which it is derived."""
    named: dict[str, Binding] = {}
    derived: dict[str, Binding] = {}
    for row in rows():
        twins = list(_foreach_twins(row.name)) if row.has_foreach else []
        for overload in row.overloads:
            # An older torch lacks some operators.
            if (schema := schemas(row.name).get(overload)) is None or row.name in _ADAPTER_KERNELS:
                continue
            form = _named_form(schema)
            named[full_name(schema)] = Binding(row, form)
            if form == Form.FUNCTIONAL:
                twins += _twins(row.name, schema)
        for schema, form in twins:
            derived.setdefault(full_name(schema), Binding(row, form))
    return {name: binding for name, binding in (derived | named).items() if not would_lose_autograd(name)}


def _solve_factors_the_transpose() -> bool:
    """Older releases do so for a contiguous matrix, and their derivative counts on it. The core does not."""
    if torch.__version__ >= "2.16":
        return False
    upper = torch.tensor([[2, 1], [0, 2]], dtype=torch.float32, device="cpu")
    return not torch.equal(torch.ops.aten._linalg_solve_ex(upper, upper)[1], upper)


def install() -> None:
    bound = bindings()
    if _solve_factors_the_transpose():
        bound = {name: binding for name, binding in bound.items() if binding.row.name != "_linalg_solve_ex"}
    for name, (row, form) in bound.items():
        _native.call("bind_row", name, row.position, int(form))
    for name in _NEED_A_KERNEL:
        if name not in bound:
            _native.call("bind_fallback", name)
    schemas.cache_clear()
