"""Large programs of fusions and sums, and of float64 operators, which run a strip of rows at a time."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import randn

import lazuli.runtime
import torch_xla

pytestmark = pytest.mark.backends("executor")


def calls(results):
    return lazuli.runtime.stablehlo(list(results), tuned=True).count("lazuli_chain(")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 101, 300), (131, 1024)])
def test_the_gradient_of_rms_norm(shape, dtype):
    def gradients(x, weight, grad):
        inputs = [x.requires_grad_(), weight.requires_grad_()]
        return torch.autograd.grad(x + F.rms_norm(x, weight.shape, weight, 1e-3), inputs, grad)

    args = [randn(*shape).to(dtype), randn(shape[-1]).to(dtype), randn(*shape).to(dtype)]
    actual = gradients(*(x.to("xla") for x in args))
    assert 1 <= calls(actual) <= 2
    torch_xla.sync()
    for ours, exact in zip(actual, gradients(*(x.double() for x in args)), strict=True):
        assert (ours.cpu() - exact).abs().max() <= 4 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_in_float64(form):
    x = randn(70_001).double() * 3
    x[:3] = torch.tensor([torch.nan, 1e300, -1e300], dtype=torch.float64)
    y = F.gelu(x.to("xla"), approximate=form)
    assert calls([y]) == 1
    torch.testing.assert_close(y.cpu(), F.gelu(x, approximate=form), rtol=1e-15, atol=2e-15, equal_nan=True)


# Whole numbers stay exact in any order. The matrices are square, so a transposed read is not by rows.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.maximum(y) - 1,
    lambda x, y: torch.where(x > y, x, -y),
    lambda x, y: x - y.t(),
    lambda x, y: x + y[:1],
    lambda x, y: x + y[:, 2:3],
    lambda x, y: x - y.amax(1, keepdim=True),
    lambda x, y: x - y.amax(1),
    lambda x, y: x + (y + 1).sum(1, keepdim=True).clamp(-9, 9),
    lambda x, y: x + (y - 1).sum(0).clamp(-9, 9),
    lambda x, y: (x.reshape(-1, 4, 80) - y.reshape(-1, 4, 80).amax(2, keepdim=True)).view_as(x),
    lambda x, y: (x.reshape(2, -1, 320) + (y * 2).reshape(2, -1, 320)[1]).view_as(x),
    lambda x, y: x.add_(y.abs().sum(1, keepdim=True).clamp(max=5)),
    lambda x, y: x.clamp_(-50, 50),
]


def run_program(seed, values):
    rng = random.Random(seed)
    sums = []
    for _ in range(rng.randint(3, 10)):
        values.append(rng.choice(STEPS)(rng.choice(values[-2:]), rng.choice(values[-4:])))
        if rng.random() < 0.2:
            sums.append(values[-1].sum(0))
    return [values[-1], *rng.sample(values, 2), *sums]


def test_random_programs(request):
    chained = 0
    for seed in range(request.config.getoption("--programs")):
        dtype = (torch.float32, torch.float32, torch.float64, torch.int64)[seed % 4]
        inputs = [torch.randint(-4, 5, (320, 320)).to(dtype) for _ in range(2)]
        actual = run_program(seed, [x.to("xla") for x in inputs])
        chained += calls(actual) > 0
        torch_xla.sync()
        for ours, expected in zip(actual, run_program(seed, inputs), strict=True):
            assert torch.equal(ours.cpu(), expected), f"seed {seed}"
    assert 2 * chained > seed
