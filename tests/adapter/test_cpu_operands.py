"""CPU tensors beside xla ones, as PyTorch/XLA takes them."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_close, assert_matches_cpu, no_fallback, randn, same_as_cpu
from torch import nn

HOST, ROWS, MASK = randn(3, 3), torch.tensor([2, 0, 1]), torch.eye(3, dtype=torch.bool)

CALLS = {
    "arithmetic": lambda x: [x + HOST, HOST - x, HOST * x, HOST / x, HOST.abs() ** x, x.addcmul(HOST, HOST)],
    "broadcasts": lambda x: [x[0, 0] + HOST, HOST.t() + x[0], x * HOST[0].expand(3, 3), x[:0] + HOST[:0]],
    "promotes": lambda x: [x + HOST.double(), ROWS * x, x.half() * HOST, x + HOST.cfloat().conj()],
    "in place": lambda x: [x.mul_(HOST), x[0].add_(HOST[1]), x.masked_fill_(MASK, 2)],
    "compares": lambda x: [x == HOST, HOST.lt(x), (x > 0) & MASK, x.maximum(HOST), torch.equal(x, HOST)],
    "where": lambda x: [x.where(MASK, HOST), HOST.where(x > 0, HOST.t()), x.clamp(min=HOST)],
    "joins": lambda x: [torch.cat([torch.empty(0), x, HOST]), torch.stack([HOST[0, 0], x[0, 0]])],
    "indices": lambda x: [x.index_select(1, ROWS), x.gather(0, ROWS[None]), x.index_put((ROWS,), HOST)],
    "losses": lambda x: [
        F.mse_loss(x, HOST),
        F.cross_entropy(x, ROWS, HOST[0].abs()),
        F.l1_loss(x, HOST),
    ],
    "bias": lambda x: [F.linear(x[None], x, HOST[0]), F.scaled_dot_product_attention(*[x[None]] * 3, HOST)],
    "lists": lambda x: torch._foreach_add([x, x], [HOST, HOST]),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operand_is_uploaded(name):
    assert_matches_cpu(CALLS[name], randn(3, 3))


def test_out_may_be_on_the_device():
    assert_matches_cpu(lambda x, out: torch.add(HOST, x, out=out), randn(3), out=torch.empty(0))
    assert_matches_cpu(lambda out: torch.sin(HOST, out=out), out=torch.empty(3, 3))


@pytest.mark.backends("executor", "xla")
def test_the_operand_may_change_after_the_call():
    x, host = torch.zeros(100_000, device="xla"), torch.ones(100_000)
    with no_fallback():
        for _ in range(3):
            x += host
            host.mul_(10)
    assert x.cpu().unique().tolist() == [111]


@same_as_cpu
def test_a_written_tensor_stays_on_the_cpu(device):
    x, target, out, total = randn(3, 3, seed=0).to(device), HOST.clone(), torch.empty(0), torch.tensor(1.0)
    view = target[1]
    assert view.add_(x[0]) is view and torch.mm(x, x, out=out) is out
    total += x.sum()
    target[ROWS[:1]] = x[:1]
    assert target.is_cpu and out.is_cpu and total.is_cpu
    return target, out, total


@same_as_cpu
def test_statistics_on_the_cpu_are_updated(device):
    norm = nn.BatchNorm1d(3, affine=False)
    return norm(HOST.to(device)), norm.running_mean, norm.running_var


def test_a_gradient_for_the_cpu_is_refused_unless_it_is_one_number():
    x, host = HOST.to("xla"), HOST.clone().requires_grad_()
    (x * host[0, 0]).sum().backward()
    assert_close(host.grad[0, 0], HOST.sum())
    with pytest.raises(RuntimeError, match="expected device cpu but got xla"):
        (x * host).sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        nn.Linear(3, 3),
        nn.Conv1d(3, 3, 1),
        nn.LSTM(3, 3),
        lambda x: nn.Embedding(3, 3)(x.long()),
        lambda x: HOST @ x,
        lambda x: HOST[x.long()],
    ],
)
def test_a_model_that_was_left_on_the_cpu_is_refused(call):
    with pytest.raises(RuntimeError, match=r"same device"):
        call(torch.zeros(3, 3, device="xla"))
