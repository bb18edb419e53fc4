import pytest
import torch
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, randn
from torch import inf, nan

SUMS = [lambda x: x.cumsum(0), lambda x: x.cumsum(-1, dtype=torch.float64)]
EXTREMES = [lambda x: x.cummax(-1), lambda x: x.cummin(0)]
LOG_SUM = [lambda x: x.logcumsumexp(-1)]


@pytest.mark.parametrize("x", [randn(3, 7), randn(), randn(0, 3)])
def test_values_and_gradients(x):
    assert_each_matches_cpu(SUMS + EXTREMES + LOG_SUM, x, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.bfloat16], ids=str)
def test_other_dtypes_with_ties(dtype):
    functions = [*SUMS, *EXTREMES, lambda x: x.cumprod(0)]
    assert_each_matches_cpu(functions, randn(4, 20, dtype=dtype), grad=False)


def test_special_values():
    x = torch.tensor([[-inf, -inf, 1, nan, 2, nan], [-200, -199, 300, inf, inf, -inf]])
    assert_each_matches_cpu([*SUMS, *EXTREMES, *LOG_SUM, lambda x: x.cumprod(1)], x, grad=False)


def test_gradient_of_a_product():
    assert_matches_cpu(torch.cumprod, randn(2, 5), 1)


def test_in_place_keeps_the_dtype():
    assert_matches_cpu(lambda x: x.cumsum_(0), randn(5, dtype=torch.int32))


def test_long_row():
    assert_matches_cpu(torch.cumsum, randn(300_001, dtype=torch.int64), 0)
