"""Loops with no marker settle on a fixed set of programs, and loops with markers are left alone."""

import copy

import pytest
import torch
from memory import resident_mib
from support.harness import count_compiles, no_fallback, randn
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from lazuli import runtime


@pytest.fixture(autouse=True)
def _start_with_nothing_pending():
    torch_xla.sync(wait=True)


def capped():
    return met.counter_value("CappedStep") or 0


class Training:
    """Each method is one iteration of a kind of loop."""

    def __init__(self, models, device):
        self.first, self.second = self.models = copy.deepcopy(models).to(device)
        self.optimizer = torch.optim.SGD(self.first.parameters(), 0.01, momentum=0.5)
        self.other_optimizer = torch.optim.SGD(self.second.parameters(), 0.01)
        self.device, self.total = device, torch.zeros((), device=device)

    def loss(self, index):
        batch = torch.linspace(-1, index % 7, 12).view(4, 3)
        return self.second(self.first(batch.to(self.device)).tanh()).square().mean()

    def plain(self, index, look=lambda loss: None):
        self.models.zero_grad()
        loss = self.loss(index)
        loss.backward()
        look(loss)
        self.optimizer.step()
        self.total += loss.detach()

    def reading_before_the_update(self, index):
        self.plain(index, torch.Tensor.item)

    def reading_now_and_then(self, index):
        self.plain(index)
        if index % 4 == 3:
            self.total.item()

    def accumulating(self, index):
        self.loss(index).backward()
        if index % 4 == 3:
            self.optimizer.step()
            self.models.zero_grad()

    def two_optimizers(self, index):
        self.plain(index)
        self.models.zero_grad()
        (-self.loss(index + 1)).backward()
        self.other_optimizer.step()


KINDS = ["plain", "reading_before_the_update", "reading_now_and_then", "accumulating", "two_optimizers"]


def make_models():
    return nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 2)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_loop_with_no_marker_settles(kind):
    models = make_models()
    expected, actual = Training(models, "cpu"), Training(models, "xla")
    compiles, steps, caps = [], [], capped()
    for start in range(0, 48, 16):
        before = runtime.step_count()
        with count_compiles() as counted, no_fallback():
            for index in range(start, start + 16):
                getattr(expected, kind)(index), getattr(actual, kind)(index)
        compiles.append(counted.count), steps.append(runtime.step_count() - before)
    assert compiles[0] <= 5 and compiles[1:] == [0, 0]
    assert steps[1] == steps[2] >= (4 if kind == "accumulating" else 16) and capped() == caps
    torch.testing.assert_close(actual.models.cpu().state_dict(), expected.models.state_dict())


@pytest.mark.parametrize("kind", ["plain", "accumulating", "two_optimizers"])
def test_a_loop_with_markers_gets_no_other_cut(kind):
    training, before = Training(make_models(), "xla"), runtime.step_count()
    for index in range(12):
        getattr(training, kind)(index)
        torch_xla.sync()
    assert runtime.step_count() == before + 12


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_with_no_marker_has_flat_memory(kind):
    iterate, resident = getattr(Training(make_models(), "xla"), kind), []
    for _ in range(3):
        for index in range(4000):
            iterate(index)
        resident.append(resident_mib())
    assert resident[2] - resident[1] < 1, resident


def test_inference_that_keeps_its_results_is_cut_between_turns():
    model, batches = nn.Linear(3, 2), randn(2400, 4, 3)
    on_device, results, caps = copy.deepcopy(model).to("xla"), [], capped()

    def infer(model, batch):
        for _ in range(20):  # Recorded and then dropped, so that this reaches a cap and yet compiles quickly.
            batch.sin()
        return model(batch)

    with torch.no_grad(), count_compiles() as compiles:
        for batch in batches[:1400]:
            results.append(infer(on_device, batch.to("xla")))
    assert compiles.count == 1 and capped() >= caps + 3
    torch.testing.assert_close(
        torch.stack([result.cpu() for result in results[:1000]]), model(batches[:1000])
    )


def turn(x, length):
    x = x.abs()
    for place in range(length):
        x = x.neg() if place % 7 else ~x
    return x + 1


@pytest.mark.parametrize(("length", "turns", "most_compiles"), [(5, 3000, 2), (1500, 14, 4), (3100, 10, 6)])
@pytest.mark.backends("xla")
def test_a_long_chain_is_cut_into_chunks_that_repeat(length, turns, most_compiles):
    expected = torch.arange(5)
    actual, caps = expected.to("xla") * 1, capped()
    with count_compiles() as compiles:
        for _ in range(turns):
            expected, actual = turn(expected, length), turn(actual, length)
    assert compiles.count <= most_compiles < capped() - caps - 3
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.backends("executor")
def test_a_long_chain_needs_no_cut_where_nothing_is_compiled():
    expected, caps = torch.arange(5), capped()
    assert torch.equal(turn(expected.to("xla"), 6000).cpu(), turn(expected, 6000)) and capped() == caps


@pytest.mark.slow
@pytest.mark.backends("xla")
def test_a_chain_of_a_million_operations():
    expected = torch.arange(5)
    actual = expected.to("xla")
    with count_compiles() as compiles:
        for number in range(333_334):
            expected, actual = ((x * 3 + number) % 1009 for x in (expected, actual))
    assert compiles.count == 1
    assert torch.equal(actual.cpu(), expected)
