import pytest
import torch
from elementwise import assert_one_program
from support.harness import DEVICE, assert_matches_cpu, assert_same_error, randn
from torch import inf, nan


def test_arange():
    def ranges(device):
        bounds = [(5,), (0,), (3, 11, 3), (5, -4, -2), (-1, 1, 0.1), (2.5,), (2**40, 2**40 + 3)]
        typed = [
            torch.arange(1, 300, 7, dtype=dtype, device=device) for dtype in (torch.int16, torch.bfloat16)
        ]
        return [torch.arange(*each, device=device) for each in bounds], typed

    assert_matches_cpu(ranges, DEVICE)


def test_spaces():
    def spaces(device):
        return [
            *(torch.linspace(-2, 3.5, steps, device=device) for steps in (0, 1, 2, 11)),
            torch.linspace(1j, 2, 4, device=device),
            torch.logspace(-3, 30, 12, device=device),
            torch.logspace(0, 4, 5, base=0.5, dtype=torch.float64, device=device),
        ]

    assert_matches_cpu(spaces, DEVICE)


def test_bounds_are_inputs():
    def count_from(start, x):
        return torch.arange(start, start + 3, device=x.device) + torch.linspace(start, 9, 3, device=x.device)

    assert_one_program(count_from, [4, 5, -20], randn())


@pytest.mark.parametrize("bounds", [(0, 5, 0), (0, 5, -1), (0, inf), (nan, 1)], ids=str)
def test_errors(bounds):
    assert_same_error(torch.arange, *bounds, device=DEVICE)
