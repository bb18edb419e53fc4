"""Where a sum cancels, the order and the rounding of each operator show. Both must be the CPU's."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, no_fallback, rand, randint, randn

from torch_xla.stablehlo import exported_program_to_stablehlo

pytestmark = pytest.mark.backends("executor", "reference", "xla")

FLOATS = [torch.float32, torch.float64]


def by_hand(x):
    exps = (x - x.amax(-1, keepdim=True)).exp()
    return exps / exps.sum(-1, keepdim=True)


NORMALIZERS = [
    lambda x: x.softmax(-1),
    lambda x: x.T.log_softmax(0),
    lambda x: x.logsumexp(-1),
    lambda x: x.logcumsumexp(-1),
    lambda x: F.cross_entropy(x, x.argmax(-1), reduction="none"),
    lambda x: torch.ops.aten._safe_softmax(x, -1),
    lambda x: x[:, :1].softmax(-1),
    by_hand,
]


def large_logits(x, hidden):
    """The first row is hidden whole."""
    return [
        x * 3e19,
        x / 1e-18,
        -(x * 7e18),
        x * 3e19 + x.flip(0),
        (x * 0.3).masked_fill(hidden, -3e19) * 1.7,
        x * 0.3 + hidden * -3e37 * 1.1,
        torch.where(hidden, -1e30, x) / 0.7,
        torch.cat([x * 3e19, x * 5e19], 1),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("normalize", NORMALIZERS)
def test_softmax_of_large_scaled_logits(normalize, dtype):
    hidden = randn(4, 9, dtype=torch.bool).index_fill(0, torch.tensor(0), True)
    assert_matches_cpu(
        lambda *args: [normalize(x) for x in large_logits(*args)],
        randn(4, 9, dtype=dtype),
        hidden,
        grad=False,
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_with_huge_scores_or_a_hidden_row(dtype):
    def attend(q, k, v, mask):
        return [
            F.scaled_dot_product_attention(q, k, v, scale=3e18),
            F.scaled_dot_product_attention(q, k, v, scale=3e18, is_causal=True),
            F.scaled_dot_product_attention(q, k, v, mask),
        ]

    # Whole numbers have exact products, and these keys have no ties.
    q, k = randint(1, 9, 1, 2, 5, 8).to(dtype), (rand(1, 2, 5, 8) + 2 * torch.arange(5.0)[:, None]).floor()
    mask = torch.zeros(5, 5, dtype=dtype).index_fill(0, torch.tensor(0), torch.finfo(dtype).min)
    v = randn(1, 2, 5, 8, dtype=dtype).requires_grad_()
    assert_matches_cpu(attend, q, k.to(dtype), v, mask, strides=False)


def test_exported_softmax_of_large_scaled_logits():
    class Sharp(torch.nn.Module):
        def forward(self, x):
            return (x * 3e9).softmax(-1)

    x = randn(4, 9)
    exported = exported_program_to_stablehlo(torch.export.export(Sharp(), (x,)))
    torch.testing.assert_close(exported(x), Sharp()(x), check_device=False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_product_is_rounded_before_it_is_summed(dtype):
    def differences(a, b, product, mask):
        return [
            a * b - product,
            product + -(a * b),
            a * b + -product,
            (a * a - a.clone() * a).sqrt(),
            torch.where(mask, a * b, product) - product,
            (a * b).T.flatten()[3:] - product.T.flatten()[3:],
        ]

    a, b = randn(2, 7, 33, dtype=dtype)
    assert_matches_cpu(differences, a, b, a * b, a > 0, grad=False, rtol=0, atol=0)


FUNCTIONS = [
    *(torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt),
    *(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh),
    *(torch.tanh, torch.asinh, torch.acosh, torch.atanh, torch.erf, torch.erfc, torch.erfinv, torch.sigmoid),
    *(torch.lgamma, torch.digamma, torch.reciprocal, torch.square, lambda x: x**3, lambda x: 2.5**x),
]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_function_is_rounded_before_it_is_summed(dtype):
    """Also where it overflows: an infinity less itself is NaN."""
    large = torch.tensor([88.8, 89.5, 128.5, 709.9, 1025, 1e30, torch.inf], dtype=dtype)
    x = torch.cat([rand(33, dtype=dtype), 5 * randn(33, dtype=dtype), large, -large]).to("xla")
    stored = torch.stack([function(x) for function in FUNCTIONS]).cpu()
    for function, values in zip(FUNCTIONS, stored, strict=True):
        difference = function(x) - values.to("xla")
        torch.testing.assert_close(difference.cpu(), values - values, rtol=0, atol=0, equal_nan=True)


# ---- What is folded into a product or a convolution ----

# Each gives whole numbers, so that any order of its own sum is exact, with the channels last.
PRODUCERS = {
    "tiles": (lambda x, w: x @ w, (30, 40), (40, 24)),
    "dots": (lambda x, w: F.linear(x, w), (2, 256), (24, 256)),
    "narrow": (lambda x, w: F.linear(x, w), (8, 600), (24, 600)),
    "conv": (lambda x, w: F.conv2d(x, w).movedim(1, -1), (2, 8, 7, 7), (24, 8, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=24).movedim(1, -1), (2, 24, 7, 7), (24, 1, 3, 3)),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2).movedim(1, -1),
        (2, 8, 4, 4),
        (8, 24, 4, 4),
    ),
}


def finish(y, steps, operands):
    for step, operand in zip(steps, operands, strict=True):
        y = y * operand if step == "scale" else y.relu() if step == "relu" else y + operand
    return y


@pytest.mark.parametrize("name", PRODUCERS)
def test_what_follows_a_product_is_computed_bit_for_bit(name):
    produce, x_shape, w_shape = PRODUCERS[name]
    kinds = ("shift", "scale", "residual", "relu")
    chains = [*itertools.product(kinds[:2], repeat=3), ("shift", "scale", "shift", "residual", "relu")]
    chains += [random.Random(seed).choices(kinds, k=4) for seed in range(4)]
    x, w = randint(-30, 30, *x_shape).float(), randint(-30, 30, *w_shape).float()
    shape = produce(x, w).shape
    operands = [
        [randn(*shape) if step == "residual" else randn(24) * 100 for step in chain] for chain in chains
    ]

    def run(x, w, operands):
        return [finish(produce(x, w), *pair) for pair in zip(chains, operands, strict=True)]

    assert_matches_cpu(run, x, w, operands, grad=False, rtol=0, atol=0, strides=False)


@pytest.mark.parametrize("depths", [(2, 2), (4,) * 5, (2, 4, 4, 2), (8,) * 60])
def test_a_sum_of_products_keeps_its_grouping(depths):
    def total(pairs):
        products = [a @ b for a, b in pairs]
        return sum(products[1:], products[0])

    def balanced(pairs):
        return total(pairs[: len(pairs) // 2]) + total(pairs[len(pairs) // 2 :])

    # Each product is exact, but their sizes differ so much that their sums round.
    pairs = [
        (randint(-9, 9, 64, depth) * 2.0 ** (7 * (i % 4)), randint(-99, 99, depth, 80).float())
        for i, depth in enumerate(depths)
    ]
    assert_matches_cpu(lambda pairs: (total(pairs), balanced(pairs)), pairs, grad=False, rtol=0, atol=0)


# ---- Groups ----


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize(("rank", "groups"), [(1, 4), (1, 2), (2, 4), (3, 2)])
def test_a_nan_stays_in_its_group(rank, groups, special, dtype):
    def passes(x, w, grad):
        ones = [1] * rank
        options = (ones, [0] * rank, ones, False, [0] * rank, groups)
        gradients = torch.ops.aten.convolution_backward(grad, x, w, None, *options, [True, True, False])
        return torch.convolution(x, w, None, *options), gradients[:2]

    x, grad = randn(2, 4, *[9] * rank, dtype=dtype), randn(2, 8, *[7] * rank, dtype=dtype)
    x[0, 0][(4,) * rank] = grad[1, 7][(3,) * rank] = special
    w = randn(8, 4 // groups, *[3] * rank, dtype=dtype)
    with torch.backends.mkldnn.flags(enabled=False), no_fallback():
        assert_matches_cpu(passes, x, w, grad, grad=False, rtol=1e-4, atol=1e-4, strides=False)
