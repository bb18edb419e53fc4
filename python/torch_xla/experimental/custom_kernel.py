"""PyTorch/XLA's Pallas kernels. Lazuli has no Pallas, and gives attention its usual lowering."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla import _refusals

_refusals.refuse(
    globals(),
    "paged_attention multi_queries_paged_attention ragged_paged_attention gmm tgmm GMM quantized_matmul_int8 "
    "FlashAttention make_kernel_from_pallas trace_pallas jax_import_guard",
    _refusals.PALLAS,
)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: object = None,
    mesh: object = None,
) -> Tensor:
    """softmax((q kᵀ + ab) * sm_scale) v, of [batch, heads, length, width], within each segment."""
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("flash_attention takes both q_segment_ids and kv_segment_ids, or neither")
    if ab is None and q_segment_ids is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)
    is_seen = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device)
    if causal:
        is_seen = is_seen.tril()
    if q_segment_ids is not None and kv_segment_ids is not None:
        is_seen = is_seen & (q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    mask = is_seen if ab is None else torch.where(is_seen, ab * sm_scale, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=sm_scale)


def repeat_with_fixed_output_size(input: Tensor, repeats: Tensor, total_repeat_length: int) -> Tensor:
    """`repeat_interleave` of a vector, cut to that length or filled up with the last element."""
    places = torch.arange(total_repeat_length, device=input.device)
    return input[torch.searchsorted(repeats.cumsum(0)[:-1], places, right=True)]


_library = torch.library.Library("xla", "FRAGMENT")  # type: ignore[no-untyped-call]
for _schema, _kernel in (
    ("flash_attention(Tensor q, Tensor k, Tensor v, bool casual=False) -> Tensor", flash_attention),
    (
        "paged_attention(Tensor q, Tensor k_pages, Tensor v_pages, Tensor lengths, Tensor page_indices, int "
        "pages_per_compute_block, str? megacore_mode=None, float? attn_logits_soft_cap=None) -> Tensor",
        globals()["paged_attention"],
    ),
):
    _library.impl(_library.define(_schema), _kernel, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
