"""The operator behind `flex_attention`, as plain operators that autograd and `torch.compile` see through."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

# A kernel option. Only when it is compiled does torch skip the blocks that a BlockMask leaves out.
SKIPS_BLOCKS = "SKIPS_BLOCKS"


def _apply(
    function: Callable[..., Any],
    scores: tuple[Tensor, ...],
    positions: list[Tensor],
    captured: tuple[Any, ...],
) -> Tensor:
    """Calls `function(*score, batch, head, query, key, *captured)` for all positions at once."""
    for dim in reversed(range(4)):
        mapped = [0 if other == dim else None for other in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *mapped, *[None] * len(captured)))
    with TransformGetItemToIndex():
        result: Tensor = function(*scores, *positions, *captured)
    return result


def _compact(mask: Tensor) -> Tensor:
    """Without the dimensions along which it only repeats itself."""
    for dim in range(2):
        if mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, 1)
    return mask


def _is_identity(score_mod: Callable[..., Any]) -> bool:
    if not isinstance(score_mod, fx.GraphModule):
        return False
    nodes = list(score_mod.graph.nodes)
    return list(nodes[0].users) == nodes[-1:]


def _listed(counts: Tensor, blocks: Tensor, sizes: tuple[int, int], positions: list[Tensor]) -> Tensor:
    """Whether each pair of a query and a key lies in one of the first `counts` blocks of its row."""
    rows, columns = (places // size for places, size in zip(positions[2:], sizes, strict=True))
    width = (positions[3].shape[0] + sizes[1] - 1) // sizes[1]
    is_used = torch.arange(blocks.shape[-1], device=blocks.device) < counts[..., None]
    targets = torch.where(is_used, blocks, width).clamp(max=width).long()
    grid = is_used.new_zeros(*blocks.shape[:-1], width + 1).scatter(-1, targets, True)
    return grid.index_select(-2, rows).index_select(-1, columns)


def _mask(
    block_mask: tuple[Any, ...], positions: list[Tensor], captured: tuple[Any, ...], skips_blocks: bool
) -> Tensor:
    _, _, counts, blocks, full_counts, full_blocks, *_, query_size, key_size, mask_mod = block_mask
    mask = _compact(_apply(mask_mod, (), positions, captured))
    if skips_blocks:
        mask = mask & _listed(counts, blocks, (query_size, key_size), positions)
        if full_counts is not None:
            mask = mask | _listed(full_counts, full_blocks, (query_size, key_size), positions)
    return mask


def _like_query(output: Tensor, query: Tensor) -> Tensor:
    """In the layout that torch's fake kernel promises: the query's, with the features innermost."""
    order = [*sorted(range(3), key=lambda dim: -query.stride()[dim]), 3]
    return output.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: tuple[Any, ...] = (),
    mask_mod_other_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and maximum, to base 2. What nobody reads is never computed."""
    batch, heads, length, _ = query.shape
    if key.shape[0] not in (1, batch):
        raise RuntimeError(
            f"flex_attention: batches of {batch} queries and {key.shape[0]} keys do not broadcast"
        )
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    key, value = (x.to(query.dtype).expand(batch, -1, -1, -1) for x in (key, value))
    positions = [torch.arange(size, device=query.device) for size in (batch, heads, length, key.shape[2])]
    mask = _mask(block_mask, positions, mask_mod_other_buffers, kernel_options.get(SKIPS_BLOCKS, False))

    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    is_plain = _is_identity(score_mod)
    if not is_plain:
        # Masked beforehand too, so that no NaN comes back from a position at which score_mod is undefined.
        scores = _apply(score_mod, (scores.where(mask, 0),), positions, score_mod_other_buffers).to(wide)
    scores = scores.where(mask, -math.inf)
    maximum = scores.detach().amax(-1)
    is_empty = maximum == -math.inf
    scores = scores.masked_fill(is_empty[..., None], 0)
    if is_plain:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    else:
        output = (scores.softmax(-1).to(query.dtype) @ value).masked_fill(is_empty[..., None], 0)
    log_sum = scores.logsumexp(-1).masked_fill(is_empty, -math.inf)
    unit = 1.0 if kernel_options.get("BACKEND") == "FLASH" else math.log(2)
    return _like_query(output, query), log_sum / unit, maximum / unit
