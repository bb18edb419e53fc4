"""torch.export's symbolic sizes, their bounds and their guards, as terms of an export's calls."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import ExportedProgram

# A number, a string, or a list of a word and its parts. docs/export.md has the words.
Term = Any
# The least and the greatest size, if there is one.
Bounds = tuple[int, int | None]

# By the name of SymPy's or PyTorch's class, the core's function. More operands are folded from the left.
_FUNCTIONS = {
    name: function
    for function, names in {
        "add": "Add",
        "mul": "Mul",
        "floordiv": "FloorDiv CleanDiv",
        "mod": "Mod PythonMod",
        "truediv": "IntTrueDiv FloatTrueDiv",
        "pow": "Pow PowByNatural FloatPow",
        "min": "Min And",
        "max": "Max Or",
        "eq": "Equality",
        "ne": "Unequality",
        "lt": "StrictLessThan",
        "le": "LessThan",
        "floor": "FloorToInt floor",
        "ceil": "CeilToInt ceiling",
        "trunc": "TruncToInt",
        "rint": "RoundToInt",
    }.items()
    for name in names.split()
}
_ELEMENTARY = (
    "sqrt",
    "exp",
    "log",
    "log2",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
)
_FUNCTIONS |= {f"OpaqueUnaryFn_{function}": function for function in _ELEMENTARY}
_ONE = ["real", "1.0"]
_REWRITES: dict[str, Any] = {
    "StrictGreaterThan": lambda a, b: ["lt", b, a],
    "GreaterThan": lambda a, b: ["le", b, a],
    "Not": lambda a: ["eq", a, 0],
    "Abs": lambda a: ["max", a, ["mul", -1, a]],
    "ToFloat": lambda a: ["mul", _ONE, a],
    "TruncToFloat": lambda a: ["mul", _ONE, ["trunc", a]],
    "Identity": lambda a: a,
}


def example_of(value: Any) -> Any:
    """A size as it was in the example, without the guard that `int` would add."""
    return value.node.hint if isinstance(value, torch.types.py_sym_types) else value


def is_symbolic(value: object) -> bool:
    return isinstance(value, torch.types.py_sym_types) and bool(value.node.expr.free_symbols)


class Sizes:
    """Says each symbol in terms of the inputs' sizes."""

    def __init__(self, exported: ExportedProgram, inputs: Mapping[str, Any]) -> None:
        """`inputs` are the graph's fake tensors, by name."""
        self._ranges = exported.range_constraints
        # The term, the wording and the expression of each dynamic dimension.
        self._dimensions = [
            (["size", place, dim], f"{name}.shape[{dim}]", size.node.expr)
            for place, (name, tensor) in enumerate(inputs.items())
            for dim, size in enumerate(tensor.shape)
            if is_symbolic(size)
        ]
        self._terms: dict[sympy.Symbol, Term] = {}
        self._wordings: dict[sympy.Symbol, sympy.Expr] = {}
        sizes = [size for tensor in inputs.values() for size in tensor.shape if is_symbolic(size)]
        self.is_dynamic = bool(sizes)
        self.environment: Any = sizes[0].node.shape_env if sizes else None
        for term, wording, expression in sorted(self._dimensions, key=lambda each: not each[2].is_Symbol):
            self._define(term, sympy.Symbol(wording), expression)
        if sizes and not sizes[0].node.shape_env.var_to_sources:
            _restore_guards(exported)

    def _define(self, term: Term, wording: sympy.Symbol, expression: sympy.Expr) -> None:
        """A dimension such as 2 * n + 1 defines n, if no other has."""
        unknown = expression.free_symbols - self._terms.keys()
        if len(unknown) != 1:
            return
        symbol = unknown.pop()
        rest, multiple = expression.as_independent(symbol, as_Add=True)
        factor = multiple / symbol
        if factor.is_Integer:
            term = ["add", term, self.term(-rest)] if rest else term
            self._terms[symbol] = term if factor == 1 else ["floordiv", term, int(factor)]
            self._wordings[symbol] = (wording - rest.xreplace(self._wordings)) / factor

    def term(self, value: Any) -> Term:
        """Of a number, a symbolic one, or a SymPy expression."""
        if isinstance(value, torch.types.py_sym_types):
            term = self.term(value.node.expr)
            if isinstance(value, torch.SymFloat):
                return ["mul", _ONE, term]
            has_fraction = any(not number.is_Integer for number in value.node.expr.atoms(sympy.Rational))
            return ["rint", term] if has_fraction and isinstance(value, torch.SymInt) else term
        if isinstance(value, int):
            return value
        if isinstance(value, complex):
            return ["complex", repr(value.real), repr(value.imag)]
        if isinstance(value, float) or (value.is_Number and not value.is_Integer):
            return ["real", repr(float(value))]
        if value.is_Integer or value in (sympy.true, sympy.false):
            return int(value) if value.is_Integer else bool(value)
        if value in self._terms:
            return self._terms[value]
        name, parts = type(value).__name__, list(map(self.term, value.args))
        if name in _REWRITES:
            return _REWRITES[name](*parts)
        if name not in _FUNCTIONS:
            raise NotImplementedError(f"{self.wording(value)} cannot be computed from the inputs' sizes")
        if len(parts) == 1:
            return [_FUNCTIONS[name], *parts]
        return functools.reduce(lambda left, right: [_FUNCTIONS[name], left, right], parts)

    def wording(self, expression: sympy.Basic) -> str:
        from torch.utils._sympy.printers import PythonPrinter

        names = {s: sympy.Symbol(str(w) if w.is_Symbol else f"({w})") for s, w in self._wordings.items()}

        class Printer(PythonPrinter):
            def _print_Symbol(self, symbol: sympy.Symbol) -> str:
                return str(names.get(symbol, symbol))

        return str(Printer().doprint(expression))

    def requirement(self, condition: sympy.Basic) -> list[Term]:
        """The arguments of a call of "require"."""
        return [self.term(condition), self.wording(condition)]

    def requirements(self) -> Iterator[list[Term]]:
        """How the dimensions are tied to each other, and then all that tracing has assumed so far."""
        for term, wording, expression in self._dimensions:
            if (wanted := self.term(expression)) != term:
                is_tied = expression.xreplace(self._wordings) != sympy.Symbol(wording)
                rule = f"== {self.wording(expression)}" if is_tied else f"to be {_shorten(expression)}"
                yield [["eq", term, wanted], f"{wording} {rule}"]
        guards = self.environment.guards if self.is_dynamic else []
        # Tracing supposes that a dimension is 2 or more. For the n of 2 * n it makes a guard of that instead.
        roots = self._terms.keys() - {expression for _, _, expression in self._dimensions}
        supposed = {root: sympy.Dummy(integer=True, nonnegative=True) + 2 for root in roots}
        for condition in dict.fromkeys(self.environment.replace(guard.expr) for guard in guards):
            if condition.xreplace(supposed) is not sympy.true:
                yield self.requirement(condition)

    def bounds(self, size: Any) -> Bounds:
        """Of an input's dimension."""
        if not is_symbolic(size):
            return example_of(size), example_of(size)
        expression = size.node.expr
        known = self._ranges.get(expression) or self.environment.bound_sympy(expression)
        least, most = (int(end) if end.is_Integer else None for end in (known.lower, known.upper))
        # Tracing supposes that a size is 2 or more. As in PyTorch, that is no bound unless a Dim has said so.
        is_supposed = least == 2 and expression.is_Symbol and not self._is_named(expression)
        return 1 if is_supposed else max(least or 0, 0), most

    def _is_named(self, symbol: sympy.Symbol) -> bool:
        sources = self.environment.var_to_sources.get(symbol, ())
        names = (source.name() if callable(source.name) else source.name for source in sources)
        return any(name in self.environment.source_name_to_debug_name for name in names)

    def unguarded(self) -> contextlib.AbstractContextManager[Any]:
        """For tracing what the core checks or chooses by itself, at the true sizes."""
        return self.environment.suppress_guards() if self.is_dynamic else contextlib.nullcontext()

    def check_still_dynamic(self) -> None:
        for _, wording, expression in self._dimensions:
            if not self.environment.replace(expression).free_symbols:
                raise NotImplementedError(f"on xla it needs {wording} to be fixed, but that is dynamic")


def _shorten(expression: sympy.Expr) -> str:
    if len(expression.free_symbols) != 1:
        return str(expression)
    return f"{expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Symbol('n')))} for a whole n"


def _restore_guards(exported: ExportedProgram) -> None:
    """A program that torch.export has loaded has its guards only as code. Running that records them again."""
    if not exported._guards_code:
        return
    module: Any = exported.module()
    if not hasattr(module, "_guards_fn"):
        raise NotImplementedError("cannot check the guards of a loaded program that has no example inputs")
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    specs = (spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT")
    module._guards_fn(*(nodes[spec.arg.name].meta.get("val") for spec in specs))
