"""Operators on sizes that change give the CPU's results and gradients, and stop compiling.

An upload's padding is NaN, -1 or True, so any of it that reached a result would show.
"""

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, count_compiles, padding, randint, randn
from torch import nn

import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

pytestmark = pytest.mark.backends("xla")

# The second of each pair changes by itself. The last three need no compile.
SIZES = [(9, 12), (14, 10), (11, 15), (16, 9), (10, 13), (13, 16), (15, 11), (12, 14)]
attend = F.scaled_dot_product_attention


def heads(length, count=2):
    return randn(2, count, length, 8)


def grown(x, *rest):
    return torch.cat([x, *rest], 1)


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


# Each gives a function and its arguments.
CALLS = {
    "sums and means": lambda n, m: (lambda x: (x.sum(0), x.mean(), x.var(1), x.prod(1)), randn(n, m)),
    "extremes": lambda n, m: (lambda x: ((x - 9).max(0), x.amin(), x.argmax(), x.logsumexp(1)), randn(n, m)),
    "truth": lambda n, m: (lambda x: ((x > 9).any(), (x < 9).all(0), x.isnan().sum()), randn(n, m)),
    "scans": lambda n, m: (lambda x: (x.cumsum(0), x.flatten().cummax(0)), randn(n, m)),
    "sorts": lambda n, m: (lambda x: (x.sort(0), x.topk(x.shape[1] - 2), x.median(1)), randn(n, m)),
    "softmax": lambda n, m: (lambda x: (x.softmax(0), x.flatten().log_softmax(0)), randn(n, m)),
    "products": lambda n, m: (lambda a, b: (a @ b, a @ a.t()), randn(n, m), randn(m, 3)),
    "linear on merged rows": lambda n, m: (F.linear, randn(n, m, 4), randn(5, 4), randn(5)),
    "rows merged both ways": lambda n, m: (lambda x: x.flatten() + x.t().flatten(), randn(n, m)),
    "a reshape that moves elements": lambda n, m: (lambda x: x.reshape(x.shape[::-1]) * 2, randn(n, m)),
    "positions in merged rows": lambda n, m: (
        lambda x: x.flatten() * torch.arange(x.numel(), device=x.device),
        randn(n, m),
    ),
    "slices": lambda n, m: (lambda x: (x[1:, -1] + 1, x[-3:, ::2] * 2, x[n // 2 :] - 1), randn(n, m)),
    "writes to slices": lambda n, m: (
        lambda x, y: (written(x, (slice(2, None), -1), y), written(x, slice(None, None, 2), 7)),
        randn(n, m),
        randn(n - 2),
    ),
    "a write near the end of a long buffer": lambda n, m: (
        lambda x, y: written(x, slice(1000 - n - m % 3, 1000 - m % 3), y),
        *(randn(1000, 2), randn(n, 2)),
    ),
    "a column of a new tensor": lambda n, m: (
        lambda x: written(x.new_zeros(x.shape), (..., 0), 1) + x,
        randn(n, m),
    ),
    "appending": lambda n, m: (grown, randn(2, n), randn(2, 1), randn(2, 2)),
    "prepending": lambda n, m: (grown, randn(2, 1), randn(2, n)),
    "joining": lambda n, m: (grown, randn(2, n), randn(2, 3), randn(2, m), randn(2, n)),
    "flips and rolls": lambda n, m: (lambda x: (x.flip(0, 1), x.roll(3, 1), x.triu(1)), randn(n, m)),
    "constant padding": lambda n, m: (lambda x: F.pad(x, (1, 2, 20 - n, 0), value=3), randn(n, m)),
    "reflection": lambda n, m: (lambda x: F.pad(x, (2, 1, 1, 2), "reflect"), randn(1, 2, n, m)),
    "indexing from the end": lambda n, m: (lambda x, at: x[at], randn(n, 3), randint(-n, n, m)),
    "indexing merged rows": lambda n, m: (torch.take, randn(n, m), randint(0, n * m, m)),
    "index_add": lambda n, m: (
        lambda x, at, y: x.index_add(0, at, y),
        randn(n, 3),
        randint(0, n, m),
        randn(m, 3),
    ),
    "cross entropy": lambda n, m: (
        lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1),
        randn(n, m, 5),
        randint(0, 5, n, m),
    ),
    "the gradient of a mean loss": lambda n, m: (F.mse_loss, randn(n, m), randn(n, m)),
    "convolution": lambda n, m: (
        lambda x, w: F.conv2d(x, w, None, 2, 1),
        randn(2, 2, n, m),
        randn(3, 2, 3, 3),
    ),
    "transposed convolution": lambda n, m: (
        lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, 1),
        randn(m, 2, n),
        randn(2, 3, 3),
    ),
    "max pooling": lambda n, m: (
        lambda x: F.max_pool2d(x - 9, 3, 2, 1, ceil_mode=True, return_indices=True),
        randn(1, 2, n, m),
    ),
    "average pooling": lambda n, m: (
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        randn(1, 2, n, m),
    ),
    "global pooling": lambda n, m: (
        lambda x: (
            F.avg_pool2d(x, x.shape[2:]),
            F.max_pool2d(x - 9, (x.shape[2], 2), 1, return_indices=True),
        ),
        randn(1, 2, n, m),
    ),
    "the maximum over time": lambda n, m: (
        lambda x: F.max_pool1d(x - 9, x.shape[2], ceil_mode=True),
        randn(m, 2, n),
    ),
    "interpolation": lambda n, m: (
        lambda x: F.interpolate(x, (n + m, 7), mode="bilinear"),
        randn(1, 2, n, m),
    ),
    "batch norm": lambda n, m: (nn.BatchNorm1d(3), randn(n, 3, m)),
    "group norm": lambda n, m: (nn.GroupNorm(2, 4), randn(n, 4, m)),
    "layer norm": lambda n, m: (nn.LayerNorm(6), randn(n, m, 6)),
    "attention": lambda n, m: (attend, heads(n), heads(m), heads(m) + 1),
    "causal attention": lambda n, m: (
        lambda *qkv: attend(*qkv, is_causal=True),
        heads(n),
        heads(n) + 1,
        heads(n) - 1,
    ),
    "causal attention of two lengths": lambda n, m: (
        lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True),
        *(heads(n), heads(m, 1), heads(m, 1) + 1),
    ),
    "masked attention": lambda n, m: (attend, heads(n), heads(m), heads(m) + 1, randn(n, m) > -1),
    "biased attention": lambda n, m: (
        lambda q, k, v, bias: attend(q, k, v, bias.detach()),
        *(heads(n), heads(m), heads(m) + 1, randn(1, m) + 100),
    ),
    "a batch of transforms": lambda n, m: (lambda x: torch.fft.rfft(x).abs(), randn(n, 8)),
    "another dtype's bits": lambda n, m: (lambda x: x.view(torch.uint8) + 1, randint(0, 999, n, m)),
}


def count(name):
    return met.counter_value(name) or 0


@pytest.mark.parametrize("name", CALLS)
def test_results_are_exact_and_compiles_stop(name):
    failures = count("PaddingFailure")
    for sizes in SIZES[:-3]:
        assert_matches_cpu(*CALLS[name](*sizes), rtol=1e-4, atol=1e-4)
    with count_compiles() as compiles:
        for sizes in SIZES[-3:]:
            assert_matches_cpu(*CALLS[name](*sizes), rtol=1e-4, atol=1e-4)
    assert (compiles.count, count("PaddingFailure")) == (0, failures)


# docs/steps.md lists these.
EXACT_CALLS = {
    "transform": lambda n: (lambda x: torch.fft.rfft(x).abs(), randn(2, n)),
    "factorization": lambda n: (
        lambda x: torch.linalg.cholesky(x @ x.t() + 9 * torch.eye(n, device=x.device)),
        randn(n, 2),
    ),
    "normalized width": lambda n: (lambda x: F.layer_norm(x, [n]), randn(2, n)),
    "channels": lambda n: (F.conv1d, randn(1, n, 6), randn(2, n, 3)),
    "kernel": lambda n: (F.conv1d, randn(1, 2, 20), randn(2, 2, n)),
}


@pytest.mark.parametrize("name", EXACT_CALLS)
def test_what_has_no_padded_form_keeps_its_step_exact(name):
    padded_steps = count("PaddedStep")
    for size in 5, 6, 7, 9:
        assert_matches_cpu(*EXACT_CALLS[name](size), grad=False, rtol=1e-4, atol=1e-4)
    assert count("PaddedStep") == padded_steps


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[x > 0].mean(),
        lambda x: x.masked_select(x < 0).cumsum(0),
        lambda x: (x > 0).nonzero().sum(0),
        lambda x: x[x[:, 0] > 0].softmax(0),
        lambda x: written(x, x > 0, x[x > 0].flip(0)),
    ],
)
def test_selections_whose_size_depends_on_the_data(select):
    for turn, shift in enumerate([0, 0.3, -0.3, 0.1, 0.5, -0.5, 0.2, -0.1]):
        with count_compiles() as compiles:
            assert_matches_cpu(select, randn(30, 5) + shift, fallback=True)
        assert turn < 4 or compiles.count == 0


def attention_with_dropout(n, m):
    q, k = torch.randn(2, 2, n, 8).to("xla").requires_grad_(), torch.randn(2, 2, m, 8).to("xla")
    output = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, k, None, True, 0.5)[0]
    return output + torch.autograd.grad(output.sum(), q)[0]


@pytest.mark.parametrize(
    "draw",
    [
        lambda n, m: torch.rand(n, 3, device="xla"),
        lambda n, m: torch.randn(3, n, m, 5, device="xla", dtype=torch.float64),
        lambda n, m: F.dropout(torch.ones(n, m).to("xla").flatten()),
        lambda n, m: torch.randint(1000, (n, m), device="xla"),
        lambda n, m: torch.randperm(n * m, device="xla"),
        lambda n, m: torch.multinomial(torch.rand(n, m).to("xla"), 3),
        attention_with_dropout,
    ],
)
def test_random_numbers_are_those_of_the_exact_sizes(draw):
    def draws():
        xr.clear_computation_cache()
        torch.manual_seed(5)
        return [draw(*sizes).detach().cpu() for sizes in SIZES[:4]]

    with padding("never"):
        exact = draws()
    padded_steps = count("PaddedStep")
    torch.testing.assert_close(draws(), exact)
    assert count("PaddedStep") == padded_steps + 2


def test_an_infinity_that_no_window_reads_leaves_a_weight_gradient_finite():
    padded_steps = count("PaddedStep")
    for side in (8, 12, 10, 14):
        image, weight = randn(2, 3, side, side), randn(4, 3, 3, 3)
        image[..., -1], image[..., -1, :] = torch.inf, torch.nan
        gradients = []
        for device in ("cpu", "xla"):
            placed = weight.to(device).detach().requires_grad_()
            gradients += torch.autograd.grad(F.conv2d(image.to(device), placed, stride=2).sum(), placed)
        torch.testing.assert_close(gradients[1].cpu(), gradients[0])
    assert count("PaddedStep") > padded_steps
