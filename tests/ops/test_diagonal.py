import pytest
import torch
from elementwise import assert_each_matches_cpu, assert_one_program
from support.harness import DEVICE, assert_matches_cpu, assert_same_error, randn, special_values


@pytest.mark.parametrize("x", [randn(2, 3, 5), special_values().view(3, 3), randn(4, 2, dtype=torch.int8)])
def test_triangles_and_trace(x):
    functions = [torch.tril, lambda x: x.triu(1), lambda x: x.tril(-2), lambda x: x.triu(-(2**40))]
    assert_each_matches_cpu([*functions, lambda x: x.flatten(0, -2).trace()], x)


def test_eye():
    assert_matches_cpu(
        lambda on: (torch.eye(3, device=on), torch.eye(2, 4, dtype=torch.bool, device=on)), DEVICE
    )


def test_the_diagonal_is_an_input():
    assert_one_program(lambda diagonal, x: x.triu(diagonal), [1, 0, -2], randn(3, 4))


def test_errors():
    assert_same_error(torch.tril, randn(3))
    assert_same_error(torch.trace, randn(2, 2, 2))
    assert_same_error(torch.eye, -1, device=DEVICE)
