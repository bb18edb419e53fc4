import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, assert_same_error, randn
from torch import nn

# float64 always takes the plain forms, so these rows test those. The tuned kernels have their own tests.
ROWS = {
    "1d": (nn.Conv1d(2, 3, 3, stride=2, padding=1), (2, 2, 8)),
    "unbatched": (nn.Conv2d(2, 3, (3, 2), padding=(1, 0), bias=False), (2, 5, 4)),
    "3d": (nn.Conv3d(2, 3, 2, stride=(1, 2, 1), dilation=(2, 1, 1)), (2, 2, 4, 5, 3)),
    "groups": (nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (2, 4, 6, 7)),
    "depthwise": (nn.Conv2d(3, 6, 3, padding=1, groups=3), (2, 3, 5, 5)),
    "input left unread": (nn.Conv2d(2, 3, 1, stride=3), (2, 2, 6, 5)),
    "padding beyond the kernel": (nn.Conv2d(2, 3, 2, stride=2, padding=3), (2, 2, 4, 5)),
    "only padding is read": (nn.Conv1d(2, 3, 1, stride=9, padding=2), (2, 2, 3)),
    "a window that XLA mistakes": (nn.ConvTranspose2d(2, 3, (2, 5), 2, 1), (2, 2, 3, 1)),
    "empty batch": (nn.Conv2d(2, 3, 2), (0, 2, 4, 4)),
    "transposed": (nn.ConvTranspose2d(4, 6, 4, 2, 1, output_padding=(1, 0), groups=2), (2, 4, 3, 4)),
    "output padding beyond the stride": (nn.ConvTranspose1d(2, 3, 3, 1, 1, 2, dilation=3), (2, 2, 4)),
}


@pytest.mark.parametrize(("layer", "shape"), ROWS.values(), ids=ROWS)
def test_matches_cpu(layer, shape):
    assert_matches_cpu(layer.double(), randn(*shape, dtype=torch.float64))


@pytest.mark.parametrize("channels_last", ["input", "weight"])
def test_either_operand_makes_the_result_channels_last(channels_last):
    args = {"input": randn(2, 3, 5, 4), "weight": randn(4, 3, 2, 2)}
    args[channels_last] = args[channels_last].contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(F.conv2d, **args)


def test_bfloat16_bias_gradient_sums_in_float32():
    layer = nn.Conv2d(1, 2, 1).bfloat16()
    assert_matches_cpu(lambda conv, x: conv(x).sum(), layer, torch.ones(1, 1, 32, 32, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([randn(1, 3, 5, 5), randn(4, 2, 3, 3)], {}, "takes 2 channels, but input [1, 3, 5, 5] has 3"),
        ([randn(1, 2, 2, 5), randn(4, 2, 3, 3)], {}, "too small"),
        ([randn(1, 4, 5, 5), randn(3, 2, 3, 3)], {"groups": 2}, "into 2 groups"),
        ([randn(1, 2, 5, 5), randn(4, 2, 3, 3)], {"stride": 0}, "stride"),
        ([randn(1, 2, 5, 5), randn(4, 2, 3, 3), randn(3)], {}, "a bias of shape [4]"),
    ],
)
def test_errors(args, kwargs, message):
    assert message in str(assert_same_error(F.conv2d, *args, **kwargs))
