import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, assert_same_error, randn
from torch import nn

SECOND_QUERY_SEES_NOTHING = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()

ROWS = {
    "plain": (4, {}),
    "causal": (4, {"is_causal": True, "scale": 0.7}),
    "bool mask": (4, {"attn_mask": SECOND_QUERY_SEES_NOTHING}),
    "added mask": (4, {"attn_mask": randn(2, 1, 1, 5, dtype=torch.float64)}),
    "grouped queries": (2, {"enable_gqa": True}),
}


# float64 always takes the plain forms.
@pytest.mark.parametrize(("key_heads", "kwargs"), ROWS.values(), ids=ROWS)
def test_matches_cpu(key_heads, kwargs):
    shapes = [(2, 3, 4, 6), (2, 5, key_heads, 6), (2, 5, key_heads, 6)]
    qkv = [randn(*shape, dtype=torch.float64).transpose(1, 2).requires_grad_() for shape in shapes]
    assert_matches_cpu(F.scaled_dot_product_attention, *qkv, **kwargs)


def test_bfloat16():
    qkv = [randn(1, 2, 5, 8, dtype=torch.bfloat16) for _ in range(3)]
    assert_matches_cpu(F.scaled_dot_product_attention, *qkv, is_causal=True, atol=3e-2)


def test_key_of_another_width():
    assert_same_error(F.scaled_dot_product_attention, randn(1, 2, 3, 4), randn(1, 2, 3, 5), randn(1, 2, 3, 5))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers(kind):
    assert_matches_cpu(kind(3, 4, bidirectional=True), randn(2, 2, 3))
