"""What the CPU's passes make of a few programs, so that a refactor shows whether it changes a schedule."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.golden import assert_matches_golden

import lazuli.runtime

pytestmark = pytest.mark.backends("executor")


def residual_block(new):
    images, statistics = new(2, 8, 12, 12), [new(8) for _ in range(4)]
    return [(F.batch_norm(F.conv2d(images, new(8, 8, 3, 3), padding=1), *statistics) + images).relu()]


def residual_block_in_training(new):
    images, statistics = new(2, 8, 12, 12), [new(8) for _ in range(4)]
    result = F.batch_norm(F.conv2d(images, new(8, 8, 3, 3), padding=1), *statistics, training=True).relu()
    return [result, *statistics[:2]]


def linear_update(new):
    parameters = [new(48, 64).requires_grad_(), new(48).requires_grad_()]
    loss = F.linear(new(32, 64), *parameters).relu().square().mean()
    gradients = torch.autograd.grad(loss, parameters)
    return [
        loss.detach(),
        *(p.detach().sub_(g, alpha=0.1) for p, g in zip(parameters, gradients, strict=True)),
    ]


def elementwise_chain(new):
    x, gate = new(40, 100), new(100, 40).t().sigmoid()
    mixed = gate * x.tanh() + (1 - gate) * new(100)
    return [mixed, torch.where(mixed > x, mixed, x * 0.5).bfloat16()]


def attention(new):
    q, k, v = new(2, 20, 3, 4, 16).permute(2, 0, 3, 1, 4)
    return [F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)]


@pytest.mark.parametrize(
    "program", [residual_block, residual_block_in_training, linear_update, elementwise_chain, attention]
)
def test_schedule(program):
    text = lazuli.runtime.stablehlo(program(lambda *shape: torch.zeros(shape).to("xla")), tuned=True)
    assert_matches_golden(text, Path(__file__).with_name("golden") / f"{program.__name__}.txt")
