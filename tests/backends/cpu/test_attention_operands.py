"""The CPU's attention reads keys, values and masks as and where they are stored."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, randn

import lazuli.runtime

pytestmark = pytest.mark.backends("executor")

ROUNDING = {"rtol": 2e-2, "atol": 2e-2}


def expanded(x, group):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, group, length, width).reshape(batch, -1, length, width)


SHARING = {
    "enable_gqa": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
    "expand": lambda q, k, v, mask: F.scaled_dot_product_attention(q, expanded(k, 3), expanded(v, 3), mask),
}


def operands(batch, queries, dtype):
    cache = [randn(batch, 2, 90, 16, dtype=dtype) for _ in range(2)]
    mask = torch.arange(70) < torch.randint(1, 70, (batch, 1, queries, 1))
    return randn(batch, queries, 6, 16, dtype=dtype).transpose(1, 2), *cache, mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (2, 1), (2, 20)])
@pytest.mark.parametrize("attend", SHARING.values(), ids=SHARING)
def test_part_of_a_shared_cache_is_one_instruction(attend, batch, queries, dtype):
    def step(q, k, v, mask):
        return attend(q, k[:, :, :70], v[:, :, :70], mask).transpose(1, 2).flatten(2)

    given = operands(batch, queries, dtype)
    assert_matches_cpu(step, *given)
    text = lazuli.runtime.stablehlo([step(*(x.to("xla") for x in given))], tuned=True)
    assert re.findall(r"= (\w+)\(.*\[.+\]", text) == ["lazuli_attention"]


@pytest.mark.parametrize(
    "repeat",
    [
        lambda k, v: (k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)),
        lambda k, v: (k.repeat_interleave(3, 1), v.repeat(1, 3, 1, 1)),
        lambda k, v: (expanded(k, 3), v[:, :1].expand(-1, 6, -1, -1)),
        lambda k, v: (k.repeat_interleave(3, 2).view(2, 6, 90, 16), expanded(v, 3)),
    ],
)
def test_other_repetitions_and_gradients(repeat):
    q, k, v, _ = operands(2, 3, torch.float32)
    assert_matches_cpu(
        lambda q, k, v: F.scaled_dot_product_attention(q, *repeat(k, v)),
        *(x.requires_grad_() for x in (q, k, v)),
    )


@pytest.mark.parametrize("spoiled", [1, 2])
@pytest.mark.parametrize("queries", [1, 20])
def test_nan_under_a_mask_shows(queries, spoiled):
    given = [randn(1, 2, length, 16) for length in (queries, 200, 200)]
    given[spoiled][0, 1, 150, 3] = torch.nan
    mask = (torch.arange(200) < 30)[None]
    result = F.scaled_dot_product_attention(*(x.to("xla") for x in (*given, mask))).cpu()
    assert result[0, 0].isfinite().all()
    assert result[0, 1, :, 3].isnan().all()


SPOILERS = {
    "a new row": lambda cache, bad: cache.index_copy_(2, torch.tensor([150], device=bad.device), bad),
    "a slice": lambda cache, bad: cache[:, :, 150:151].copy_(bad),
    "a sum": lambda cache, bad: cache.index_add_(2, torch.tensor([150], device=bad.device), bad),
    "a product": lambda cache, bad: cache.mul_(
        bad.where(torch.arange(200, device=bad.device)[:, None] > 99, 1)
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_static_cache_shows_nan_that_comes_later(spoil, dtype):
    """By then the cache is known to hold none, and its hidden part is not read."""

    def decode(q, k, v, rows):
        results = []
        for step in range(5):
            at = torch.tensor([step], device=q.device)
            k.index_copy_(2, at, rows[step])
            v.index_copy_(2, at, -rows[step])
            if step == 3:
                spoil(v, torch.full_like(rows[0], torch.nan))
            mask = torch.arange(200, device=q.device)[None] <= at
            results.append(F.scaled_dot_product_attention(q, k, v, mask).cpu())
        return results

    given = [randn(*shape, 16, dtype=dtype) for shape in [(1, 2, 1), (1, 2, 200), (1, 2, 200), (5, 1, 2, 1)]]
    actual = decode(*(x.to("xla") for x in given))
    assert all(x.isnan().all() for x in actual[3:])
    torch.testing.assert_close(actual[:3], decode(*given)[:3], **({} if dtype.itemsize > 2 else ROUNDING))


def test_gradient_of_joined_projections():
    def attend(x):
        return F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4), is_causal=True)

    assert_matches_cpu(attend, randn(2, 20, 3, 4, 16).requires_grad_())
