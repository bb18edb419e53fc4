"""Optimizers do not import Dynamo, and are torch's own again once something else has."""

import pytest
from support.programs import run_python

pytestmark = pytest.mark.backends("executor")

PROGRAM = """
import sys, torch

optimizers = [getattr(torch.optim, name) for name in torch.optim.__all__ if name != "Optimizer"]
optimizers = [x for x in optimizers if isinstance(x, type) and x is not torch.optim.SparseAdam]
steps = {optimizer.step: optimizer.step.__code__ for optimizer in optimizers}

import torch_xla
from lazuli.patches.optimizer_startup import SUBMODULES

def train(kind, device):
    weight = torch.linspace(-1, 2, 6, device=device).view(2, 3).clone().requires_grad_()
    optimizer = kind([weight], lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def loss():
        optimizer.zero_grad()
        value = weight.square().sum()
        value.backward()
        return value

    for _ in range(2):
        optimizer.step(loss)
        schedule.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.is_grad_enabled()
    return weight.detach().cpu()

def differentiate_an_update():
    start = torch.tensor(3.0, requires_grad=True)
    weight = start.clone()
    weight.grad = start * 2
    with torch.no_grad():
        torch.optim.SGD([{"params": [weight]}], lr=0.25, differentiable=True).step()
        assert not torch.is_grad_enabled()
    return torch.autograd.grad(weight, start)[0]

def results():
    on_cpu = [train(kind, "cpu") for kind in optimizers]
    return [*on_cpu, train(torch.optim.Adam, "xla"), differentiate_an_update()]

without = results()
weight = torch.ones(2, requires_grad=True)
early = torch.optim.SGD([weight], lr=0.5)
assert "torch._dynamo" not in sys.modules and without[-1] == 0.5
assert "sympy" not in sys.modules

loaded = set(sys.modules)
assert torch._functorch.config.activation_memory_budget == 1
assert torch.distributed.nn.all_gather and not hasattr(torch.distributed, "absent")
import torch._dynamo

# Each public module that Dynamo's import makes reachable. The top package loads its children on demand.
for package, _, name in (path.rpartition(".") for path in set(sys.modules) - loaded):
    if package in loaded and package.startswith("torch.") and "._" not in f"{package}.{name}":
        assert name in SUBMODULES.get(package, ()), (package, name)

assert all(step.__code__ is code for step, code in steps.items())
torch.testing.assert_close(without, results(), rtol=0, atol=0)

graphs = []

@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
def update():
    early.step()
    early.zero_grad()

weight.grad = torch.ones(2)
update()
assert graphs and weight.tolist() == [0.5, 0.5] and weight.grad is None
assert torch.optim.Optimizer.zero_grad.__wrapped__.__dynamo_disable._torchdynamo_disable
"""


def test_optimizers_give_the_same_results_before_dynamo_is_loaded_and_compile_afterwards():
    run_python(PROGRAM)
