"""scan, scan_layers and while_loop give an unrolled loop's results, and on XLA compile their body once."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from support.devices import checks_of, run_checks
from support.harness import count_compiles, randint, randn
from torch import nn
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils.checkpoint import checkpoint
from workloads import DecoderBlock

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.experimental.fori_loop import fori_loop, while_loop
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers

on_xla = pytest.mark.backends("xla")
on_both = pytest.mark.backends("executor", "xla")


def expect_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


class Classifier(nn.Module):
    def __init__(self, depth, make_layer=lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh())):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 8), nn.Linear(8, 5)
        self.layers = nn.Sequential(*(make_layer() for _ in range(depth)))

    def forward(self, tokens, labels, is_scanned=True):
        hidden = self.embed(tokens)
        hidden = scan_layers(self.layers, hidden) if is_scanned else self.layers(hidden)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def batch(length=4, device="cpu"):
    return randint(0, 5, 2, length, seed=1).to(device), randint(0, 5, 2, length, seed=2).to(device)


@on_xla
def test_a_deeper_decoder_compiles_nothing_more():
    for depth in (2, 7):
        expected = Classifier(depth, lambda: DecoderBlock(8, 2))
        model = copy.deepcopy(expected).to("xla")
        expected(*batch(), is_scanned=False).backward()
        with count_compiles() as compiles:
            model(*batch(device="xla")).backward()
            expect_close(gradients(model), gradients(expected))
        # The head; the embedding and a layer, both ways; and a layer whose gradient comes in another layout.
        assert compiles.count == (6 if depth == 2 else 0)


@on_xla
def test_layers_may_differ_draw_keep_state_and_recompute():
    class Recomputed(nn.Linear):
        def forward(self, x):
            return checkpoint(
                lambda x: F.dropout(F.linear(x, self.weight, self.bias)), x, use_reentrant=False
            )

    kinds = iter([Recomputed(8, 8), Recomputed(8, 8), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout()])
    original, outcomes = Classifier(5, lambda: next(kinds)), []
    for is_scanned in (True, False):
        model = copy.deepcopy(original).to("xla")
        torch.manual_seed(1)
        model(*batch(device="xla"), is_scanned).backward()
        outcomes.append([tensor.cpu() for tensor in (*gradients(model), *model.buffers())])
    expect_close(*outcomes)


@on_xla
@pytest.mark.parametrize("marks", ["nothing", "full_graph"])
def test_training_skips_a_bad_batch(marks):
    expected = Classifier(3)
    model = copy.deepcopy(expected).to("xla")
    for trained, device in ((expected, "cpu"), (model, "xla")):
        optimizer = torch.optim.SGD(trained.parameters(), 0.1, momentum=0.9)

        def step(tokens, labels, trained=trained, optimizer=optimizer):
            optimizer.zero_grad()
            trained(tokens, labels).backward()
            optimizer.step()

        if marks == "full_graph":
            step = torch_xla.compile(step, full_graph=True)
        tokens, labels = batch()
        step(*batch(device=device))
        for bad in ((tokens + 5, labels), (tokens, labels + 5)):
            with pytest.raises(IndexError):
                step(*(tensor.to(device) for tensor in bad))
        step(*batch(device=device))
    expect_close(list(model.parameters()), list(expected.parameters()))


@on_xla
def test_lengths_that_change_are_padded():
    expected = Classifier(3)
    model = copy.deepcopy(expected).to("xla")
    for lengths in ((17, 18, 19, 20), (21, 22, 23)):
        with count_compiles() as compiles:
            for length in lengths:
                model.zero_grad(), expected.zero_grad()
                model(*batch(length, "xla")).backward(), expected(*batch(length)).backward()
                expect_close(gradients(model), gradients(expected))
    assert compiles.count == 0


@on_both
def test_under_torch_compile_the_loop_is_one_graph():
    layers, x = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)), randn(3, 2)

    def run(layers, x):
        rows = scan(lambda total, row: (total + row, total), x[0], scan_layers(layers, x))[1]
        return while_loop(
            lambda left, x: left > 0, lambda left, x: (left - 1, x * 2), (x.new_tensor(2), rows)
        )[1]

    with torch.no_grad():
        actual = torch.compile(run, fullgraph=True)(copy.deepcopy(layers).to("xla"), x.to("xla"))
        expect_close(actual, run(layers, x))


def _scan_a_recurrence(scan, length, device):
    weight, rows = (randn(*shape, seed=0).to(device).requires_grad_() for shape in ((3, 3), (length, 3)))

    def body(state, row):
        state = (state @ weight / 4 + row).tanh()
        return state, state * row

    last, history = scan(body, torch.ones(3).to(device), rows)
    (last.sum() + history.square().sum()).backward()
    return [tensor.detach().cpu() for tensor in (last, history, weight.grad, rows.grad)]


def _unrolled_scan(body, state, rows):
    history = []
    for row in rows:
        state, result = body(state, row)
        history.append(result)
    return state, torch.stack(history)


@on_both
@pytest.mark.parametrize("length", [1, 33, 1030])
def test_scan_has_the_unrolled_gradients(length):
    with count_compiles() as compiles:
        actual = _scan_a_recurrence(scan, length, "xla")
    expect_close(actual, _scan_a_recurrence(_unrolled_scan, length, "cpu"))
    assert compiles.count <= 20


@on_xla
def test_torchs_own_scan_compiles_its_body_once():
    def run(length, device):
        rows = randn(length, 3, seed=0).to(device)
        return torch_scan(lambda total, row: ((total + row).tanh(), total * 2), rows[0].clone(), rows)

    met.clear_metrics()
    expect_close(run(40, "xla"), run(40, "cpu"))
    assert met.metric_data("CompileTime")[0] <= 8 and met.metric_data("ExecuteTime")[0] >= 40


@on_both
@pytest.mark.parametrize("loop", [while_loop, torch.while_loop])
def test_while_loop(loop, backend):
    def run(turns, device):
        weight, x = (randn(3, 3, seed=seed).to(device).requires_grad_() for seed in (0, 1))
        carried = (torch.tensor(turns, device=device), x)
        left, y = loop(
            lambda left, x: left > 0, lambda left, x: (left - 1, (x @ weight / 4).tanh() + x), carried
        )
        y.sum().backward()
        return [tensor.detach().cpu() for tensor in (left, y, x.grad, weight.grad)]

    for turns in (3, 9):
        with count_compiles() as compiles:
            expect_close(run(turns, "xla"), run(turns, "cpu"))
    # PyTorch's own stacks each turn's state for the backward pass, whose programs depend on the count.
    assert backend != "xla" or compiles.count <= (3 if loop is torch.while_loop else 0)


def test_while_loop_leaves_its_arguments_alone():
    start, step = torch.zeros(2, device="xla"), torch.tensor(2.0, device="xla")
    (end,) = while_loop(lambda x, _: x.sum() < 10, lambda x, step: (x.add_(step),), (start,), (step,))
    assert (start.tolist(), end.tolist()) == ([0, 0], [6, 6])
    assert while_loop(lambda x: x.sum() > 0, None, [start])[0].tolist() == [0, 0]
    with pytest.raises(ValueError, match="each of the 1 carried"):
        while_loop(lambda x: True, lambda x: x, (start,))


@on_both
def test_fori_loop():
    lower, upper, one = (torch.tensor(value, device="xla") for value in (2, 7, 1))
    assert [value.item() for value in fori_loop(lower, upper, lambda x: x * 2, one)] == [0, 32]
    assert [int(value) for value in fori_loop(0, 5, lambda a, b: (b, a + b), one, one)] == [0, 8, 13]
    assert [value.item() for value in fori_loop(upper, lower, None, one)] == [-5, 1]


# ---- Under SPMD, in a child with four devices ----


def _mesh():
    xr.use_spmd()
    return xs.Mesh(range(4), (4,), ("fsdp",))


def check_gradients_are_split_as_their_weights():
    mesh, expected = _mesh(), Classifier(3)
    model = copy.deepcopy(expected).to("xla")
    weights = [model.embed.weight, model.head.weight, *(layer[0].weight for layer in model.layers)]
    for weight in weights:
        xs.mark_sharding(weight, mesh, (None, "fsdp"))
    tokens, labels = (tensor.repeat(2, 1) for tensor in batch())
    for _ in range(2):
        split = [tensor.to("xla") for tensor in (tokens, labels)]
        for tensor in split:
            xs.mark_sharding(tensor, mesh, ("fsdp", None))
        model(*split).backward(), expected(tokens, labels).backward()
        assert {torch_xla._XLAC._get_xla_sharding_spec(weight.grad) for weight in weights} == {
            "{devices=[1,4]0,1,2,3}"
        }
        expect_close(gradients(model), gradients(expected))


def check_scan_over_split_weights():
    mesh, found = _mesh(), []
    for device in ("xla", "cpu"):
        weights, x = randn(3, 8, 8, seed=0).to(device).requires_grad_(), randn(4, 8, seed=1).to(device)
        if device == "xla":
            xs.mark_sharding(weights, mesh, (None, "fsdp", None))
            xs.mark_sharding(x, mesh, ("fsdp", None))
        scan(lambda x, weight: ((x @ weight).tanh(), None), x, weights)[0].sum().backward()
        found.append(weights.grad)
    assert torch_xla._XLAC._get_xla_sharding_spec(found[0]) == "{devices=[1,4,1]0,1,2,3}"
    expect_close(*found)


@on_xla
def test_under_spmd():
    module = sys.modules[__name__]
    assert "".join(run_checks(module, 4, checks_of(module)).values()) == ""
