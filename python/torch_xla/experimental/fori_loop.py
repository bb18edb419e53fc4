"""Loops whose number of turns may be a tensor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from lazuli import loops


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Sequence[Any]],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] | None = None,
) -> tuple[Any, ...]:
    """Replaces the carried values by what `body_fn` returns, for as long as `cond_fn` holds.

    Both get the carried values and then the additional ones. The host reads the condition after each turn.
    On XLA the body and the condition compile once.
    """
    if not isinstance(carried_inputs, (tuple, list)):
        raise TypeError(f"carried_inputs must be a tuple or a list, not a {type(carried_inputs).__name__}")
    additional = tuple(additional_inputs or ())
    if torch.compiler.is_compiling():
        traced = torch.while_loop(  # type: ignore[no-untyped-call]
            lambda *carried: cond_fn(*carried, *additional),
            lambda *carried: tuple(body_fn(*carried, *additional)),
            tuple(carried_inputs),
        )
        return tuple(traced)
    # What the body writes in place must not reach the caller's tensors.
    carried = tuple(tree_map_only(torch.Tensor, torch.clone, carried_inputs))
    while True:
        goes_on = cond_fn(*carried, *additional)
        loops.end_turn((carried, goes_on))
        if not goes_on:
            return carried
        results = body_fn(*carried, *additional)
        if not isinstance(results, (tuple, list)) or len(results) != len(carried):
            raise ValueError(
                f"body_fn must return a tuple with a value for each of the {len(carried)} carried"
            )
        carried = tuple(results)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[..., Any], *input_value: Any) -> tuple[Any, ...]:
    """Applies `body_fun` to the values `upper - lower` times. Returns the turns left, and the values."""
    left = upper - lower
    turns = max(operator.index(left), 0)
    values = tree_map_only(torch.Tensor, torch.clone, input_value)
    loops.end_turn(values)
    for _ in range(turns):
        results = body_fun(*values)
        values = (results,) if len(values) == 1 and not isinstance(results, (tuple, list)) else tuple(results)
        loops.end_turn(values)
    return left - turns, *values
