"""Which programs get the kernels along rows and by index, and that they agree with the CPU."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.harness import no_fallback, randn, run_on, tensors_in
from torch import nn

import lazuli.runtime

pytestmark = pytest.mark.backends("executor")


def instructions(*tensors):
    text = lazuli.runtime.stablehlo(list(tensors), tuned=True)
    return [name.removeprefix("lazuli_") for name in re.findall(r" = (\w+)\(", text)]


def inverse_rms(x, dims=-1):
    return torch.rsqrt(x.float().pow(2).mean(dims, keepdim=True) + 1e-3)


def cast_once(x, weight):
    wide = x.float()
    return weight * (wide * inverse_rms(wide)).to(x.dtype)


RMS_NORMS = {
    "cast once": cast_once,
    "cast for each use": lambda x, weight: weight * (x * inverse_rms(x)).to(x.dtype),
    "scaled before rounding": lambda x, weight: (inverse_rms(x) * x * weight).to(x.dtype),
    "functional": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-3),
    "no scale, two dimensions": lambda x, weight: F.rms_norm(x, x.shape[1:], None, 1e-3),
}


def assert_agrees(function, *args, tolerance=2e-5):
    """Returns the names of the instructions, forward and backward."""
    with no_fallback():
        outcome = run_on("xla", function, args, {}, grad=True)
        actual = [x.detach() for x in tensors_in((outcome.result, outcome.gradients))]
        names = instructions(*actual)
    outcome = run_on("cpu", function, args, {}, grad=True)
    for ours, expected in zip(actual, tensors_in((outcome.result, outcome.gradients)), strict=True):
        bound = tolerance * max(
            expected.detach().abs().max().item(), 0.5
        )  # Some gradients cancel to nothing.
        torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=bound)
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", RMS_NORMS)
def test_rms_norm_is_one_instruction(form, dtype):
    for shape in (1, 1, 50), (3, 5, 50):
        x, weight = randn(*shape).to(dtype), randn(50).to(dtype)
        assert instructions(RMS_NORMS[form](x.to("xla"), weight.to("xla"))) == ["rms_norm"]
        names = assert_agrees(RMS_NORMS[form], x, weight, tolerance=max(2e-5, 2 * torch.finfo(dtype).eps))
    assert names.count("rms_norm") == 1


def test_rms_norm_rounds_where_the_program_does():
    x, weight = randn(40, 64).bfloat16(), randn(64).bfloat16()
    for form in RMS_NORMS.values():
        differs = form(x.to("xla"), weight.to("xla")).cpu() != form(x, weight)
        assert differs.float().mean() < 0.005


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * inverse_rms(y),
        lambda x, y: x * inverse_rms(x, 0),
        lambda x, y: x * inverse_rms(x).t(),
        lambda x, y: x * inverse_rms(x).view(-1),
        lambda x, y: x * inverse_rms(x) * y,
        lambda x, y: x * inverse_rms(x) * y[:, :1],
        lambda x, y: x * torch.rsqrt((x * y).square().mean(-1, keepdim=True) + y[:, :1].abs()),
        lambda x, y: x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 5 + 1e-3),
        lambda x, y: x * torch.rsqrt(x.square().amax(-1, keepdim=True) / 7 + 1e-3),
        lambda x, y: ((r := inverse_rms(x)).sin(), u := x * r, u.cos(), u * y[0], u + r),
        lambda x, y: cast_once(x.t(), y[0]),
        lambda x, y: cast_once(torch.stack([x, y]).transpose(0, 1), y[0]),
    ],
)
def test_what_resembles_rms_norm(function):
    assert_agrees(function, randn(7, 7), randn(7, 7))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rows_of_16_bits_need_no_casts(dtype):
    x, grad, weight = (
        randn(*shape).to("xla", dtype).requires_grad_() for shape in [(2, 3, 40)] * 2 + [(40,)]
    )
    for name, y in ("layer_norm", F.layer_norm(x, (40,), weight, weight)), ("softmax", x.log_softmax(-1)):
        names = instructions(y, *torch.autograd.grad(y, x, grad))
        assert [name for name in names if name != "fusion"] == [name, f"{name}_gradient"]
        assert names.count("fusion") == (
            2 if name == "layer_norm" else 0
        )  # The saved statistics are rounded.


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(9, 6), (3, 6, 2, 5)])
def test_the_gradient_of_cross_entropy_takes_no_sum(shape, reduction):
    targets, weights = torch.randint(6, shape[:1] + shape[2:]), torch.rand(6)

    def loss(x, targets):
        return F.cross_entropy(x, targets, weights.to(x.device), ignore_index=2, reduction=reduction)

    names = assert_agrees(loss, randn(*shape).movedim(1, -1).contiguous().movedim(-1, 1), targets)
    assert {"softmax", "cross_entropy_gradient"} <= set(names)
    assert_agrees(loss, randn(*shape), targets)


def sampled(x, grid):
    forms = ("bicubic", "reflection", False), ("bilinear", "zeros", True), ("nearest", "border", False)
    return [F.grid_sample(x, grid, *form) for form in forms]


def make_cases():
    """name: (the kernels it must use, function of an image, more arguments...)"""
    torch.manual_seed(0)
    shifts, softmaxes, indexed = "shift shift_gradient", "softmax softmax_gradient", "gather scatter"
    index = torch.randint(5, (3, 6, 5, 7))
    return {
        "reflect": (shifts, lambda x: F.pad(x, (2, -1, 0, 4), "reflect")),
        "replicate": (shifts, lambda x: F.pad(x, (9, 2, -2, 1), "replicate")),
        "roll": ("shift", lambda x: x.roll((1, -2, 3, 1), (1, 2, 3, 1))),
        "group norm": ("group_norm group_norm_gradient", nn.GroupNorm(2, 6)),
        "sampled": ("sample sample_input sample_grid", sampled, randn(3, 4, 9, 2)),
        **{f"softmax {dim}": (softmaxes, lambda x, dim=dim: x.softmax(dim)) for dim in range(4)},
        **{f"gather {dim}": (indexed, lambda x, i, dim=dim: x.gather(dim, i), index) for dim in range(1, 4)},
        "gather, smaller index": ("", lambda x, i: x.gather(2, i[:2, :4, :, 1:]), index),
        "gather, expanded index": (
            indexed,
            lambda x, i: x.gather(1, i[:, :4, :1, :1].expand(3, 4, 5, 7)),
            index,
        ),
        "gather, uneven index": (indexed, lambda x, i: x.gather(1, i[:, :, :1].expand(3, 6, 5, 7)), index),
        "scatter_add": (indexed, lambda x, i: x.scatter_add(2, i, x.sin()), index),
        "scatter_add of itself": (indexed, lambda x, i: (y := x.sin()).scatter_add(2, i, y), index),
        "scatter a number": ("scatter", lambda x, i: x.scatter(3, i[..., :2], 2.0), index),
        "index_select": (indexed, lambda x, i: x.index_select(2, i[0, 0, 0].int()), index),
        "a matrix of indices": (indexed, lambda x, i: x[:, :, i[0, 0] - 2], index),
    }


CASES = make_cases()


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "permuted", "after a convolution"])
@pytest.mark.parametrize("name", CASES)
def test_each_layout(name, layout):
    kernels, function, *args = CASES[name]
    x = randn(3, 6, 5, 7)
    if layout == "channels-last":
        x = x.contiguous(memory_format=torch.channels_last)
    elif layout == "permuted":
        x = randn(7, 3, 5, 6).permute(1, 3, 2, 0)
    elif layout == "after a convolution":
        first = nn.Conv2d(6, 6, 1)
        x, args = x, [first, function, *args]
        function = lambda x, first, then, *args: then(first(x), *args)  # noqa: E731
    assert set(kernels.split()) <= set(assert_agrees(function, x, *args))


def test_a_roll_whose_shift_changes():
    x = torch.arange(60).view(3, 4, 5)
    for shift in range(-2, 7):
        rolled = x.to("xla").roll((shift, 2 * shift), (2, 1))
        assert instructions(rolled).count("shift") == 1
        assert torch.equal(rolled.cpu(), x.roll((shift, 2 * shift), (2, 1)))


def test_rows_are_added_in_place():
    table, index, rows = randn(50, 16).to("xla"), torch.tensor([3, 3, 7]).to("xla"), randn(3, 16).to("xla")
    text = lazuli.runtime.stablehlo([table.sin().index_add_(0, index, rows)], tuned=True)
    assert re.search(r"lazuli_scatter.* over ", text)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_pixel_shuffles_are_one_pass(factor):
    x = randn(2, 3 * factor**2, 17, 19)
    assert assert_agrees(nn.PixelShuffle(factor), x, tolerance=0).count("interleave") >= 1
    assert (
        assert_agrees(nn.PixelUnshuffle(factor), F.pixel_shuffle(x, factor), tolerance=0).count("interleave")
        >= 1
    )
