import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, assert_same_error, rand, randn

ROWS = {
    "nearest, doubling": ((3, 4), {"scale_factor": 2}),
    "nearest": ((7, 5), {"size": (3, 11)}),
    "nearest-exact": ((4, 5, 6), {"scale_factor": (1.7, 0.6, 1), "mode": "nearest-exact"}),
    "linear": ((5,), {"scale_factor": 1.7, "mode": "linear"}),
    "bilinear": ((5, 4), {"size": (1, 9), "mode": "bilinear", "align_corners": True}),
    "trilinear": ((3, 4, 5), {"size": (5, 4, 2), "mode": "trilinear"}),
    "bicubic": ((5, 6), {"size": (9, 4), "mode": "bicubic"}),
    "bilinear, antialiased": ((11, 4), {"size": (3, 7), "mode": "bilinear", "antialias": True}),
    "bicubic, antialiased": ((12, 5), {"scale_factor": (0.3, 1.5), "mode": "bicubic", "antialias": True}),
}


@pytest.mark.parametrize(("plane", "kwargs"), ROWS.values(), ids=ROWS)
def test_interpolate(plane, kwargs):
    assert_matches_cpu(F.interpolate, randn(2, 2, *plane), **kwargs)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_inter_area2d"), reason="needs a newer torch")
def test_inter_area():
    def resize(x):
        options = [{"size": size} for size in ((4, 3), (5, 7), (10, 2), (23, 9), (3, 14), (20, 14))]
        options += [{"scale_factor": factor} for factor in (0.45, 0.5, 1.7)]
        return [F.interpolate(x, mode="inter-area", **option) for option in options]

    assert_matches_cpu(resize, randn(1, 2, 10, 7), grad=False)


def test_interpolate_to_nothing():
    assert "at least 1" in str(assert_same_error(F.interpolate, randn(1, 1, 4, 4), size=(0, 2)))


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "align_corners"),
    [
        (2, "bilinear", "zeros", False),
        (2, "bilinear", "reflection", True),
        (2, "nearest", "border", False),
        (2, "bicubic", "reflection", False),
        (3, "bilinear", "border", True),
    ],
)
def test_grid_sample(rank, mode, padding, align_corners):
    x = randn(2, 3, *(4, 5, 3)[:rank], dtype=torch.float64)
    grid = rand(2, *(3, 4, 2)[:rank], rank, low=-2, high=2, dtype=torch.float64)
    assert_matches_cpu(F.grid_sample, x, grid, mode, padding, align_corners)


@pytest.mark.parametrize(("rank", "padding"), [(2, "border"), (3, "zeros")])
def test_grid_sample_at_points_that_are_not_finite(rank, padding):
    grid = torch.zeros(1, *[1] * (rank - 1), 3, rank)
    grid[..., 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_matches_cpu(F.grid_sample, randn(1, 1, *[3] * rank), grid, "bilinear", padding, False, grad=False)


def test_affine_grid():
    assert_matches_cpu(F.affine_grid, randn(2, 2, 3), (2, 1, 3, 4), align_corners=False)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("old", "new"), [(9, 29), (3, 7), (7, 23), (13, 41)])
def test_a_position_on_a_boundary_has_one_index_and_fraction(old, new, mode):
    assert_matches_cpu(F.interpolate, randn(1, 1, old, old), size=(new, 4), mode=mode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_numbers_of_a_multiply_add_are_the_cpus(dtype):
    def split(x):
        position = x * 0.1 - 7.3
        return position.floor(), position - position.floor(), (x * 0.1 + 0.7).long(), position % 1

    x = torch.arange(4000, dtype=dtype)
    torch.testing.assert_close(split(x.to("xla")), split(x), check_device=False, rtol=0, atol=0)
