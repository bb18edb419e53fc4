import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, randn

MOVES = [
    lambda x: torch.cat([x, x[:, :1] * 2, x[:, :0], x.new_empty(0)], 1),
    lambda x: torch.cat([x, x], -1),
    lambda x: torch.stack([x[0], x[1], x[0]], -2),
    lambda x: x.flip(0, -1),
    lambda x: x.flip([]),
    lambda x: x.roll((1, -7), (1, 3)),
    lambda x: x.roll(5),
    lambda x: x.repeat(2, 1, 3, 1, 2),
    lambda x: x.repeat(1, 0, 1, 1),
    lambda x: F.pixel_shuffle(x, 2),
    lambda x: F.pixel_unshuffle(x, 2),
    lambda x: F.channel_shuffle(x, 2),
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_values_layouts_and_gradients(layout):
    assert_each_matches_cpu(MOVES, randn(2, 8, 4, 6).contiguous(memory_format=layout))


def test_joining_promotes():
    parts = [randn(2, dtype=dtype) for dtype in (torch.bool, torch.int64, torch.float16, torch.bfloat16)]
    assert_matches_cpu(lambda parts: (torch.cat(parts), torch.stack(parts[:2])), parts)


def test_repeat_interleave_with_a_known_size():
    assert_matches_cpu(torch.repeat_interleave, randn(4, 2), torch.tensor([0, 3, 0, 2]), 0, output_size=5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cat([x, x.t()]),
        lambda x: torch.cat([x, x], 2),
        lambda x: torch.cat([x[0, 0], x[0, 0]]),
        lambda x: torch.cat([x[:1], x[1:]], out=x.detach()),
        lambda x: torch.stack([x, x[:1]]),
        lambda x: x.flip(0, 0),
        lambda x: x.roll((1, 2), 0),
        lambda x: x.repeat(2),
        lambda x: F.pixel_shuffle(x[None], 2),
        lambda x: torch.repeat_interleave(x[0].abs().long(), output_size=99),
    ],
)
def test_errors(fn):
    assert_same_error(fn, randn(2, 3))
