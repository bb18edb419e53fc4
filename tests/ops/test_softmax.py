import pytest
import torch
from elementwise import assert_each_matches_cpu
from support.harness import assert_same_error, randn
from torch import inf, nan

FUNCTIONS = [
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(0),
    lambda x: x.log_softmax(-1, torch.float64),
    lambda x: torch.ops.aten._safe_softmax(x, -1),
]


@pytest.mark.parametrize("x", [randn(3, 4, 5) * 30, randn(4, 3).t(), randn(), randn(2, 0)])
def test_values_and_gradients(x):
    assert_each_matches_cpu(FUNCTIONS, x, atol=1e-4)


def test_bfloat16():
    assert_each_matches_cpu(FUNCTIONS, randn(4, 300, dtype=torch.bfloat16), grad=False)


def test_infinite_logits():
    x = torch.tensor([[0, -inf, 2], [-inf, -inf, -inf], [1, inf, 2], [nan, 1, 2]])
    assert_each_matches_cpu(FUNCTIONS, x)


def test_errors():
    assert_same_error(torch.softmax, randn(2, 3), 2)
    assert_same_error(torch.softmax, randn(3, dtype=torch.int64), 0)
