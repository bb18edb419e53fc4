"""A loop over the first dimension."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


def _copies(tree: Any) -> Any:
    """What the body writes in place must reach neither the caller's tensors nor an earlier `y`."""
    return tree_map_only(torch.Tensor, torch.clone, tree)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` for each row of `xs`, and returns the last carry and the stacked `y`s.

    Each may be a nest of tensors. The loop is unrolled, so `fn` need not be pure and compiling is no shorter.
    """
    lengths = {leaf.size(0) for leaf in tree_leaves(xs) if isinstance(leaf, torch.Tensor)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"scan needs tensors of one length above 0 in xs, but their lengths are {sorted(lengths)}"
        )
    carry, ys = init, []
    for index in range(lengths.pop()):
        carry, y = fn(*_copies((carry, tree_map_only(torch.Tensor, operator.itemgetter(index), xs))))
        ys.append(_copies(y))
    return carry, tree_map(lambda *rows: None if rows[0] is None else torch.stack(rows), *ys)
