"""A step that fails leaves the user's tensors as the CPU would, whose error comes at once."""

import contextlib
import copy
import io
import resource
import threading

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla

on_both = pytest.mark.backends("executor", "xla")
on_executor = pytest.mark.backends("executor")

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01),
}


@contextlib.contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def train(net, optimizer, batches, device, reads_first=False):
    """Skips the batches that raise. Returns how many did, and what would be saved."""
    net = copy.deepcopy(net).to(device)
    optimizer, refused = OPTIMIZERS[optimizer](net.parameters()), 0
    for x, labels in batches:
        try:
            optimizer.zero_grad()
            loss = F.cross_entropy(net(x.to(device)), labels.to(device))
            if reads_first:
                loss.item()
            loss.backward()
            optimizer.step()
            if not reads_first:
                loss.item()
        except (IndexError, RuntimeError):
            refused += 1
    saved = io.BytesIO()
    torch.save((net.state_dict(), optimizer.state_dict()["state"]), saved)
    return refused, torch.load(io.BytesIO(saved.getvalue()), map_location="cpu")


def batches_of(kinds):
    """A label of 3 is out of range."""
    return [(torch.randn(6, 4), torch.tensor([0, 1, 2, 0, 1, 3 if kind == "x" else 2])) for kind in kinds]


@on_both
@pytest.mark.parametrize(
    ("optimizer", "kinds", "reads_first"),
    [
        ("sgd", "..x.", False),
        ("sgd", ".x.", True),
        ("momentum", "x..", False),
        ("adam", "x.x.", False),
        ("adam", "..xx", False),
        ("fused", "x.x.", False),
        ("rmsprop", ".x.", False),
    ],
)
def test_training_goes_on_past_a_refused_batch_as_on_the_cpu(optimizer, kinds, reads_first):
    net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    batches = batches_of(kinds)
    expected = train(net, optimizer, batches, "cpu", reads_first)
    assert expected[0] == kinds.count("x")
    torch.testing.assert_close(
        train(net, optimizer, batches, "xla", reads_first), expected, rtol=1e-4, atol=1e-5
    )


@on_both
def test_writes_before_a_failed_check_stay_and_those_after_it_are_undone():
    table, cache = torch.arange(4.0).to("xla"), torch.zeros(3, 2).to("xla")
    table += 1
    before = table * 2
    bad = table[torch.tensor([4]).to("xla")]
    table += 10
    cache[1] = table[:2]
    cache[:, 0] = table[:3]
    cache.index_add_(0, torch.tensor([2]).to("xla"), table[None, 2:])
    after = table * 3
    with pytest.raises(IndexError, match="index out of range"):
        before.cpu()
    assert (table.tolist(), before.tolist(), cache.tolist()) == ([1, 2, 3, 4], [2, 4, 6, 8], [[0, 0]] * 3)
    for result in (bad, after):
        with pytest.raises(IndexError, match="index out of range"):
            result.cpu()
    assert after.copy_(table).tolist() == [1, 2, 3, 4]


@on_both
def test_an_update_by_a_bad_index_changes_nothing():
    counts = torch.ones(3).to("xla")
    counts.index_add_(0, torch.tensor([0, 3]).to("xla"), torch.ones(2).to("xla"))
    with pytest.raises(IndexError):
        counts.cpu()
    assert counts.tolist() == [1, 1, 1]


@on_both
def test_an_error_goes_to_its_own_thread_and_to_whoever_reads_what_depends_on_it():
    table, shared, errors = torch.arange(4.0).to("xla"), {}, []
    recorded, judged = threading.Event(), threading.Event()

    def record_a_bad_index():
        shared["bad"] = table[torch.tensor([9]).to("xla")]
        recorded.set()
        judged.wait(60)
        try:
            torch_xla.sync(wait=True)
        except IndexError as error:
            errors.append(error)

    thread = threading.Thread(target=record_a_bad_index)
    thread.start()
    recorded.wait(60)
    good = table[torch.tensor([2]).to("xla")]
    table += 1
    dependent = shared["bad"] + 1
    torch_xla.sync(wait=True)
    assert (good.item(), table.tolist()) == (2, [1, 2, 3, 4])
    judged.set()
    thread.join()
    assert len(errors) == 1
    with pytest.raises(IndexError):
        dependent.item()


@on_both
def test_the_error_of_a_thread_that_has_ended_reaches_the_reader_of_its_update():
    counts = torch.ones(3).to("xla")
    thread = threading.Thread(target=lambda: counts.index_fill_(0, torch.tensor([3]).to("xla"), 5))
    thread.start()
    thread.join()
    with pytest.raises(IndexError):
        counts.cpu()
    assert counts.tolist() == [1, 1, 1]


@on_executor
def test_a_cap_does_not_let_an_iteration_go_on_from_a_failed_check():
    weight = torch.ones(2).to("xla")
    weight[torch.tensor([2]).to("xla")]
    with pytest.raises(IndexError):
        for _ in range(20):
            weight += torch.ones(2**21).to("xla")[:2]
    assert weight.tolist() == [1, 1]


def too_large(x):
    """One number, by way of a temporary that no machine has room for."""
    column = x.flatten()[:1].expand(2**22, 2).contiguous()
    return (column @ column.t()).cumsum(0).amax()


class Greedy(nn.Module):
    """Runs out of memory on a batch of 7."""

    def forward(self, x):
        return x * too_large(x) if len(x) == 7 else x


@on_both
@pytest.mark.parametrize(
    ("optimizer", "kinds", "reads_first"),
    [("sgd", ".x.", False), ("adam", "..x.", False), ("momentum", "x..", False)],
)
def test_training_goes_on_past_a_batch_that_is_too_large(optimizer, kinds, reads_first):
    net = nn.Sequential(nn.Linear(4, 8), Greedy(), nn.Tanh(), nn.Linear(8, 3))
    batches = [(torch.randn(size := 7 if kind == "x" else 6, 4), torch.arange(size) % 3) for kind in kinds]
    expected = train(net, optimizer, batches, "cpu", reads_first)
    assert expected[0] == 1
    torch.testing.assert_close(
        train(net, optimizer, batches, "xla", reads_first), expected, rtol=1e-4, atol=1e-5
    )


@on_executor
def test_lack_of_memory_keeps_the_earlier_work_that_the_step_built_on():
    with torch.device("xla"):
        net = nn.Linear(4, 3)
    bystander, counter = net.bias * 2, torch.zeros(2).to("xla")
    loss = too_large(net(torch.ones(4).to("xla")))
    counter += 1
    with pytest.raises(torch.OutOfMemoryError, match="undone"):
        loss.item()
    assert counter.tolist() == [0, 0]
    assert net.weight.count_nonzero() == 12
    assert torch.equal(bystander.cpu(), net.bias.cpu() * 2)


@on_executor
def test_an_undone_update_comes_back_in_any_layout():
    values = torch.arange(24.0).view(2, 3, 4)
    permuted, flat, shared = values.to("xla").permute(2, 0, 1), values.flatten().to("xla"), values.to("xla")
    twin, filled = shared.clone(), torch.full((3,), 7.0, device="xla")
    torch_xla.sync()
    factor = too_large(flat)
    for tensor in (permuted, flat[2:6], flat[10::2], shared, filled):
        tensor.mul_(factor)
    twin.copy_(shared)
    copied = shared.clone()
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync(wait=True)
    found = [tensor.cpu() for tensor in (permuted, flat, shared, twin, filled)]
    torch.testing.assert_close(
        found, [values.permute(2, 0, 1), values.flatten(), values, values, torch.full((3,), 7.0)]
    )
    with pytest.raises(torch.OutOfMemoryError):
        copied.cpu()


@on_executor
def test_a_limit_on_the_address_space_raises_and_loses_nothing():
    weight = torch.ones(4, 1024).to("xla")
    (weight * 2).cpu()
    with little_memory():
        weight += (torch.ones(2**19, 4).to("xla") @ weight).amax()
        with pytest.raises(torch.OutOfMemoryError):
            weight.cpu()
    assert (weight.cpu() == 1).all()
