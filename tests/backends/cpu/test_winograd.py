"""Winograd's method runs only on data where it cannot be told from the direct one."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import rand, randint, randn

from lazuli import _plugins

pytestmark = [
    pytest.mark.skipif(_plugins.platform() != "CPU", reason="the kernels are the CPU's"),
    pytest.mark.backends("executor"),
]

IMAGES, FILTERS = (3, 32, 22, 25), (32, 32, 3, 3)


def passes(x, w, dy):
    """The result, and the gradients of x and w."""
    options = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    gradients = torch.ops.aten.convolution_backward(dy, x, w, None, *options, [True, True, False])
    return F.conv2d(x, w, padding=1), *gradients[:2]


def on_xla(*operands):
    return [result.cpu() for result in passes(*(operand.to("xla") for operand in operands))]


def box(low, high):
    """`high` in a random rectangle of the second image, and `low` elsewhere."""
    (top, left), (height, width) = randint(0, 14, 2).tolist(), randint(3, 9, 2).tolist()
    factors = torch.full(IMAGES, float(low))
    factors[1, :, top : top + height, left : left + width] = high
    return factors


def pixel(value, channels=slice(None)):
    factors = torch.ones(IMAGES)
    factors[1, channels, randint(0, 22, 1), randint(0, 25, 1)] = value
    return factors


def causal():
    return (torch.arange(9) < 4).view(3, 3)


def lone_pixels():
    return rand(*IMAGES) < 0.003


# Factors of x, w and dy.
UNEVEN = {
    "nothing": lambda: (1, 1, 1),
    "a hole": lambda: (box(1, 0), 1, box(1, 0)),
    "an island": lambda: (box(0, 1), 1, box(0, 1)),
    "a dim box": lambda: (box(1, 1e-3), 1, box(1, 1e-3)),
    "a bright pixel": lambda: (pixel(1e3), 1, pixel(1e3)),
    "a huge pixel": lambda: (pixel(1e8), 1, 1),
    "a huge value": lambda: (pixel(1e8, 5), 1, pixel(1e8, 7)),
    "a huge pixel that the loss ignores": lambda: (pixel(1e8), 1, box(0, 1)),
    "lone pixels": lambda: (lone_pixels(), 1, lone_pixels()),
    "one row": lambda: (torch.arange(22)[:, None] == 0, 1, 1),
    "a channel in one row": lambda: (
        (torch.arange(22)[:, None] == 0) | (torch.arange(32) != 3).view(32, 1, 1),
        1,
        1,
    ),
    "causal filters": lambda: (pixel(1e8), causal(), 1),
    "a filter for each channel": lambda: (pixel(1e4, 5), torch.eye(32)[:, :, None, None], pixel(1e4, 7)),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", UNEVEN)
def test_each_error_follows_the_terms_of_its_own_sum(name, seed):
    torch.manual_seed(seed)
    factors = zip((IMAGES, FILTERS, IMAGES), UNEVEN[name](), strict=True)
    operands = [randn(*shape).sign() * rand(*shape, low=0.2) * factor for shape, factor in factors]
    exact = passes(*(operand.double() for operand in operands))
    terms = passes(*(operand.double().abs() for operand in operands))
    # A filter's gradient sums over all patches, so only a larger contrast can be told from chance.
    for got, want, size, share in zip(on_xla(*operands), exact, terms, (1e-5, 1e-5, 1e-4), strict=True):
        assert ((got - want).abs() <= share * size).all()


@pytest.mark.parametrize("unit", [1, 0.25, 2**-20])
@pytest.mark.parametrize(("pixels", "weights"), [(2, 2), (256, 4), (3, 9000), (9000, 2)])
def test_whole_numbers_are_exact(pixels, weights, unit):
    x, w = randint(0, pixels, *IMAGES) * unit, randint(-weights, weights, *FILTERS)
    operands = x.float(), w.float(), randint(-2, 3, *IMAGES).float()
    exact = passes(*(operand.double() for operand in operands))
    for got, want in zip(on_xla(*operands), exact, strict=True):
        assert torch.equal(got.double(), want)


@pytest.mark.parametrize("masked", [slice(None), slice(5, 6)])
def test_a_masked_filter_sees_nothing_of_the_future(masked):
    x, w = randn(*IMAGES), randn(*FILTERS)
    w[masked] *= causal()
    changed = torch.cat([x[:, :, :10], randn(3, 32, 12, 25)], 2)
    before, after = (on_xla(image, w, x)[0][:, masked, :10] for image in (x, changed))
    assert torch.equal(before, after)


def test_ordinary_data_still_takes_the_method():
    """Its sign is that a pixel changes the last bits of results whose windows do not hold it."""
    x, w = randn(*IMAGES).relu(), randn(*FILTERS)
    changed = x.clone()
    changed[:, :, 9, 9] = randn(3, 32)
    before, after = (on_xla(image, w, image - 0.4)[:2] for image in (x, changed))
    for old, new in zip(before, after, strict=True):
        assert not torch.equal(old[..., 11, 11], new[..., 11, 11])
        torch.testing.assert_close(old[..., 11, 11], new[..., 11, 11], rtol=1e-4, atol=1e-4)
