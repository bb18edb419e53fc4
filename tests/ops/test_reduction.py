import pytest
import torch
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, rand, randn
from torch import inf, nan

import lazuli.runtime

TOTALS = [
    torch.sum,
    lambda x: x.sum((0, -1), keepdim=True),
    lambda x: x.sum([]),
    lambda x: x.sum(-1, dtype=torch.complex128),
    lambda x: x.prod(-1),
    lambda x: x.count_nonzero(0),
    torch.any,
    lambda x: x.all(-1, keepdim=True),
    lambda x: x.any(dim=()),
]
EXTREMES = [
    torch.max,
    torch.min,
    lambda x: x.max(-1),
    lambda x: x.min(0, keepdim=True),
    lambda x: x.amax((0, -1)),
    lambda x: x.amin(-1, keepdim=True),
    lambda x: x.detach().aminmax(dim=0),
]
PLACES = [torch.argmax, lambda x: x.argmin(keepdim=True), lambda x: x.argmax(0), lambda x: x.argmin(-1, True)]
AVERAGES = [torch.mean, lambda x: x.mean(-1, True), lambda x: x.logsumexp(-1), lambda x: x.nansum(0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bool], ids=str)
def test_totals_and_extremes(dtype):
    assert_each_matches_cpu(TOTALS + EXTREMES, randn(3, 4, 5, dtype=dtype), grad=False)


def test_gradients():
    functions = [torch.sum, lambda x: x.sum((0, 2)), *EXTREMES, *AVERAGES]
    assert_each_matches_cpu(functions, randn(3, 4, 5).transpose(0, 2))


def test_nan_wins_and_ties_go_to_the_first():
    x = torch.tensor([[1, 3, 3, 1], [2, nan, 5, nan], [-inf] * 4, [inf, 0, inf, -inf]])
    assert_each_matches_cpu(TOTALS + EXTREMES + PLACES + AVERAGES, x, grad=False)


def test_zero_dim():
    functions = [lambda x: x.sum(0), lambda x: x.max(-1, True), lambda x: x.all(0), *PLACES, *AVERAGES]
    assert_each_matches_cpu(functions, torch.tensor(2.5))


def test_empty():
    assert_each_matches_cpu([*TOTALS, *AVERAGES, lambda x: x.max(0)], randn(3, 2, 0), grad=False)


def test_bfloat16_accumulates_in_float32():
    assert_each_matches_cpu([torch.sum, torch.mean], rand(5000).bfloat16())


def test_a_large_constant_is_reduced_at_run_time():
    def places(x):
        return x.argmax(1), torch.zeros_like(x).argmax(1), torch.zeros_like(x[:1]).argmax(1)

    x = randn(64, 64)
    assert lazuli.runtime.stablehlo(places(x.to("xla"))).count("optimization_barrier") == 1
    assert_matches_cpu(places, x)


def test_out_decides_the_dtype():
    assert_matches_cpu(torch.sum, randn(3, 4, dtype=torch.int8), 1, out=torch.empty(3, dtype=torch.float64))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(2),
        lambda x: x.sum((1, -1)),
        lambda x: x.long().mean(),
        lambda x: x[:0].max(),
        lambda x: x[:0].amin(0),
        lambda x: x[:0].argmax(),
    ],
)
def test_errors(fn):
    assert_same_error(fn, randn(2, 3))


def test_equal():
    def compare(x):
        return [torch.equal(x, other) for other in (x.double(), x + 1, x[:1], x.t().contiguous().t())]

    assert_matches_cpu(compare, randn(2, 3), grad=False)
    assert_matches_cpu(lambda x: torch.equal(x, x), torch.tensor([torch.nan]), grad=False)
