"""Gives another library's operator, under torch.autocast("xla"), the rule that it has for the CPU or CUDA.

Such a rule is code, and often casts only the tensors of its own device. So it is run on fake tensors of that
device, to see which dtypes it passes to the operator and which it returns.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_Dtypes = tuple[torch.dtype, ...]

_AUTOCAST_XLA = torch._C._dispatch_key_parse("AutocastXLA")

_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.


def _dtypes(tree: Any) -> _Dtypes:
    return tuple(leaf.dtype for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))


def _cast(tree: Any, dtypes: _Dtypes) -> Any:
    remaining = iter(dtypes)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(next(remaining)), tree)


class _Reached(Exception):
    """The rule has called the operator, with tensors of these dtypes."""


class _InPlaceOfOperator(TorchDispatchMode):
    def __init__(self, operator: Any, results: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operator, self._results = operator, results
        self.given: _Dtypes | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self._operator:
            return func(*args, **(kwargs or {}))
        self.given = _dtypes((args, kwargs or {}))
        if not self._results:
            raise _Reached
        return self._results[0]


@contextlib.contextmanager
def _autocast_like_xla(device: str) -> Iterator[None]:
    """torch.autocast would turn itself off for a device that is not present."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, torch.get_autocast_dtype("xla"))
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])


class _Rule:
    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._device = "cpu" if operator.has_kernel_for_dispatch_key(DispatchKey.AutocastCPU) else "cuda"
        self._seen: dict[tuple[Any, ...], _Dtypes] = {}

    def _try(self, arguments: Any, results: list[Any]) -> _Dtypes:
        """The dtypes that the rule gives the arguments or, if the operator's are known, the results."""

        def fake(tensor: Tensor) -> Tensor:
            return torch.empty([1] * tensor.dim(), dtype=tensor.dtype, device=self._device)

        # Without autograd, an operator that is a composite is seen whole.
        with (
            _disable_current_modes(),
            torch.inference_mode(),
            FakeTensorMode(),
            _autocast_like_xla(self._device),
        ):
            (args, kwargs), fake_results = pytree.tree_map_only(Tensor, fake, (arguments, results))
            with _InPlaceOfOperator(self._operator, fake_results) as mode, contextlib.suppress(_Reached):
                returned = self._operator(*args, **kwargs)
        if mode.given is None:
            raise NotImplementedError(
                f"the autocast rule of {self._operator} does more than cast. Register one for 'xla'."
            )
        return _dtypes(returned) if results else mode.given

    def _dtypes_for(self, arguments: Any, *results: Any) -> _Dtypes:
        key = (torch.get_autocast_dtype("xla"), _dtypes(arguments), len(results), _dtypes(results))
        if key not in self._seen:
            self._seen[key] = self._try(arguments, list(results))
        return self._seen[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_XLA)):
            cast_args, cast_kwargs = _cast((args, kwargs), self._dtypes_for((args, kwargs)))
            results = self._operator(*cast_args, **cast_kwargs)
            return _cast(results, self._dtypes_for((args, kwargs), results))


def adopt(name: str, overload: str) -> None:
    namespace, _, short_name = name.partition("::")
    operator = getattr(getattr(getattr(torch.ops, namespace), short_name), overload or "default")
    if not operator.has_kernel_for_dispatch_key(_AUTOCAST_XLA):  # Another thread may have been first.
        _libraries.append(library := torch.library.Library(namespace, "IMPL"))  # type: ignore[no-untyped-call]
        library.impl(operator, _Rule(operator), "AutocastXLA")  # type: ignore[no-untyped-call]
