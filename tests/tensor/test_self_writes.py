"""Writes of what was read from the same tensor. Made in place, they must not read their own results."""

import itertools

import pytest
import torch
from support.harness import assert_close

# `x` is 4 by 6, `three` and `one` hold so many indices, and `one` is row 2.
WRITES = [
    "x[1:] = x[:-1].clone()",
    "x[:, 1:] = x[:, :-1] * 2",
    "x[:, 1:] += x[:, :-1].clone()",
    "x[1:3] = x[1:3].flip(0)",
    "x[1:3] += x[1:3].roll(1, 1)",
    "x[1:3] *= x[1:3].sum(0)",
    "x[1, 1:] -= x[0, :-1]",
    "x[:3] = x[three]",
    "x[three] = x[:3].flip(1)",
    "x[one] = x[2:3].flip(1)",
    "x.index_copy_(0, one, x[2:3].flip(1))",
    "x.index_add_(0, one, x[one].roll(1, 1))",
    "x.index_fill_(0, x[0, :1].long(), 3)",
]
# XLA moves a reshape that adds or drops a 1 to before the write.
SHAPES = [(4, 6), (1, 4, 6), (4, 1, 6), (24,)]


def after_write(write, made_as, read_as, device):
    names = {
        "x": (torch.arange(24) ** 2).view(made_as).to(device, torch.int32).view(4, 6),
        "three": torch.tensor([1, 3, 0], device=device),
        "one": torch.tensor([2], device=device),
    }
    exec(write, names)
    result = names.pop("x").view(read_as).clone()
    return result.cpu()


@pytest.mark.backends("executor", "reference", "xla")
@pytest.mark.parametrize("write", WRITES)
def test_in_any_shape_before_and_after(write):
    for case in itertools.product([write], SHAPES, SHAPES):
        assert_close(after_write(*case, "xla"), after_write(*case, "cpu"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float64, torch.complex128])
def test_a_long_shift(dtype):
    def shifted(device):
        x = (torch.arange(200_003) % 7).to(device, dtype)
        x[1:-1] = x[:-2].clone()
        return x.view(1, -1).clone().cpu()

    assert_close(shifted("xla"), shifted("cpu"))


def test_a_recurrence():
    def recur(device):
        x = torch.arange(24).view(4, 6).to(device)
        for row in range(1, 4):
            x[row, 1:] += 2 * x[row - 1, :-1]
        return x.cpu()

    assert_close(recur("xla"), recur("cpu"))
