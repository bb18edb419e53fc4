"""What the adapter asks of Python, as operators: the dispatcher takes the GIL and carries exceptions."""

import atexit
import sys
import warnings

import torch

from lazuli import CompileStormWarning, FallbackWarning, _autocast_rules, _lines, _native, _plugins, runtime
from lazuli.ranks import jobs, spanning

_library = torch.library.Library("lazuli", "FRAGMENT")  # type: ignore[no-untyped-call]
_warned_operators: set[str] = set()
_SHAPED_BY_DATA = frozenset({"aten::nonzero", "aten::index", "aten::_index_put_impl_", "aten::_unique2"})
_MASK_GRADIENTS = frozenset({"IndexBackward0", "IndexPutBackward0"})


def _check_signals() -> None:
    """Entering a Python function runs the handlers of pending signals, so Ctrl-C raises from here."""


def _warn(message: str, category: type[Warning]) -> None:
    frame = _lines.current_frame() or sys._getframe()
    module = str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(message, category, frame.f_code.co_filename, _lines.number(frame), module)


def _is_expected(operator: str) -> bool:
    """On the CPU, a detector's fallbacks move nothing off the machine, and its user cannot avoid them."""
    if runtime.platform() != "cpu":
        return False
    if operator in _SHAPED_BY_DATA:
        # Autograd repeats what the forward pass did, which has had its warning if it needed one.
        node = torch._C._current_autograd_node()
        return _lines.calling_package() == "torchvision" or (
            node is not None and node.name() in _MASK_GRADIENTS
        )
    return operator.startswith("torchvision::")


def _warn_fallback(operator: str) -> None:
    if operator in _warned_operators or _is_expected(operator):
        return
    _warned_operators.add(operator)
    _warn(
        f"{operator} ran on the host, called from {_lines.current() or 'outside Python'}. The result is "
        f"right, but each such call ends the step and copies its tensors. Its counter is {operator}.",
        FallbackWarning,
    )


def _warn_storm(message: str) -> None:
    _warn(message, CompileStormWarning)


def install() -> None:
    for schema, function in (
        ("configure() -> ()", _plugins.start),
        ("user_line() -> str", _lines.current),
        ("check_signals() -> ()", _check_signals),
        ("synchronize(int index) -> ()", lambda index: runtime.end_step(wait=True, index=index)),
        ("wait_for_steps() -> ()", runtime.wait),
        ("warn_fallback(str operator) -> ()", _warn_fallback),
        ("adopt_autocast_rule(str name, str overload) -> ()", _autocast_rules.adopt),
        ("raise_rank_error(str message) -> ()", jobs.raise_rank_error),
        ("gather_digests(int[] words) -> int[]", spanning.gather_digests),
        ("warn_storm(str message) -> ()", _warn_storm),
    ):
        _library.impl(_library.define(schema), function, "CPU")  # type: ignore[no-untyped-call]
    atexit.register(_native.call, "prepare_exit")
