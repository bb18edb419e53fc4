"""Sparse gradients, and the sparse tensors that they are."""

import copy
import io
from functools import partial

import pytest
import torch
from support.harness import randint, randn
from torch import nn, optim

import lazuli.metrics
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

pytestmark = [pytest.mark.backends("executor"), pytest.mark.filterwarnings("ignore:Sparse invariant checks")]

ROWS = 20


def weighted(layer, ids):
    weights = torch.linspace(-1, 2, ids.numel()).to(ids.device).requires_grad_()
    return layer(ids.flatten(), torch.tensor([0, 2, 2, 5], device=ids.device), weights)


LAYERS = {
    "plain": (partial(nn.Embedding, ROWS, 3), nn.Module.__call__),
    "padded": (partial(nn.Embedding, ROWS, 3, padding_idx=2), lambda layer, ids: layer(ids.int())),
    "sum": (partial(nn.EmbeddingBag, ROWS, 3, mode="sum"), nn.Module.__call__),
    "mean": (partial(nn.EmbeddingBag, ROWS, 3, mode="mean", padding_idx=2), nn.Module.__call__),
    "weighted": (partial(nn.EmbeddingBag, ROWS, 3, mode="sum", padding_idx=2), weighted),
}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.1),
    "nesterov": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, maximize=True),
    "sparse_adam": partial(optim.SparseAdam, lr=0.1),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1, maximize=True),
}


def batch(step):
    """It repeats rows, looks up the padding, and leaves alone rows that earlier ones moved."""
    ids = randint(0, 6, 3, 2, seed=step) + 3 * (step % 4)
    ids[0, 0] = 2
    return ids


def train(device, layer_name, make_optimizer, steps=4, accumulated=1, before_step=None):
    make_layer, call = LAYERS[layer_name]
    torch.manual_seed(0)
    layer = make_layer(sparse=True).to(device)
    optimizer = make_optimizer(layer.parameters())
    for step in range(steps):
        optimizer.zero_grad(set_to_none=accumulated == 1)
        for part in range(accumulated):
            call(layer, batch(step * accumulated + part).to(device)).sin().sum().backward()
        assert layer.weight.grad.is_sparse and layer.weight.grad.device == layer.weight.device
        if before_step:
            before_step(layer)
        optimizer.step()
    return layer, optimizer


def assert_trains_alike(*args, **kwargs):
    met.clear_all()
    found, _ = train("xla", *args, **kwargs)
    assert not met.executed_fallback_ops()
    assert not [site for site in lazuli.metrics.sites() if site.kind == "sync"]
    expected, _ = train("cpu", *args, **kwargs)
    torch.testing.assert_close(found.weight.cpu(), expected.weight)
    torch.testing.assert_close(found.weight.grad.cpu().to_dense(), expected.weight.grad.to_dense())


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_moves_only_the_rows_that_it_looked_up(layer):
    assert_trains_alike(layer, OPTIMIZERS["sparse_adam"])


@pytest.mark.parametrize("accumulated", [1, 4])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer(optimizer, accumulated):
    assert_trains_alike("padded", OPTIMIZERS[optimizer], accumulated=accumulated)


@pytest.mark.parametrize("order", [2, 1, torch.inf])
def test_clipping(order):
    def clip(layer):
        if layer.weight.is_xla:
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5, order)
        else:  # Older releases have no norm for a sparse tensor.
            layer.weight.grad *= (0.5 / layer.weight.grad.to_dense().norm(order)).clamp(max=1)

    assert_trains_alike("sum", OPTIMIZERS["sgd"], before_step=clip)


def test_beside_dense_gradients_and_tied_to_one():
    def run(device):
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(ROWS, 3, sparse=True) for _ in range(2)).to(device)
        optimizer, scaler = optim.Adagrad(tables.parameters()), torch.amp.GradScaler(device)
        ids = batch(0).to(device)
        scaler.scale(((tables[0](ids) + tables[1](ids)) @ tables[1].weight.T).sin().sum()).backward()
        scaler.step(optimizer)
        assert [table.weight.grad.is_sparse for table in tables] == [True, False]
        return [x.cpu().to_dense() for table in tables for x in (table.weight, table.weight.grad)]

    torch.testing.assert_close(run("xla"), run("cpu"))


@pytest.mark.parametrize("ids", [[], [2, 2]])
def test_a_batch_that_looks_up_nothing(ids):
    layer, optimizer = train("xla", "padded", OPTIMIZERS["sparse_adam"], steps=1)
    weight = layer.weight.cpu()
    optimizer.zero_grad()
    layer(torch.tensor(ids, dtype=torch.long, device="xla")).sum().backward()
    optimizer.step()
    assert torch.equal(layer.weight.cpu(), weight)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", ["sparse_adam", "adagrad", "momentum"])
def test_training_goes_on_past_a_row_that_does_not_exist(name, first):
    def run(device):
        layer, optimizer = train(device, "plain", OPTIMIZERS[name], steps=first)

        def step(ids):
            optimizer.zero_grad()
            layer(ids.to(device)).sin().sum().backward()
            optimizer.step()
            torch_xla.sync(wait=True)

        with pytest.raises(IndexError):
            step(batch(0) + ROWS)
        step(batch(1))
        return layer.weight.cpu()

    torch.testing.assert_close(run("xla"), run("cpu"))


@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_an_accumulated_gradient_stays_bounded_and_can_be_saved():
    grad = train("xla", "plain", OPTIMIZERS["sgd"], steps=1, accumulated=5)[0].weight.grad
    assert grad._nnz() <= ROWS
    for save, location, device in (
        (torch.save, None, "xla"),
        (torch.save, "cpu", "cpu"),
        (xm.save, None, "cpu"),
    ):
        save(copy.deepcopy(grad), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), location)
        assert loaded.device.type == device and torch.equal(loaded.to_dense().cpu(), grad.to_dense().cpu())


def test_it_resumes_from_the_cpus_sparse_momentum():
    layer, optimizer = train("cpu", "plain", OPTIMIZERS["momentum"])
    moved = copy.deepcopy(layer).to("xla")
    resumed = OPTIMIZERS["momentum"](moved.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    moved.weight.grad = layer.weight.grad.to("xla")
    resumed.step(), optimizer.step()
    torch.testing.assert_close(moved.weight.cpu(), layer.weight)


@pytest.mark.backends("xla")
@pytest.mark.parametrize("optimizer", ["momentum", "sparse_adam", "adagrad"])
def test_other_rows_compile_nothing(optimizer):
    assert_trains_alike("mean", OPTIMIZERS[optimizer], steps=3)
    met.clear_all()
    train("xla", "mean", OPTIMIZERS[optimizer], steps=8)[0].weight.cpu()
    assert met.metric_data("CompileTime") is None


def sparse(seed):
    return torch.sparse_coo_tensor(randint(0, 3, 2, 7, seed=seed), randn(7, 2, seed=seed), (3, 4, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x: (a.coalesce().indices(), a.coalesce().values()),
        lambda a, b, x: (a + b, a.sub(b, alpha=2), x.add(a, alpha=3), x - a, a.double() + b),
        lambda a, b, x: (a * 2, 2 * a, a * x, x * a, a * b, a * x[0, 0, 0], a / 3, -a, a**2),
        lambda a, b, x: (a.mul_(3), b.div_(2), a.add_(b), b.sub_(a), x.add_(a), b.mul_(x)),
        lambda a, b, x: (a.abs(), a.abs().sqrt(), a.sign(), a.isnan(), a.isinf(), a.nan_to_num()),
        lambda a, b, x: (a.norm(), a.sum(), x.sparse_mask(a.coalesce()), a.zero_(), torch.zeros_like(b)),
    ],
)
def test_arithmetic(function):
    found, expected = (
        function(*(x.to(device) for x in (sparse(0), sparse(1), randn(3, 4, 2, seed=2))))
        for device in ("xla", "cpu")
    )
    assert all(x.is_xla for x in found) and [x.layout for x in found] == [x.layout for x in expected]
    torch.testing.assert_close([x.to_dense().cpu() for x in found], [x.to_dense() for x in expected])


def test_refusals():
    a = sparse(0).to("xla")
    with pytest.raises(NotImplementedError, match=r"aten::tanh.*to_dense"):
        a.tanh()
    with pytest.raises(RuntimeError, match="sizes"):
        torch.ones(2, device="xla").add_(a)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, 4, 2).add_(a)
    with pytest.raises(RuntimeError, match="weight_decay"):
        train("xla", "plain", partial(optim.Adagrad, weight_decay=0.1))
    with pytest.raises(RuntimeError, match="SparseAdam"):
        train("xla", "plain", optim.Adam)
