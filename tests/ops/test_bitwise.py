import operator

import pytest
import torch
from elementwise import assert_each_matches_cpu, special_pairs
from support.harness import randn

LOGICAL = [torch.logical_and, torch.logical_or, torch.logical_xor, lambda a, _: a.logical_not()]
BITWISE = [operator.and_, operator.or_, operator.xor, lambda a, _: ~a, lambda a, _: torch.bitwise_or(1, a)]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_bits(dtype):
    assert_each_matches_cpu(BITWISE + LOGICAL, randn(9, 1, dtype=dtype), randn(9, dtype=dtype))


def test_truth_of_floats():
    assert_each_matches_cpu([*LOGICAL, lambda _, b: b.logical_not_()], *special_pairs(), grad=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_shifts_of_any_length(dtype):
    functions = [torch.bitwise_left_shift, torch.bitwise_right_shift, operator.lshift, operator.rshift]
    functions += [lambda a, _: operator.ilshift(a, 2), lambda a, _: operator.irshift(a, 1)]
    counts = torch.tensor([0, 1, 7, 8, 63, 64, 100, -1]).to(dtype)
    assert_each_matches_cpu(functions, randn(9, 1, dtype=dtype), counts)
