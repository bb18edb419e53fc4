"""Kinds of fault that users of PyTorch/XLA reported, each with its neighbours.

A scenario takes a device, and what it returns on "xla" must be what it returns on the CPU.
"""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_close, count_compiles, randn, same_as_cpu
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm


def values(device, *shape):
    return randn(*shape, seed=1).to(device)


def step():
    torch_xla.sync(wait=True)


# ---- https://github.com/pytorch/xla/issues/3392: `.data` and views ----


@same_as_cpu
@pytest.mark.parametrize("between", [step, lambda: None], ids=["steps", "one step"])
def test_rebinding_data_leaves_old_views_behind(device, between):
    owner = values(device, 3, 4)
    flat = owner.flatten()
    owner.data.mul_(3)
    between()
    after_write = flat.clone()
    owner.data = owner.data.neg()
    between()
    owner.add_(7)
    return after_write, flat, owner


@same_as_cpu
def test_rebinding_data_shares_with_the_new_value(device):
    weight, flat = nn.Parameter(values(device, 5)), values(device, 12)
    weight.data = flat[3:9].view(2, 3)
    step()
    flat.mul_(2)
    weight.data[1].zero_()
    return weight, flat


# ---- https://github.com/pytorch/xla/issues/3291: an alias is lost at a step ----


@same_as_cpu
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t()[1],
        lambda x: x.diagonal(),
        lambda x: x.view(-1)[1::3],
        lambda x: x.detach()[:, 2],
        lambda x: x.unbind(1)[0],
    ],
)
def test_view_survives_steps(device, view):
    grid = values(device, 4, 3)
    part = view(grid)
    step()
    part[2] = 50.0
    step()
    grid[0].fill_(-9.0)
    return grid, part


@same_as_cpu
def test_views_outlive_their_base(device):
    grid = values(device, 4, 3) * 2
    row, column = grid[1], grid[:, 1]
    del grid
    step()
    row.add_(1)
    step()
    return row, column


# ---- https://github.com/pytorch/xla/issues/2238: overlapping strides ----


@same_as_cpu
@pytest.mark.parametrize(
    "frame",
    [
        lambda x: x.as_strided((3, 5), (2, 1)),
        lambda x: x.as_strided((3, 5), (0, 1), 4),
        lambda x: x[1:].as_strided((3, 5), (1, 1)),
        lambda x: x.unfold(0, 5, 2),
    ],
)
def test_overlapping_windows_have_gradients(device, frame):
    samples = values(device, 9).requires_grad_()
    frames = frame(samples)
    (frames * values(device, 3, 5)).sum().backward()
    return frames, samples.grad


# ---- https://github.com/pytorch/xla/issues/8422: saving donates a buffer that is still needed ----


def _through_file(save):
    def round_trip(tensor):
        file = io.BytesIO()
        save({"weight": tensor}, file)
        file.seek(0)
        return torch.load(file, weights_only=False)["weight"]

    return round_trip


@same_as_cpu
@pytest.mark.parametrize(
    "snapshot",
    [
        _through_file(xm.save),
        _through_file(torch.save),
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        copy.deepcopy,
        torch.Tensor.tolist,
    ],
    ids=["xm.save", "torch.save", "pickle", "deepcopy", "tolist"],
)
def test_snapshot_with_a_pending_reader(device, snapshot):
    weight = values(device, 5)
    step()
    pending = weight * 4
    weight.sub_(2)
    saved = snapshot(weight)
    weight.mul_(3)
    step()
    return pending, weight, saved


# ---- https://github.com/pytorch/xla/issues/8499: a cached scalar is overwritten ----


@same_as_cpu
@pytest.mark.parametrize(
    "make",
    [
        lambda device: torch.tensor(6.5, device=device),
        lambda device: torch.full((), 6.5, device=device),
        lambda device: torch.empty((), device=device).copy_(torch.tensor(6.5)),
        lambda device: torch.ones((), device=device),
    ],
)
def test_equal_scalars_are_independent(device, make):
    seen = []
    for factor in (2.0, 3.0, 6.5, 6.5):
        counter, twin = make(device), make(device)
        step()
        counter.mul_(factor)
        step()
        seen += [counter.item(), twin.item()]
    return seen


@same_as_cpu
def test_scalars_that_were_equal_may_part(device):
    x = values(device, 3)
    return [(x * scale + shift).cpu() for scale, shift in ((2.0, 2.0), (2.0, 3.0), (3.0, 2.0), (0.0, 1.0))]


@same_as_cpu
def test_clones_of_one_buffer_are_independent(device):
    original = values(device, 4)
    first, second = original.clone(), original.clone()
    for _ in range(3):
        step()
        first.add_(1)
    return original, first, second


@same_as_cpu
def test_host_memory_may_change_after_it_is_copied(device):
    host, factor = torch.ones(4), torch.tensor(2.0)
    result = host.to(device, copy=True) * factor
    host.zero_()
    factor.zero_()
    result.to("cpu", copy=True).zero_()
    return result


# ---- https://github.com/pytorch/xla/issues/7042: tied weights come apart ----


@same_as_cpu
@pytest.mark.parametrize(
    "move",
    [
        lambda net, device: net.to(device),
        lambda net, device: net.to(device).double(),
        lambda net, device: net.to(device).cpu().to(device),
    ],
)
def test_tied_weights_and_an_earlier_optimizer_survive_a_move(device, move):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7, bias=False))
    net[1].weight = net[0].weight
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    move(net, device)
    net(torch.tensor([4, 0, 4], device=device)).square().mean().backward()
    optimizer.step()
    twin = copy.deepcopy(net)
    ties = [model[0].weight is model[1].weight for model in (net, twin)]
    return ties, list(net.parameters()), net[0].weight.grad


# ---- https://github.com/pytorch/xla/issues/2092: torch.manual_seed does not reach the device ----


@pytest.mark.parametrize("seed_with", [torch.manual_seed, torch_xla.manual_seed])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(32, device="xla"),
        lambda: torch.randint(100, (32,), device="xla"),
        lambda: F.dropout(torch.ones(64, device="xla")),
    ],
)
def test_seed_replays(seed_with, draw):
    def two_draws(seed, between=lambda: None):
        seed_with(seed)
        first = draw()
        between()
        return torch.stack([first, draw()]).cpu()

    draws = two_draws(19)
    assert not torch.equal(draws[0], draws[1])
    assert not torch.equal(draws, two_draws(20))
    assert torch.equal(draws, two_draws(19))
    assert torch.equal(draws, two_draws(19, between=step))


# ---- https://github.com/pytorch/xla/issues/1929: a Python scalar widens bfloat16 ----


@same_as_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scalar", [0.25, 3, torch.tensor(0.25, dtype=torch.float64)])
def test_scalar_keeps_a_narrow_dtype(device, dtype, scalar):
    leaf = torch.tensor([1.0, -2.0, 6.0], dtype=dtype, device=device, requires_grad=True)
    hidden = leaf + leaf
    hidden.mul_(scalar).add_(scalar)
    hidden.sum().backward()
    return hidden, hidden / scalar, leaf.grad


# ---- https://github.com/pytorch/xla/issues/2553: -inf logits poison the loss ----


@same_as_cpu
@pytest.mark.parametrize(
    "loss_of",
    [
        F.cross_entropy,
        lambda scores, labels: F.cross_entropy(scores, labels, ignore_index=2),
        lambda scores, labels: F.cross_entropy(
            scores, labels, values(scores.device, 6).abs(), reduction="sum"
        ),
        lambda scores, labels: scores.softmax(1).square().sum(),
        lambda scores, labels: scores.logsumexp(1).sum(),
    ],
)
def test_banned_classes_leave_the_loss_finite(device, loss_of):
    scores = values(device, 3, 6)
    scores[:, 1::3] = -torch.inf
    loss = loss_of(scores.requires_grad_(), torch.tensor([5, 2, 3], device=device))
    loss.backward()
    assert loss.isfinite()
    return loss, scores.grad


# ---- https://github.com/pytorch/xla/issues/2502: a loop with no step marker keeps compiling ----


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: bool(x[0] > 0)])
def test_loop_without_a_marker_stops_compiling(read):
    def iterations(device):
        state, mix = values(device, 4), values(device, 4, 4)
        while True:
            state = torch.tanh(mix @ state * 0.4 + 0.1)
            yield read(state)

    on_xla, on_cpu = iterations("xla"), iterations("cpu")
    trace = [next(on_xla) for _ in range(4)]
    with count_compiles() as compiles:
        trace += [next(on_xla) for _ in range(12)]
    assert compiles.count == 0
    assert_close(trace, [next(on_cpu) for _ in range(16)])
