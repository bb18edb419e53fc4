"""SPMD. The `check_` functions run in a child with four devices, and the `train_` ones with other counts."""

import copy
import io
import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.devices import checks_of, run_checks
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from lazuli import device_collectives, runtime
from torch_xla.distributed.fsdp.wrap import always_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

pytestmark = [
    pytest.mark.xdist_group(__name__),
    pytest.mark.backends("xla"),
]  # Its tests share a child process.


def mesh_of(*shape, reverse=False):
    """Its axes are "data" and then "model"."""
    ids = range(xr.global_runtime_device_count())
    return xs.Mesh(ids[::-1] if reverse else ids, shape, ("data", "model")[: len(shape)])


def spec_of(tensor):
    return xs.wrap_as_sharded_tensor(tensor).sharding_spec


def shard_shapes(tensor):
    return [tuple(shard.unpadded_data.shape) for shard in xs.wrap_as_sharded_tensor(tensor).local_shards]


def sharded(host, mesh, spec):
    return xs.ShardingSpec(mesh, spec).upload(host, "xla")


def compiles():
    return met.counter_value("UncachedCompile") or 0


# ---- The first check turns SPMD on; the other children get it from XLA_USE_SPMD ----


def check_turning_it_on_keeps_earlier_tensors():
    assert not xr.is_spmd() and torch_xla.device_count() == 4
    uploaded = torch.arange(8.0).to("xla")
    pending = uploaded * 2
    with pytest.raises(RuntimeError, match=r"call torch_xla.runtime.use_spmd\(\) first"):
        xs.mark_sharding(uploaded, mesh_of(4), ("data",))
    xr.use_spmd()
    assert xr.is_spmd() and torch_xla.device_count() == 1 and xr.global_runtime_device_count() == 4
    xs.mark_sharding(pending, mesh_of(4), ("data",))
    assert torch.equal(uploaded.add_(pending).cpu(), torch.arange(8.0) * 3)
    assert shard_shapes(pending) == [(2,)] * 4 and spec_of(uploaded) == "{replicated}"
    assert torch.equal(device_collectives.all_gather([pending])[0].cpu(), torch.arange(8.0)[None] * 2)
    with pytest.raises(RuntimeError, match="there is no device xla:1"):
        torch.ones(1, device="xla:1")


# ---- Training ----


def expect_same_training(model, batches, mesh, batch_axis, weight_specs, optimizer_of):
    """Trains on the CPU and on the mesh, and returns the second model and its optimizer."""
    twin = copy.deepcopy(model).to("xla")
    for name, spec in weight_specs.items():
        xs.mark_sharding(twin.get_parameter(name), mesh, spec)
    before = [spec_of(weight) for weight in twin.parameters()]
    optimizers = optimizer_of(model.parameters()), optimizer_of(twin.parameters())
    counts = []
    for batch in batches:
        on_mesh = [sharded(part, mesh, (batch_axis, *[None] * (part.dim() - 1))) for part in batch]
        for net, optimizer, (x, y) in zip((model, twin), optimizers, (batch, on_mesh), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
        torch_xla.sync()
        counts.append(compiles())
    assert counts[1] == counts[-1], counts
    assert not [name for name in met.counter_names() if name.startswith("aten::")]
    assert [spec_of(weight) for weight in twin.parameters()] == before
    torch.testing.assert_close(
        twin.state_dict(), model.state_dict(), check_device=False, rtol=1e-4, atol=1e-5
    )
    return twin, optimizers[1]


def check_a_length_that_changes_beside_a_sharded_batch():
    mesh = mesh_of(2, 2)
    model = nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 5))
    twin = copy.deepcopy(model).to("xla")
    xs.mark_sharding(twin[0].weight, mesh, ("model", None))
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (model, twin)]
    counts, outputs = [], [None, None]
    for length in 5, 9, 7, 12, 6, 11, 8:
        x = torch.randn(4, length, 10)
        for at, (net, batch) in enumerate([(model, x), (twin, sharded(x, mesh, ("data", None, None)))]):
            optimizers[at].zero_grad()
            outputs[at] = net(batch).softmax(1)
            outputs[at].square().mean().backward()
            optimizers[at].step()
        xs.mark_sharding(outputs[1], mesh, ("data", None, None))
        torch_xla.sync()
        counts.append(compiles())
        torch.testing.assert_close(outputs[1].cpu(), outputs[0])
        assert shard_shapes(outputs[1]) == [(2, length, 5)] * 4
    assert counts[2] == counts[-1], counts
    assert shard_shapes(twin[0].weight) == [(4, 10)] * 4
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), check_device=False)


def check_a_sharded_dimension_that_changes():
    for rows in 8, 12, 20, 7, 13:
        x = torch.randn(rows, 3)
        y = sharded(x, mesh_of(4), ("data", None)).softmax(0)
        xs.mark_sharding(y, mesh_of(4), ("data", None))
        shards = xs.wrap_as_sharded_tensor(y).local_shards
        torch.testing.assert_close(torch.cat([shard.unpadded_data for shard in shards]), x.softmax(0))


def mlp(hidden):
    return nn.Sequential(nn.Linear(10, hidden), nn.Tanh(), nn.Linear(hidden, 5))


def batches_of(*shape):
    return [(torch.randn(shape), torch.randint(5, shape[:1])) for _ in range(5)]


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1, momentum=0.9)


def adam(weights):
    return torch.optim.Adam(weights, lr=0.01, eps=1e-4)


MEGATRON = {"0.weight": ("model", None), "0.bias": ("model",), "2.weight": (None, "model")}


def train_with_data_parallelism():
    count = xr.global_runtime_device_count()
    # Batch normalization sees the whole batch.
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 5)
    expect_same_training(nn.Sequential(*layers), batches_of(24, 2, 6, 6), mesh_of(count), "data", {}, sgd)


def train_with_tensor_parallelism():
    count = xr.global_runtime_device_count()
    model, optimizer = expect_same_training(
        mlp(24), batches_of(6, 10), mesh_of(1, count), None, MEGATRON, adam
    )
    for weight, shape in (model[0].weight, (24 // count, 10)), (model[2].weight, (5, 24 // count)):
        state = optimizer.state[weight]
        for tensor in weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]:
            assert shard_shapes(tensor) == [shape] * count


def train_on_two_axes_with_sizes_that_do_not_divide():
    count = xr.global_runtime_device_count()
    mesh = mesh_of(count // 2, 2, reverse=True) if count > 3 else mesh_of(count, 1, reverse=True)
    specs = {**MEGATRON, "0.weight": ("model", "data")}
    expect_same_training(mlp(13), batches_of(11, 10), mesh, "data", specs, sgd)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(12, 16), nn.LayerNorm(16)
        self.query, self.out = nn.Linear(16, 16), nn.Linear(16, 5)

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        heads = self.query(x).view(8, 6, 4, 4).transpose(1, 2)
        if heads.is_xla:
            xs.mark_sharding(heads, xs.get_global_mesh(), ("data", "model", None, None))
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.out(x + mixed.transpose(1, 2).flatten(2))[:, -1]


def check_fsdp_through_spmd():
    mesh, expected = xs.Mesh(range(4), (4,), ("fsdp",)), nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 4))
    wrapped = SpmdFullyShardedDataParallel(copy.deepcopy(expected), mesh, auto_wrap_policy=always_wrap_policy)
    batch = torch.randn(8, 3)
    for model, x in (expected, batch), (wrapped, sharded(batch, mesh, ("fsdp", None))):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert [shard_shapes(parameter)[0] for parameter in wrapped.parameters()] == [(2, 3), (2,), (4, 2), (1,)]
    torch.testing.assert_close(list(wrapped.parameters()), list(expected.parameters()), check_device=False)


def check_a_loader_shards_the_tensors_that_fit():
    rows, batch = xs.ShardingSpec(mesh_of(4), ("data", None)), {"x": torch.randn(8, 3), "y": torch.arange(8)}
    by_key = {"y": xs.ShardingSpec(mesh_of(4), ("data",))}
    for sharding, shapes in (rows, [(2, 3), (8,)]), (by_key, [(8, 3), (2,)]):
        (loaded,) = pl.MpDeviceLoader([batch], "xla", input_sharding=sharding)
        for found in loaded, xm.send_cpu_data_to_device(batch, "xla", sharding):
            assert [shard_shapes(tensor)[0] for tensor in found.values()] == shapes
            torch.testing.assert_close(found, batch, check_device=False)


def check_a_decoder_that_shards_a_view_in_its_forward():
    xs.set_global_mesh(mesh_of(2, 2))
    batches = [(torch.randint(12, (8, 6)), torch.randint(5, (8,))) for _ in range(4)]
    specs = {"embed.weight": ("model", "data"), "query.weight": ("model", None)}
    expect_same_training(Decoder(), batches, xs.get_global_mesh(), "data", specs, sgd)


def expect_only_loads():
    assert compiles() == 0 and met.counter_value("PersistentCacheHit") > 0


def expect_a_partitioned_program_that_updates_in_place():
    images = sharded(torch.ones(36, 3, 7), mesh_of(2), ("data", None, None))
    filters = torch.ones(44, 3, 7).to("xla").requires_grad_()
    weight = sharded(torch.ones(44, 28), mesh_of(2), (None, "data"))
    F.conv1d(images, filters).square().sum().backward()
    weight.mul_(filters.grad[:, 0, :1])
    assert torch.equal(weight.cpu(), torch.full((44, 28), 2.0 * 21 * 36))
    dumps = [path.read_text() for path in Path(os.environ["DUMPS"]).glob("*after_optimizations.txt")]
    (program,) = [text for text in dumps if "f32[18,3,7]" in text]
    assert " all-reduce(" in program and "f32[44,14]" in program and "input_output_alias" in program
    assert not re.search(r"all-gather|f32\[36,|f32\[44,28", program)


# ---- Tensors ----


def check_partition_specs():
    host, mesh = torch.arange(24.0).view(4, 6), mesh_of(2, 2)
    top, bottom, left, right = host[:2], host[2:], host[:, :3], host[:, 3:]
    for grid, spec, text, parts in [
        (mesh, (None, None), "{replicated}", [host] * 4),
        (
            mesh,
            ("data", None),
            "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}",
            [top, top, bottom, bottom],
        ),
        (mesh, (None, 1), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}", [left, right, left, right]),
        (mesh, (1, "data"), "{devices=[2,2]0,2,1,3}", [top[:, :3], bottom[:, :3], top[:, 3:], bottom[:, 3:]]),
        (mesh, (("model", "data"), None), "{devices=[4,1]0,2,1,3}", host[[0, 2, 1, 3], None]),
        (
            mesh_of(4, reverse=True),
            (None, 0),
            "{devices=[1,4]3,2,1,0}",
            [host[:, :0], *host.split(2, 1)[::-1]],
        ),
    ]:
        uploaded, computed = host.to("xla"), host.to("xla") + 0.0
        for tensor in uploaded, computed:
            marked = xs.mark_sharding(tensor, grid, spec)
            assert marked.global_tensor is tensor and marked.sharding_spec == text
            for shard, part in zip(marked.local_shards, parts, strict=True):
                assert torch.equal(shard.unpadded_data, part) and torch.equal(host[shard.indices], part)
        assert torch.equal((uploaded + computed).cpu(), host * 2)


def check_xla_chooses_for_results_and_a_tensor_keeps_its_own():
    mesh, host = mesh_of(2, 2), torch.randn(4, 6)
    x = sharded(host, mesh, ("model", "data"))
    assert spec_of(x.t() * 2) == "{devices=[2,2]0,1,2,3}" and shard_shapes(x.sum(1)) == [(2,)] * 4
    whole = host.to("xla")
    for change in (
        lambda t: t.add_(x),
        lambda t: t.copy_(host),
        lambda t: t.zero_().sub_(x),
        lambda t: t[1].add_(1),
    ):
        for tensor, text in (whole, "{replicated}"), (x, "{devices=[2,2]0,2,1,3}"):
            change(tensor)
            torch_xla.sync()
            assert spec_of(tensor.mul_(2)) == text
    whole.copy_(x.add_(1))
    assert (
        spec_of(whole) == "{replicated}" and shard_shapes(x) == shard_shapes(x.copy_(whole)) == [(2, 3)] * 4
    )
    assert shard_shapes(xs.mark_sharding(x, mesh, (None, "model"))) == [(4, 3)] * 4
    before = x.cpu()
    assert xs.clear_sharding(x) is x and spec_of(x) == "{replicated}" and torch.equal(x.cpu(), before)


def check_layouts_fills_and_other_dtypes():
    mesh = mesh_of(4)
    for dtype in torch.bool, torch.bfloat16, torch.complex64:
        host = torch.randint(2, (3, 8, 2, 5)).to(dtype).contiguous(memory_format=torch.channels_last)
        before = compiles()
        x = sharded(host, mesh, (None, "data", None, None))
        assert x.stride() == host.stride() and torch.equal(x[1:, 1::3].cpu(), host[1:, 1::3])
        assert compiles() == before
        assert torch.equal(x.mul_(x).cpu(), host * host) and shard_shapes(x) == [(3, 2, 2, 5)] * 4
    assert shard_shapes(xs.mark_sharding(torch.ones(6, device="xla"), mesh, (0,))) == [(2,), (2,), (2,), (0,)]
    assert torch.equal(sharded(torch.ones(1).expand(8), mesh, (0,)).cpu(), torch.ones(8))
    assert sharded(torch.ones(0, 3), mesh, (0, None)).sum().item() == 0
    assert sharded(torch.tensor(3), mesh, ()).item() == 3


def check_gradients_flow_through_marks():
    mesh, host = mesh_of(4), torch.randn(8, 4)
    for mark in xs.mark_sharding, xs.mark_sharding_with_gradients:
        x = host.to("xla").requires_grad_()
        mark(x.exp(), mesh, ("data", None)).square().sum().backward()
        torch.testing.assert_close(x.grad.cpu(), 2 * (2 * host).exp())
    assert shard_shapes(x.grad) == [(2, 4)] * 4


def check_splits_that_xla_gets_wrong_unless_guarded():
    def results(function, tensors):
        leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        output = function(*tensors)
        return output, torch.autograd.grad(output, leaves, output.detach())

    rand, index = torch.randn, torch.tensor([1, 7, 3, 3, 9])
    for function, *arguments in [
        (F.conv1d, (rand(3, 5, 5), (None, None, 1)), (rand(3, 5, 3), (1, None, None))),
        (partial(F.conv1d, groups=2), (rand(2, 2, 6), (0, None, None)), (rand(2, 1, 4), (1, None, None))),
        (F.embedding_bag, (index, (0,)), (rand(10, 5), (1, None)), (torch.tensor([0, 3]), (1,))),
        (F.embedding, (index, (None,)), (rand(10, 5), (1, 0))),
    ]:
        actual = results(function, [sharded(host, mesh_of(2, 2), spec) for host, spec in arguments])
        expected = results(function, [host for host, _ in arguments])
        torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-4)


def check_random_numbers_do_not_depend_on_the_sharding():
    draws = []
    for spec in (None, None), ("data", "model"):
        torch_xla.manual_seed(5)
        draws.append(F.dropout(sharded(torch.ones(64, 64), mesh_of(2, 2), spec)).cpu())
    assert torch.equal(*draws) and 0.9 < draws[0].mean() < 1.1
    assert not torch.equal(draws[0][:32], draws[0][32:])


def check_index_checks_fallbacks_and_saving():
    mesh, host = mesh_of(4), torch.randn(8, 3)
    x = sharded(host, mesh, (0, None))
    with pytest.raises(IndexError, match="out of"):
        x[sharded(torch.tensor([0, 1, 2, 8]), mesh, (0,))].cpu()
    with pytest.warns(match="histogram"):
        assert torch.equal(torch.histogram(x * 2, 4).hist.cpu(), torch.histogram(host * 2, 4).hist)
    met.clear_counters()
    for save in xm.save, torch.save:
        file = io.BytesIO()
        save({"plain": x, "marked": xs.mark_sharding(x + 1, mesh, (0, None))}, file)
        file.seek(0)
        torch.testing.assert_close(torch.load(file), {"plain": host, "marked": host + 1}, check_device=False)


def check_torchs_distribute_module():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module, distribute_tensor

    def partition(_, module, mesh):
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Replicate(), Shard(-1)]))

    mesh, model, x = DeviceMesh("xla", [[0, 1], [2, 3]]), mlp(8), torch.randn(4, 10)
    twin = distribute_module(
        copy.deepcopy(model),
        mesh,
        partition,
        lambda _, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0)] * 2),
    )
    for net in model, twin:
        optimizer = sgd(net.parameters())
        for _ in range(2):
            net(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(copy.deepcopy(twin).state_dict()["0.weight"].cpu(), model[0].weight)
    assert shard_shapes(twin[0].weight) == [(8, 5)] * 4
    with pytest.raises(NotImplementedError, match="Partial"):
        distribute_tensor(x, mesh, [Partial(), Replicate()])


def check_bad_meshes_and_specs():
    mesh, x = mesh_of(2, 2), torch.ones(4, 4).to("xla")
    for error, message, function, *arguments in [
        (ValueError, "each of the 4 devices once", xs.Mesh, [0, 1], (2,)),
        (ValueError, "each of the 4 devices once", xs.Mesh, [0, 1, 1, 2], (4,)),
        (ValueError, r"do not fill a mesh of shape \(3, 2\)", xs.Mesh, range(4), (3, 2)),
        (ValueError, "do not fill", xs.Mesh, range(4), (-2, -2)),
        (ValueError, "distinct name", xs.Mesh, range(4), (2, 2), ("a", "a")),
        (TypeError, "device_ids must be a sequence of integers", xs.Mesh, 4, (4,)),
        (ValueError, "no axis 'batch'", xs.mark_sharding, x, mesh, ("batch", None)),
        (ValueError, "no axis 2", xs.ShardingSpec, mesh, (2, None)),
        (ValueError, "uses a mesh axis twice", xs.mark_sharding, x, mesh, (0, ("model", "data"))),
        (ValueError, r"each dimension of \[4, 4\]", xs.mark_sharding, x, mesh, ("data",)),
        (TypeError, "a partition spec is a tuple", xs.mark_sharding, x, mesh, "data"),
        (TypeError, "expected a .*Mesh", xs.mark_sharding, x, None, (0, 1)),
        (ValueError, "is on cpu", xs.mark_sharding, x.cpu(), mesh, (0, 1)),
        (RuntimeError, "cannot share a grid", torch.ops.lazuli.shard, x, [3, 1], [0, 1, 2, 0]),
        (RuntimeError, "equally many devices", torch.ops.lazuli.shard, x, [2, 1], [0, 0, 0, 1]),
        (RuntimeError, "does not fit", torch.ops.lazuli.shard, x, [2, 1], [0, 1]),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)
    assert "sdy.sharding" in runtime.stablehlo([x + 1])


MODULE = sys.modules[__name__]
CHECKS = checks_of(MODULE)
TRAINING = [name for name in vars(MODULE) if name.startswith("train_")]


@pytest.fixture(scope="module")
def outcomes():
    return run_checks(MODULE, 4, CHECKS)


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_devices(outcomes, name):
    assert not outcomes[name], outcomes[name]


def expect_passes(count, names, **environment):
    outcomes = run_checks(MODULE, count, names, XLA_USE_SPMD="1", **environment)
    assert not any(outcomes.values()), "\n".join(outcomes.values())


@pytest.mark.parametrize(
    "count", [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(8, marks=pytest.mark.slow)]
)
def test_training(count):
    expect_passes(count, TRAINING)


def test_training_on_two_devices_and_again_from_the_disk_cache(tmp_path):
    environment = {
        "XLA_PERSISTENT_CACHE_PATH": str(tmp_path / "cache"),
        "LAZULI_DISK_CACHE_MIB": "100",
        "DUMPS": str(tmp_path),
        "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text",
    }
    expect_passes(2, [*TRAINING, "expect_a_partitioned_program_that_updates_in_place"], **environment)
    expect_passes(2, ["train_with_tensor_parallelism", "expect_only_loads"], **environment)
