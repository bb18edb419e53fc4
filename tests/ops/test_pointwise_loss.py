import functools

import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, rand, randn

REGRESSION = [
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    functools.partial(F.smooth_l1_loss, beta=0.3),
    functools.partial(F.huber_loss, delta=0.6),
    F.soft_margin_loss,
]


def with_each_reduction(losses):
    return [functools.partial(loss, reduction=how) for loss in losses for how in ("none", "mean", "sum")]


@pytest.mark.parametrize("shape", [(4, 5), (), (0, 3)], ids=str)
def test_regression(shape):
    assert_each_matches_cpu(with_each_reduction(REGRESSION), randn(*shape).requires_grad_(), randn(*shape))


def test_target_gradients_and_layout():
    assert_each_matches_cpu(with_each_reduction(REGRESSION[:5]), randn(4, 5).t(), randn(4, 5).t())


def test_binary_cross_entropy():
    losses = [
        lambda x, y, _, reduction: F.binary_cross_entropy(x, y, reduction=reduction),
        F.binary_cross_entropy,
        lambda x, y, w, reduction: F.binary_cross_entropy_with_logits(
            x * 9, y, w, reduction=reduction, pos_weight=w
        ),
    ]
    operands = rand(4, 5).requires_grad_(), rand(4, 5).requires_grad_(), rand(5)
    assert_each_matches_cpu(with_each_reduction(losses), *operands)


def test_binary_cross_entropy_is_finite_at_certainty():
    x, y = torch.tensor([0.0, 0, 1, 1], requires_grad=True), torch.tensor([0.0, 1, 0, 1])
    assert_matches_cpu(F.binary_cross_entropy, x, y, reduction="none")


def test_multi_margin():
    losses = [
        lambda x, y, _, reduction: F.multi_margin_loss(x, y, reduction=reduction),
        lambda x, y, w, reduction: F.multi_margin_loss(x, y, 2, 0.4, w, reduction=reduction),
        lambda x, y, _, reduction: F.multi_margin_loss(x[0], y[0], reduction=reduction),
    ]
    operands = randn(3, 5).requires_grad_(), torch.tensor([4, 0, 2]), rand(5)
    assert_each_matches_cpu(with_each_reduction(losses), *operands)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (F.binary_cross_entropy, 1.5, "from 0 to 1"),
        (F.binary_cross_entropy, torch.nan, "from 0 to 1"),
        (functools.partial(F.huber_loss, delta=0), 1.0, "delta must be positive"),
        (functools.partial(F.smooth_l1_loss, beta=-1), 1.0, "beta must not be negative"),
    ],
)
def test_errors(function, x, message):
    assert message in str(assert_same_error(function, torch.tensor([x]), rand(1)))
