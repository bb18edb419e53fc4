"""A loop over the first dimension."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from lazuli import loops

# Joining rows, or their gradients, takes an operand for each. Groups of so many share one short program.
_GROUP = 32


def _copies(tree: Any) -> Any:
    """What the body writes in place must reach neither the caller's tensors nor an earlier `y`."""
    return tree_map_only(torch.Tensor, torch.clone, tree)


def _rows(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Copies, made a group at a time and apart from the body, so that its program holds no position."""
    if len(tensor) > _GROUP:
        size = _GROUP
        while size * _GROUP < len(tensor):
            size *= _GROUP
        groups = torch.split(tensor, size)
        loops.end_turn(groups)
        for group in groups:
            yield from _rows(group)
        return
    views = tensor.unbind()
    rows = _copies(views)
    loops.end_turn(views)
    loops.keep_gradients_split(rows)
    yield from rows


def _stack(*rows: Any) -> torch.Tensor | None:
    if rows[0] is None:
        return None
    parts = [row.unsqueeze(0) for row in rows]
    while len(parts) > _GROUP:
        groups, parts = [parts[start : start + _GROUP] for start in range(0, len(parts), _GROUP)], []
        for group in groups:
            parts.append(torch.cat(group))
            loops.end_turn(parts[-1])
    return torch.cat(parts)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` for each row of `xs`, and returns the last carry and the stacked `y`s.

    Each may be a nest of tensors. On XLA `fn` compiles once. It runs for each row, and need not be pure.
    """
    if not callable(fn):
        raise ValueError(f"scan needs a function, but got {fn!r}")
    leaves, nest = tree_flatten(xs)
    lengths = {leaf.size(0) for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"scan needs tensors of one length above 0 in xs, but their lengths are {sorted(lengths)}"
        )
    length = lengths.pop()
    carry, ys = init, []
    loops.end_turn((carry, xs))
    columns = (_rows(leaf) if isinstance(leaf, torch.Tensor) else [leaf] * length for leaf in leaves)
    for row in zip(*columns, strict=True):
        carry, y = fn(_copies(carry), tree_unflatten(row, nest))
        ys.append(_copies(y))
        loops.end_turn((carry, ys[-1]))
    return carry, tree_map(_stack, *ys)
