"""Writes down what is done to fake tensors, as an export's calls: rows of the core's table, and views."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lazuli import _binding
from lazuli.export import composites
from lazuli.export.files import dtype_name, memory_of
from lazuli.export.sizes import Sizes, Term, is_symbolic

_aten: Any = torch.ops.aten

_ALIASES = {"alias", "detach", "lift_fresh"}
_VIEWS = {"view", "view_as", "_unsafe_view", "squeeze", "unsqueeze", "unflatten"}
_RESHAPES = {"reshape", "reshape_as", "_reshape_alias", "flatten"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
_EMPTIES = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
_LAST = 2**63 - 1


@functools.cache
def _rows() -> dict[str, _binding.Binding]:
    # How the CPU packs int4 weights depends on the processor, and an export may be run on another.
    bound = {
        name: row for name, row in _binding.bindings().items() if not name.endswith("int4pack_mm_for_cpu")
    }
    copy = next(row for row in _binding.rows() if row.name == "copy_")
    return bound | {"copy_": _binding.Binding(copy, _binding.Form.IN_PLACE)}


class Writer(TorchDispatchMode):
    """Enter it below autograd, so that it gets composites whole.

    The core works out each result's strides when it runs, so the fake tensors' own are not relied on.
    """

    def __init__(self, sizes: Sizes, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[dict[str, Any]] = []
        self._sizes = sizes
        self._count = 0
        self._numbers: dict[int, tuple[Tensor, int]] = {}  # By id, which the tensor keeps from being reused.
        self._loose_views: dict[
            int, list[dict[str, Any]]
        ] = {}  # By memory. They may copy until it is written.
        self._add_results(arguments)

    def number_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            raise NotImplementedError("it uses a tensor that is neither a weight nor computed on the device")
        return self._numbers[id(tensor)][1]

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _aten._assert_scalar.default:
            if is_symbolic(args[0]):
                self.calls.append({"op": "require", "args": self._sizes.requirement(args[0].node.expr)})
            return None
        schema = func._schema
        if not schema.is_mutable and not any("Tensor" in str(result.type) for result in schema.returns):
            return func(*args, **kwargs)  # It asks for a size, a device or the like.

        def trace() -> Any:
            with self._sizes.unguarded():
                return func(*args, **kwargs)

        given = composites.by_name(func, args, kwargs)
        if func.namespace == "aten" and (binding := _rows().get(_binding.full_name(schema))):
            return self._add_operator(func, binding, given, trace)
        if torch.Tag.inplace_view in func.tags:
            return self._add_view_in_place(func, args, kwargs)
        for add in (self._add_view, self._add_new):
            if (result := add(func, given, trace)) is not None:
                return result
        return self._decompose(func, args, kwargs)

    # ---- Terms ----

    def _term(self, value: Any) -> Term:
        if isinstance(value, Tensor):
            return ["tensor", self.number_of(value)]
        if isinstance(value, torch.dtype):
            return ["dtype", dtype_name(value)]
        if isinstance(value, torch.memory_format):
            formats = (
                torch.contiguous_format,
                torch.preserve_format,
                torch.channels_last,
                torch.channels_last_3d,
            )
            return formats.index(value)
        if value is None or isinstance(value, (torch.device, torch.layout)):
            return None
        if isinstance(value, (list, tuple)):
            return ["ints", *map(self._term, value)]
        return value if isinstance(value, str) else self._sizes.term(value)

    def _argument(self, argument: torch.Argument, value: Any) -> Term:
        declared = str(argument.type)
        if "Generator" in declared:
            return ["generator"]
        if isinstance(value, (list, tuple)) and not any(kind in declared for kind in ("int]", "bool]")):
            return ["list", *map(self._term, value)]
        return self._term(value)

    def _add_results(self, tensors: Sequence[Tensor | None]) -> None:
        for number, tensor in enumerate(tensors, self._count):
            if tensor is not None:
                self._numbers[id(tensor)] = tensor, number
        self._count += len(tensors)

    def _add(self, name: str, result: Tensor, *args: Any) -> Tensor:
        if result is not args[0]:
            self.calls.append({"op": name, "args": list(map(self._term, args))})
            self._add_results([result])
        return result

    # ---- Rows ----

    def _add_operator(
        self, op: OpOverload, binding: _binding.Binding, given: dict[str, Any], trace: Callable[[], Any]
    ) -> Any:
        declared, (row, form) = op._schema.arguments, binding
        args = list(map(self._argument, declared, given.values()))
        outs = [given[argument.name] for argument in declared if argument.is_out]
        if torch.Tag.nondeterministic_seeded in op.tags and ["generator"] not in args:
            args.insert(len(args) - len(outs), ["generator"])
        for argument in declared:
            for tensor in pytree.tree_leaves(given[argument.name]) if argument.is_write else ():
                for call in self._loose_views.pop(memory_of(tensor), ()) if tensor is not None else ():
                    call["op"] = "view"

        targets = [(self._term(out), str(out.shape)) for out in outs]
        result = trace()
        in_place = form in (_binding.Form.IN_PLACE, _binding.Form.FOREACH_IN_PLACE)
        made = outs or ([] if in_place or result is None else pytree.tree_leaves(result))
        overload = op._overloadname if op._overloadname in row.overloads else row.overloads[0]
        call = {"op": f"{row.name}.{overload}", "args": args, "results": len(made)}
        self.calls.append(call | {"form": form.name.lower()} if form else call)
        self._add_results(made)
        # An `out=` tensor that was resized is simply the result. Any other may have views.
        for out, (target, shape) in zip(outs, targets, strict=True):
            if str(out.shape) == shape:
                self.calls.append(
                    {
                        "op": "copy_.default",
                        "args": [target, self._term(out)],
                        "results": 0,
                        "form": "in_place",
                    }
                )
                self._numbers[id(out)] = out, target[1]
        return result

    # ---- Views and new tensors. Each of these gives None for an operator of another kind. ----

    def _add_view(self, op: OpOverload, given: dict[str, Any], trace: Callable[[], Any]) -> Any:
        name, x = composites.name_of(op), given.get("self")
        if not isinstance(x, Tensor):
            return None
        dim = given["dim"] % max(x.dim(), 1) if isinstance(given.get("dim"), int) else 0
        if name in _ALIASES:
            result = trace()
            self._numbers[id(result)] = result, self.number_of(x)
            return result
        if name in _RESHAPES or (name in _VIEWS and "dtype" not in given):
            return self._add_reshape(x, name, trace)
        if name in ("t", "transpose", "permute"):
            order = [place % x.dim() for place in given.get("dims", range(x.dim()))]
            if name != "permute" and x.dim() > 1:
                first, second = given.get("dim0", 0), given.get("dim1", 1)
                order[first], order[second] = order[second], order[first]
            return self._add("permute", trace(), x, order)
        if name == "expand":
            return self._add("expand", trace(), x, given["size"])
        if name == "select":
            return self._add("select", trace(), x, dim, given["index"])
        if name == "slice":
            # Guarded, since whether a bound is past the end decides the formula for the size.
            start, end = (
                other if given[key] is None else given[key] for key, other in (("start", 0), ("end", _LAST))
            )
            y = op(*given.values())
            return self._add("slice", y, x, dim, start, end, given["step"], y.shape[dim])
        if name == "unbind":
            return [
                self._add("select", part, x, dim, index) for index, part in enumerate(op(*given.values()))
            ]
        if name in _SPLITS:
            parts = op(*given.values())
            ends = itertools.pairwise(itertools.accumulate((part.shape[dim] for part in parts), initial=0))
            return [
                self._add("slice", part, x, dim, *each, 1, part.shape[dim])
                for part, each in zip(parts, ends, strict=True)
            ]
        if op.is_view and not composites.is_implicit(op):
            y = op(*given.values())
            moved = y.storage_offset() * y.itemsize - x.storage_offset() * x.itemsize
            return self._add(
                "as_strided", y, x, x.stride(), y.dtype, y.shape, y.stride(), moved, y.is_conj(), y.is_neg()
            )
        return None

    def _add_reshape(self, x: Tensor, name: str, trace: Callable[[], Any]) -> Tensor:
        result = self._add("reshape", y := trace(), x, y.shape)
        if name in _VIEWS and result is not x:
            self._loose_views.setdefault(memory_of(x), []).append(self.calls[-1])
        return result

    def _add_empty(self, result: Tensor) -> Tensor:
        return self._add("empty", result, result.dtype, result.shape, result.stride())

    def _add_new(self, op: OpOverload, given: dict[str, Any], trace: Callable[[], Any]) -> Any:
        name, fill = composites.name_of(op), composites.filling(op)
        if name == "contiguous":
            with self._sizes.unguarded(), self:
                x, wanted = given.values()
                wanted = wanted or torch.contiguous_format
                return x if x.is_contiguous(memory_format=wanted) else x.clone(memory_format=wanted)
        if op._schema.is_mutable or not (fill or name in _EMPTIES or name == "_to_copy"):
            return None
        result = self._add_empty(trace())
        with self:
            if fill:
                fill(result, given)
            elif name == "_to_copy":
                result.copy_(given["self"])
        return result

    def _add_view_in_place(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        x, name = args[0], composites.name_of(op)
        if name.startswith("resize") and not is_symbolic(x.numel()) and x.numel() == 0:
            return self._add_empty(op(*args, **kwargs))
        if name.startswith(("resize", "set_")):
            raise NotImplementedError(f"{op} changes a tensor's storage")
        with self:
            view = getattr(_aten, name[:-1])(*args, **kwargs)
        self._numbers[id(x)] = x, self.number_of(view)
        return op(*args, **kwargs)

    def _decompose(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        failure: Exception = NotImplementedError(f"{op} cannot be written as calls of the core's operators")
        start, count, numbers = len(self.calls), self._count, len(self._numbers)
        for function in composites.candidates(op, args, kwargs):
            try:
                with self:
                    if (result := function(*args, **kwargs)) is not NotImplemented:
                        return result
            except Exception as error:
                failure = error
            # What has written to an older tensor cannot simply be taken back.
            if op._schema.is_mutable and len(self.calls) > start:
                break
            del self.calls[start:]
            self._count = count
            while len(self._numbers) > numbers:
                self._numbers.popitem()
        raise failure
