"""Has XLA compile the body of PyTorch's own `while_loop` and `scan` once, and of their backward loops."""

from collections.abc import Callable
from typing import Any

import torch

from lazuli import loops
from lazuli.patches.imports import after_import


def _cut_turns(operator: Any) -> None:
    """The operator's first argument is a function that each turn calls once."""
    run = operator.py_kernels[torch.DispatchKey.CompositeExplicitAutograd]

    def run_in_turns(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def turn(*carried: Any) -> Any:
            results = function(*carried)
            loops.end_turn((carried, results))
            return results

        loops.end_turn(args)
        return run(turn, *args, **kwargs)

    operator.py_impl(torch.DispatchKey.XLA)(run_in_turns)


def _extend_while_loop(module: Any) -> None:
    _cut_turns(module.while_loop_op)
    _cut_turns(module.while_loop_stack_output_op)


def install() -> None:
    after_import("torch._higher_order_ops.while_loop", _extend_while_loop)
    after_import("torch._higher_order_ops.scan", lambda module: _cut_turns(module.scan_op))
