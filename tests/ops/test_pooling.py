import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, assert_same_error, rand, randint, randn


def awkward(*shape):
    """Many ties, a corner of -inf that must beat the padding, and two NaNs side by side."""
    x = randint(0, 3, *shape).double()
    x[..., :4, :4] = -torch.inf
    x[..., -1, -2:] = torch.nan
    return x


MAX_ROWS = {
    "overlapping": (F.max_pool2d, (2, 2, 7, 8), [3, 2, 1]),
    "ceiling, dilated": (F.max_pool2d, (2, 7, 8), [(2, 3), (3, 2), 1, 2, True]),
    "ceiling drops a window in the padding": (F.max_pool2d, (1, 1, 5, 5), [2, 2, 1, 1, True]),
    "large window": (F.max_pool2d, (2, 2, 13, 12), [(6, 7), (2, 3), 3, (2, 1), True]),
    "1d": (F.max_pool1d, (2, 5, 9), [3]),
    "3d": (F.max_pool3d, (1, 2, 3, 5, 6), [2, (1, 2, 3), (1, 0, 1)]),
    "adaptive": (F.adaptive_max_pool2d, (2, 2, 7, 5), [(3, 8)]),
    "adaptive 3d": (F.adaptive_max_pool3d, (2, 3, 7, 6), [2]),
}


@pytest.mark.parametrize(("fn", "shape", "args"), MAX_ROWS.values(), ids=MAX_ROWS)
def test_maxima_and_positions(fn, shape, args):
    assert_matches_cpu(fn, awkward(*shape), *args, return_indices=True)


AVERAGE_ROWS = {
    "whole windows": (F.avg_pool2d, (2, 2, 5, 7), [2]),
    "ceiling": (F.avg_pool2d, (2, 6, 7), [3, 2, 1, True]),
    "padding not counted": (F.avg_pool2d, (1, 2, 6, 7), [3, (2, 4), (1, 0), True, False]),
    "divisor": (F.avg_pool3d, (1, 2, 3, 4, 5), [2, 1, 1, False, True, 5]),
    "adaptive": (F.adaptive_avg_pool2d, (2, 2, 7, 3), [(3, 5)]),
    "adaptive, dividing": (F.adaptive_avg_pool3d, (2, 4, 6, 5), [(2, 2, 5)]),
}


@pytest.mark.parametrize(("fn", "shape", "args"), AVERAGE_ROWS.values(), ids=AVERAGE_ROWS)
def test_averages(fn, shape, args):
    x = randn(*shape)
    x.view(-1)[2] = torch.inf  # Must reach its own windows only.
    assert_matches_cpu(fn, x, *args)


@pytest.mark.parametrize(("fn", "rank"), [(F.fractional_max_pool2d, 2), (F.fractional_max_pool3d, 3)])
def test_fractional(fn, rank):
    x, samples = randn(2, 3, *(9, 11, 8)[:rank]).requires_grad_(), rand(2, 3, rank)
    assert_matches_cpu(fn, x, 2, output_size=4, return_indices=True, _random_samples=samples)


def test_unpool_inverts_channels_last_pooling():
    x = randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), x)


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (F.max_pool2d, [randn(1, 1, 2, 2), 3], "too small for kernel_size [3, 3]"),
        (F.max_pool2d, [randn(1, 1, 4, 4), 2, 2, 2], "more than half"),
        (F.avg_pool2d, [randn(1, 1, 1, 4, 4), 2], "expected 3 or 4 dimensions"),
        (F.avg_pool2d, [randn(1, 0, 4, 4), 2], "only the batch may be empty"),
        (F.max_unpool2d, [randn(1, 1, 1, 1), torch.full((1, 1, 1, 1), 4), 2], "max_unpool2d"),
    ],
)
def test_errors(fn, args, message):
    assert message in str(assert_same_error(fn, *args))


@pytest.mark.parametrize(
    "largest",
    [lambda x: F.max_pool2d(x, 3, 2), lambda x: x.amax(1), lambda x: x.max()],
    ids=["pool", "amax", "max"],
)
def test_the_winner_is_found_among_values_that_xla_computes_twice(largest):
    def block(x, weight, scale, shift):
        return largest(F.batch_norm(F.conv2d(x, weight), None, None, scale, shift, training=True).relu())

    sizes = (4, 8, 33, 33), (192, 8, 3, 3), (192,), (192,)
    assert_matches_cpu(block, *(randn(*size, dtype=torch.float64) for size in sizes))
