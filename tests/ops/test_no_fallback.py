"""The operators that models are made of run on the device, forward and backward, in each of their modes.

Optimizers and gradient clipping are in ops/test_optimizer.py.
"""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, no_fallback, rand, randint, randn, run_on
from torch import nn
from torch.nn.utils import parametrizations, rnn

import torch_xla

CALLS = {}


def add(family, fn, *args, **kwargs):
    """One call. Its name is the family, the function and the options."""
    name = type(fn).__name__ if isinstance(fn, nn.Module) else fn.__name__.strip("<>")
    options = [f"{key}={value}" for key, value in kwargs.items() if not torch.is_tensor(value)]
    label = " ".join([family, name, *options])
    repeats = sum(known.partition(" #")[0] == label for known in CALLS)
    CALLS[f"{label} #{repeats + 1}" if repeats else label] = (fn, args, kwargs)


def images(rank, channels=4):
    return randn(2, channels, *(7, 6, 5)[:rank])


def of_rank(module, pattern, rank):
    return getattr(module, pattern.format(f"{rank}d"))


def unpooled(x):
    rank = x.dim() - 2
    pooled = of_rank(F, "max_pool{}", rank)(x, 2, return_indices=True)
    return of_rank(F, "max_unpool{}", rank)(*pooled, 2, output_size=x.shape[2:])


for rank in (1, 2, 3):
    x = images(rank)
    for options in (
        {"stride": 2, "padding": 1},
        {"dilation": 2, "groups": 2, "bias": False},
        {"groups": 4, "padding": "same"},
        *({"padding": 1, "padding_mode": mode} for mode in ("reflect", "replicate", "circular")),
    ):
        add("convolution", of_rank(nn, "Conv{}", rank)(4, 4, 3, **options), x)
    for options in ({"stride": 2, "output_padding": 1, "padding": 1}, {"dilation": 2, "groups": 2}):
        add("convolution", of_rank(nn, "ConvTranspose{}", rank)(4, 6, 3, **options), x)
    add("convolution", of_rank(nn, "Conv{}", rank)(4, 2, 2), x[0])

    add("pooling", of_rank(F, "max_pool{}", rank), x, 2)
    add(
        "pooling", of_rank(F, "max_pool{}", rank), x, 2, 2, 1, dilation=2, ceil_mode=True, return_indices=True
    )
    add("pooling", of_rank(F, "avg_pool{}", rank), x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
    add("pooling", of_rank(F, "lp_pool{}", rank), x, 2, 2)
    add("pooling", unpooled, x)
    for kind, size in itertools.product(("avg", "max"), (1, 3)):
        add("pooling", of_rank(F, f"adaptive_{kind}_pool{{}}", rank), x, output_size=size)
    if rank > 1:
        pool = of_rank(F, "fractional_max_pool{}", rank)
        add("pooling", pool, x.clone().requires_grad_(), 2, output_size=3, _random_samples=rand(2, 4, rank))

    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    for mode in ("nearest", "nearest-exact", "area", linear, *(["bicubic"] if rank == 2 else [])):
        add("interpolate", F.interpolate, x, mode=mode, size=4)
        add("interpolate", F.interpolate, x, mode=mode, scale_factor=1.5)
        add("interpolate", F.interpolate, x, mode=mode, scale_factor=2)
        if mode in (linear, "bicubic"):
            add("interpolate", F.interpolate, x, mode=mode, size=9, align_corners=True)
        if mode in ("bilinear", "bicubic"):
            add("interpolate", F.interpolate, x, mode=mode, size=3, antialias=True)

    if rank > 1:
        grid = rand(2, *[3] * rank, rank, low=-1.3, high=1.3)
        modes = ("bilinear", "nearest", "bicubic")[: 5 - rank]
        for mode, padding in itertools.product(modes, ("zeros", "border", "reflection")):
            add("sampling", F.grid_sample, x, grid, mode=mode, padding_mode=padding, align_corners=rank == 3)
        add("sampling", F.affine_grid, randn(2, rank, rank + 1), x.shape, align_corners=False)

    add("normalization", of_rank(nn, "BatchNorm{}", rank)(4), x)
    add("normalization", of_rank(nn, "BatchNorm{}", rank)(4).eval(), x)
    add("normalization", of_rank(nn, "InstanceNorm{}", rank)(4, affine=True, track_running_stats=True), x)
    add("normalization", nn.LocalResponseNorm(3), x)
    for mode in ("constant", "reflect", "replicate", "circular"):
        add("padding", F.pad, x, (2, 1) * rank, mode=mode)

x, matrix, sequences = images(2), randn(5, 6), randn(3, 2, 4)
if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
    add("interpolate", F.interpolate, x, mode="lanczos", size=3, antialias=True)
add("convolution", F.conv_tbc, sequences, randn(2, 4, 3), randn(3))
add("convolution", nn.Conv2d(4, 2, 3, dtype=torch.complex64), x * 1j)
add("convolution", lambda x: F.fold(F.unfold(x, 3, padding=1), (7, 6), 3, padding=1), x)

add("normalization", nn.GroupNorm(2, 4), x)
add("normalization", nn.LayerNorm((7, 6)), x)
add("normalization", nn.RMSNorm(6), x)
add("normalization", F.normalize, x)
add("normalization", parametrizations.weight_norm(nn.Linear(6, 3)), x)
add("normalization", parametrizations.spectral_norm(nn.Linear(6, 3)), x)

# ---- Attention ----

heads, causal = [randn(2, 4, 3, 8) for _ in range(3)], torch.ones(3, 3, dtype=torch.bool).triu(1)
padded = torch.tensor([[False, False, False], [False, False, True]])
for options in ({}, {"is_causal": True}, {"attn_mask": ~causal}, {"attn_mask": randn(3, 3)}):
    add("attention", F.scaled_dot_product_attention, *heads, **options)
add("attention", F.scaled_dot_product_attention, heads[0], *(h[:, :2] for h in heads[1:]), enable_gqa=True)
for need_weights in (False, True):
    options = {"need_weights": need_weights, "attn_mask": causal, "key_padding_mask": padded}
    add("attention", nn.MultiheadAttention(4, 2), sequences, sequences, sequences, **options)
add("attention", nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=True), sequences, sequences + 1)

# ---- Recurrent layers ----


def packed(layer, x):
    output, state = layer(rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False))
    return rnn.pad_packed_sequence(output)[0], state


for kind in (nn.RNN, nn.GRU, nn.LSTM):
    add("recurrent", kind(4, 3), sequences)
    add("recurrent", kind(4, 3, bias=False), sequences[:, 0])
    add("recurrent", kind(4, 3, num_layers=2, bidirectional=True, batch_first=True), sequences)
    add("recurrent", packed, kind(4, 3, bidirectional=True), sequences)
    add("recurrent", getattr(nn, f"{kind.__name__}Cell")(4, 3), sequences[0])
add("recurrent", nn.RNN(4, 3, nonlinearity="relu"), sequences, randn(1, 2, 3))
add("recurrent", nn.LSTM(4, 3, proj_size=2), sequences, (randn(1, 2, 2), randn(1, 2, 3)))
add("recurrent", packed, nn.LSTM(4, 3, num_layers=2, proj_size=2), sequences)

# ---- Embeddings ----

tokens = randint(0, 5, 3, 4)
for options in ({}, {"padding_idx": 1}, {"scale_grad_by_freq": True}):
    add("embedding", F.embedding, tokens, matrix, **options)
add("embedding", nn.Embedding(5, 6, max_norm=1.0), tokens)
for mode in ("sum", "mean", "max"):
    add("embedding", F.embedding_bag, tokens, matrix, mode=mode, padding_idx=1)
    add("embedding", F.embedding_bag, tokens.flatten(), matrix, torch.tensor([0, 5, 5]), mode=mode)
add("embedding", F.embedding_bag, tokens, matrix, mode="sum", per_sample_weights=randn(3, 4))
add("embedding", F.one_hot, tokens, 5)

# ---- Losses ----

classes, other, signs = randint(0, 6, 5), randn(5, 6), randn(5, 6).sign()
for reduction in ("none", "mean"):
    loss = functools.partial(add, "loss", reduction=reduction)
    for fn in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss):
        loss(fn, matrix, other)
    loss(F.cross_entropy, matrix, classes, ignore_index=1, label_smoothing=0.1)
    loss(F.cross_entropy, matrix, other.softmax(1))
    loss(F.cross_entropy, x, randint(0, 4, 2, 7, 6))
    loss(F.nll_loss, matrix, classes)
    loss(F.binary_cross_entropy, matrix.sigmoid(), other.sigmoid())
    loss(F.binary_cross_entropy_with_logits, matrix, other.sigmoid())
    add("loss", F.kl_div, matrix, other, log_target=True, reduction=reduction.replace("mean", "batchmean"))
    loss(F.gaussian_nll_loss, matrix, other, other.exp())
    loss(F.soft_margin_loss, matrix.clone().requires_grad_(), signs)
    loss(F.hinge_embedding_loss, matrix, signs)
    loss(F.margin_ranking_loss, matrix, other, signs)
    loss(F.cosine_embedding_loss, matrix, other, signs[:, 0])
    loss(F.triplet_margin_loss, matrix, other, signs)
    loss(F.multi_margin_loss, matrix, classes)
    loss(F.multilabel_soft_margin_loss, matrix, signs.relu())

# ---- Indexing ----

rows, everywhere, mask = torch.tensor([4, 0, 2]), torch.stack([torch.randperm(6)] * 5), other > 0


def assign(x, index, value):
    x[index] = value
    return x


add("indexing", torch.Tensor.__getitem__, matrix, rows)
add("indexing", torch.Tensor.__getitem__, x, (..., rows[:, None], rows))
add("indexing", assign, matrix, rows, other[:3])
add("indexing", assign, matrix, (slice(1, 3), rows), 2.0)
add("indexing", assign, matrix, mask, 2.0)
add("indexing", assign, matrix, (slice(None), mask[0]), 2.0)
add("indexing", assign, matrix, (mask[:, 0], 1), 2.0)
add("indexing", torch.index_put, matrix, (rows, rows), randn(3), accumulate=True)
add("indexing", torch.index_select, matrix, 1, rows)
add("indexing", torch.index_add, matrix, 0, rows, other[:3])
add("indexing", torch.index_copy, matrix, 0, rows, other[:3])
add("indexing", torch.index_fill, matrix, 0, rows, 2.0)
add("indexing", torch.masked_fill, matrix, mask, 2.0)
add("indexing", torch.masked_scatter, matrix, mask, other)
add("indexing", torch.take, matrix, rows)
add("indexing", torch.take_along_dim, matrix, everywhere, 1)
add("indexing", torch.gather, matrix, 1, everywhere)
add("indexing", torch.scatter, matrix, 1, everywhere, other)
add("indexing", torch.scatter, matrix, 1, everywhere[:, :2], 2.0)
add("indexing", torch.scatter_add, matrix, 1, everywhere // 2, other)
for reduce in ("sum", "prod", "mean", "amax", "amin"):
    add(
        "indexing", torch.scatter_reduce, matrix, 1, everywhere // 2, other, reduce=reduce, include_self=False
    )

# ---- Along a dimension ----

for fn in (torch.sort, torch.argsort, torch.median):
    add("sorting", fn, matrix, 1)
add("sorting", torch.sort, matrix, descending=True, stable=True)
add("sorting", torch.topk, matrix, 3)
add("sorting", torch.topk, matrix, 2, dim=0, largest=False)
add("sorting", torch.kthvalue, matrix, 2)
for fn in (torch.cumsum, torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp):
    add("cumulative", fn, matrix, 1)
add("cumulative", torch.cumprod, matrix.relu(), 1)

for prefix, suffix in itertools.product(("", "i", "r", "ir", "h", "ih"), ("", "2", "n")):
    add("fft", getattr(torch.fft, f"{prefix}fft{suffix}"), x[0])
add("fft", torch.stft, randn(32), 8, window=torch.hann_window(8), return_complex=True)

square = matrix @ matrix.T + torch.eye(5)
add("solve", torch.linalg.cholesky, square)
add("solve", torch.linalg.cholesky_ex, square, upper=True)
add("solve", torch.cholesky_solve, other, square.tril())
add("solve", torch.cholesky_inverse, square.tril())
add("solve", torch.linalg.solve_triangular, square, other, upper=True)


@pytest.fixture(scope="module", autouse=True)
def _run_pending_checks():
    yield
    torch_xla.sync(wait=True)


@pytest.mark.parametrize(("fn", "args", "kwargs"), CALLS.values(), ids=CALLS)
def test_is_recorded(fn, args, kwargs):
    """Nothing is read, so most of these compile nothing."""
    with no_fallback():
        run_on("xla", fn, args, kwargs, grad=True)


@pytest.mark.parametrize(
    ("fn", "args", "kwargs"),
    [
        pytest.param(*call, id=name, marks=() if name == "recurrent packed #4" else pytest.mark.slow)
        for name, call in CALLS.items()
    ],
)
def test_matches_cpu(fn, args, kwargs):
    assert_matches_cpu(fn, *args, **kwargs, rtol=1e-4, atol=1e-4, strides=False)
