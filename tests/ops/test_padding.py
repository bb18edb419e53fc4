import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu, assert_one_program
from support.harness import assert_matches_cpu, assert_same_error, randn
from torch import inf


def pads(mode, *amounts):
    return [lambda x, amount=amount: F.pad(x, amount, mode) for amount in amounts]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_each_rank_with_cropping(mode):
    assert_each_matches_cpu(pads(mode, (2, 3), (0, 0), (-3, 4), (1, -2), (1, 2, 3, 0)), randn(2, 4, 5))
    images = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_each_matches_cpu(pads(mode, (1, 1, 1, 1), (2, -1, -1, 3)), images)
    assert_each_matches_cpu(pads(mode, (1, 0, 2, 1, 0, 2)), randn(2, 3, 4, 5))


def test_wider_than_the_input():
    assert_each_matches_cpu(pads("replicate", (7, 4)) + pads("constant", (7, -2)), randn(2, 2))


def test_a_crop_keeps_the_layout():
    assert_matches_cpu(F.pad, randn(5, 4).t(), (0, -1))


def test_the_value_is_an_input():
    assert_one_program(lambda value, x: F.pad(x, (1, 2), value=value), [1.5, -inf, 3.0], randn(2, 3))


@pytest.mark.parametrize(
    ("amount", "mode"),
    [((4, 0), "reflect"), ((-3, -2), "constant"), ((-2, -2), "replicate"), ((1,), "constant")],
)
def test_errors(amount, mode):
    assert_same_error(F.pad, randn(2, 3, 4), amount, mode)
