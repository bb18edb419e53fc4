"""Meshes, sharded tensors and marks under torch.compile. The checks run in a child with four devices."""

import contextlib
import copy
import io
import re
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from support.devices import checks_of, run_checks
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.dynamo_mark_sharding
from lazuli.patches import compiler
from torch_xla.distributed.spmd import debugging
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.backends("xla")]

ROWS, COLUMNS, WHOLE = "{devices=[4,1]0,1,2,3}", "{devices=[1,4]0,1,2,3}", "{replicated}"
spec_of = torch_xla._XLAC._get_xla_sharding_spec


def expect_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


# ---- Meshes ----


def check_a_mesh_as_arrays_and_text():
    mesh = xs.Mesh(np.arange(4)[::-1], (2, 2), ("x", "y"))
    assert isinstance(mesh.device_ids, np.ndarray) and mesh.get_logical_mesh().tolist() == [[3, 2], [1, 0]]
    assert repr(xs.Mesh.from_str(str(mesh))) == "Mesh([3, 2, 1, 0], (2, 2), ('x', 'y'))"
    assert xs.Mesh.from_str("None") is None and xs.Mesh.from_str("{'a': ") is None
    with pytest.raises(AssertionError, match="each of the 4 devices once"):
        xs.Mesh.from_str("{'device_ids': [0], 'mesh_shape': (1,), 'axis_names': None}")


def hybrid_mesh_on(devices, *shapes):
    named = [{"name": f"TPU:{number}", **own} for number, own in enumerate(devices)]
    with (
        mock.patch("torch_xla.runtime.global_runtime_device_attributes", lambda: named[::-1]),
        mock.patch("torch_xla.runtime.global_runtime_device_count", lambda: len(named)),
    ):
        return xs.HybridMesh(*shapes).get_logical_mesh()


def check_hybrid_meshes():
    mesh = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("model", "data"))
    assert mesh.get_logical_mesh().tolist() == [[0, 2], [1, 3]] and mesh.shape() == {"model": 2, "data": 2}
    assert spec_of(xs.mark_sharding(torch.ones(2, 2).to("xla"), mesh, (0, 1))) == "{devices=[2,2]0,2,1,3}"

    alternating = [{"slice_index": number % 2} for number in range(6)]
    assert hybrid_mesh_on(alternating, (1, 3), (2, 1)).tolist() == [[0, 2, 4], [1, 3, 5]]
    places = np.random.default_rng(0).permutation(list(np.ndindex(4, 2, 2)))
    torus = [{"coords": place.tolist()} for place in places]
    for shape in (4, 4), (8, 2), (2, 8), (2, 2, 2, 2), (16,):
        grid = hybrid_mesh_on(torus, shape)
        assert grid.shape == shape and sorted(grid.flat) == list(range(16))
    # The last axis lies in one plane of the torus, and the first along one line.
    grid = places[hybrid_mesh_on(torus, (4, 4))]
    assert (grid[:, :, 0] == np.arange(4)[:, None]).all() and (grid[:, :, 1:] == grid[0, :, 1:]).all()

    for message, *shapes in [
        ("as many axes", (2, 3), (1,)),
        ("6 devices do not fill", (2, 2)),
        (r"slices have \[3, 3\] devices", (6,)),
    ]:
        with pytest.raises(ValueError, match=message):
            hybrid_mesh_on(alternating, *shapes)


def check_drawings():
    def cells(draw, subject):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            table = draw(subject, use_color=False)
        lines = [line.strip("│").split("│") for line in text.getvalue().splitlines() if "CPU" in line]
        assert table.row_count == len(lines)
        return [[cell.strip().removeprefix("CPU ") for cell in line] for line in lines]

    for text, expected in [
        (WHOLE, [["[0, 1, 2, 3]"]]),
        ("{devices=[2,2]0,10,2,3}", [["0", "10"], ["2", "3"]]),
        ("{devices=[2,2]<=[2,2]T(1,0)}", [["0", "2"], ["1", "3"]]),
        ("{devices=[2,1,2]<=[4]}", [["0", "1"], ["2", "3"]]),
        ("{devices=[2,2]0,1,2,3 last_tile_dim_replicate}", [["[0, 1]", "[2, 3]"]]),
    ]:
        assert cells(debugging.visualize_sharding, text) == expected
    x = xs.mark_sharding(torch.ones(2, 2).to("xla"), xs.Mesh(range(4), (2, 2)), (1, None))
    assert cells(debugging.visualize_tensor_sharding, x) == [["[0, 2]"], ["[1, 3]"]]
    for text, message in ("", "expected"), ("{devices=[2,2]0,1}", "2 devices for 4 places"):
        with pytest.raises(ValueError, match=message):
            debugging.visualize_sharding(text)
    with pytest.raises(ValueError, match="one on cpu"):
        debugging.visualize_tensor_sharding(torch.ones(1))


# ---- XLAShardedTensor ----


def check_results_of_a_sharded_tensor():
    host, plain = torch.randn(4, 8), torch.zeros(4, 8).to("xla")
    weight = host.to("xla").requires_grad_()
    x = xs.mark_sharding(weight, xs.get_1d_mesh(), (0, None))
    result = torch.relu_(x * 2)
    assert result._base is None and result.sharding_spec == ROWS and "XLAShardedTensor" in repr(result)
    assert all(isinstance(part, xs.XLAShardedTensor) for part in (*result.max(0), *result.chunk(2)))
    assert type(result.global_tensor) is type(result.cpu()) is torch.Tensor
    assert np.array_equal(result.cpu().global_tensor.numpy(), (host * 2).relu())
    assert plain.add_(x.detach()) is plain and type(plain) is torch.Tensor
    loss = result.global_tensor.sum() + result.sum()
    assert f"{loss:.2f}" == f"{loss.item():.2f}"
    loss.backward()
    expect_close(weight.grad, (host > 0) * 4.0)
    assert type(weight.grad) is torch.Tensor and type(weight * 2) is torch.Tensor
    for save, device in (xm.save, "cpu"), (torch.save, "xla"):
        save([x, result], file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        assert {(type(tensor), tensor.device.type) for tensor in loaded} == {(torch.Tensor, device)}
        expect_close(loaded, [host, (host * 2).relu()])


def check_loading_local_shards():
    mesh, host = xs.Mesh([3, 1, 0, 2], (2, 2)), torch.randn(5, 3)
    for spec, kind in ((0, 1), xs.ShardingType.TILED), ((1, None), xs.ShardingType.PARTIAL):
        x = xs.mark_sharding(host.to("xla"), mesh, spec)
        shards, before = x.local_shards, x.sharding_spec
        for shard in shards:
            shard.unpadded_data = -host[shard.indices]
        x.load_local_shards_(shards[::-1])
        assert torch.equal(x.cpu(), -host) and (x.sharding_spec, x.sharding_type) == (before, kind)
    with pytest.raises(RuntimeError, match="a shard for each of"):
        x.load_local_shards_(shards[1:])
    shards[0].data += 1
    with pytest.raises(RuntimeError, match="hold the same part, but their shards differ"):
        x.load_local_shards_(shards)
    shards[0].data = host
    with pytest.raises(RuntimeError, match=r"float32 \[3, 3\], with its padding"):
        x.load_local_shards_(shards)
    assert torch.equal(x.cpu(), -host) and xs.wrap_if_sharded(x.global_tensor).sharding_spec == before
    whole = xs.clear_sharding(x)
    assert xs.wrap_if_sharded(whole) is whole and [shard.indices for shard in x.local_shards] == [...] * 4
    with pytest.raises(RuntimeError, match="whole on every device"):
        x.load_local_shards_(x.local_shards)


def check_placements_and_redistribution():
    from torch.distributed.tensor import DeviceMesh, Partial, Replicate, Shard, distribute_tensor

    mesh, host = DeviceMesh("xla", [[3, 2], [1, 0]]), torch.randn(4, 8, requires_grad=True)
    x = distribute_tensor(host, mesh, [Shard(1), Shard(1)])
    assert x.is_leaf and x.global_tensor.requires_grad and x.sharding_spec == "{devices=[1,4]3,2,1,0}"
    assert x.placements == nn.Parameter(x).placements == copy.deepcopy(x).placements == (Shard(1), Shard(1))
    assert x._spec.mesh.mesh.tolist() == [[3, 2], [1, 0]]
    y = x.redistribute(xs.get_1d_mesh(), [Shard(0)])
    assert (y.partition_spec, y.sharding_spec, x.sharding_spec) == ((0, None), ROWS, "{devices=[1,4]3,2,1,0}")
    assert x.redistribute(placements=[Replicate()] * 2).sharding_spec == WHOLE
    y.full_tensor().square().sum().backward()
    expect_close([y, x.grad, x.to_local().grad], [host, 2 * host, 2 * host])
    for error, message, placements in [
        (IndexError, "rank 2 lacks", [Shard(2), Replicate()]),
        (ValueError, "a placement for each axis", [Shard(0)]),
        (NotImplementedError, "Partial", [Partial(), Shard(0)]),
    ]:
        with pytest.raises(error, match=message):
            x.redistribute(mesh, placements)
    with pytest.raises(ValueError, match="has no placements"):
        _ = (x + x).placements


def check_distributing_a_module_in_place():
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor, init_device_mesh

    mesh, model = init_device_mesh("xla", (4,)), nn.Linear(3, 8)
    twin = distribute_module(
        copy.deepcopy(model),
        mesh,
        lambda _, module, mesh: distribute_tensor(module.weight, mesh, [Shard(0)]),
        output_fn=lambda output, mesh: output.cpu(),
    )
    assert spec_of(twin.weight) == ROWS
    torch.testing.assert_close(twin(torch.ones(2, 3).to("xla")), model(torch.ones(2, 3)))
    with pytest.raises(ValueError, match="input_fn must take the module"):
        distribute_module(model, mesh, input_fn=lambda inputs: inputs)


# ---- Batches ----


def check_a_minibatch_in_one_process():
    spec, batch = xs.ShardingSpec(xs.Mesh([1, 0, 3, 2], (2, 2)), (1, 0), minibatch=True), torch.randn(6, 5)
    ((x, y),) = pl.MpDeviceLoader([(batch, torch.arange(3))], "xla", input_sharding=spec)
    assert torch.equal(x.cpu(), batch) and (spec_of(x), spec_of(y)) == ("{devices=[2,2]1,3,0,2}", WHOLE)
    with pytest.raises(RuntimeError, match=r"shape \[5, 5\] is to be cut in 2"):
        list(pl.MpDeviceLoader([batch[:5]], "xla", input_sharding=spec))


# ---- Compiling ----


def check_marks_inside_torch_compile():
    def function(x):
        mesh, doubled = xs.get_1d_mesh("all"), x * 2
        if torch_xla.runtime.is_spmd():
            xs.mark_sharding(doubled, mesh, ("all", None))
        marked = xs.mark_sharding(x + 1, mesh, (None, 0))
        gathered = xs.clear_sharding(doubled + 1)
        return doubled.square(), (marked * 3).global_tensor, gathered, marked

    for options in {"backend": "openxla"}, {"dynamic": True}:
        torch._dynamo.reset()
        compiled = torch.compile(function, fullgraph=True, **options)
        met.clear_counters()
        for host in torch.randn(2, 4, 8):
            results = compiled(host.to("xla"))
            assert [spec_of(result) for result in results] == [ROWS, COLUMNS, WHOLE, COLUMNS]
            expect_close(results, (4 * host**2, 3 * host + 3, 2 * host + 1, host + 1))
        assert met.counter_value("DynamoReplay") == 2 and results[3].partition_spec == (None, 0)


def check_a_compiled_mark_on_an_argument_lasts():
    mesh = xs.get_1d_mesh()

    @torch.compile(backend="openxla", fullgraph=True)
    def function(x, y, z):
        xs.mark_sharding(x, mesh, (0, None))
        torch.ops.xla.dynamo_mark_sharding(y.t(), [0, 1, 2, 3], [4], "('all',)", "('all', None)")
        return z * 2

    for host in torch.randn(2, 4, 4):
        x, y, z = host.to("xla"), host.to("xla"), xs.mark_sharding(host.to("xla"), mesh, (None, 0))
        result = function(x, y, z)
        assert [spec_of(x), spec_of(y), result.sharding_spec] == [ROWS, COLUMNS, COLUMNS]
        expect_close([x, y, result], [host, host, host * 2])


class Marking(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def block(self, x):
        hidden = self.up(x).tanh()  # Whose gradient reads this very tensor.
        if not x.is_xla:
            return self.down(hidden)
        hidden = xs.mark_sharding(hidden, xs.get_global_mesh(), (None, "fsdp"))
        weight = xs.mark_sharding_with_gradients(self.down.weight, xs.get_global_mesh(), ("fsdp", None))
        return nn.functional.linear(hidden, weight, self.down.bias)

    def forward(self, x):
        return checkpoint(self.block, self.block(x), use_reentrant=False)


def expect_training(wrap_model, wrap_step):
    xs.set_global_mesh(xs.get_1d_mesh("fsdp"))
    model, x = Marking(), torch.randn(8, 4)
    twin = copy.deepcopy(model).to("xla")

    def step(net, x, optimizer):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()

    for net, batch, run in (model, x, step), (wrap_model(twin), x.to("xla"), wrap_step(step)):
        optimizer = torch.optim.SGD(net.parameters(), 0.5)
        for _ in range(2):
            run(net, batch, optimizer)
    expect_close(twin.state_dict(), model.state_dict())
    return twin


def check_training_through_torch_compile():
    with mock.patch.object(compiler, "ReplayedGraph", wraps=compiler.ReplayedGraph) as compiled:
        twin = expect_training(partial(torch.compile, backend="openxla", fullgraph=True), lambda step: step)
    assert spec_of(twin.down.weight.grad) == spec_of(twin.up.weight.grad) == ROWS
    # The backward pass marks the activation that the checkpoint computes again.
    assert "xla.mark_sharding.default(tanh" in compiled.call_args.args[0].code and compiled.call_count == 2


def check_training_fsdp_in_one_graph():
    def wrap(net):
        xs.apply_backward_optimization_barrier(net.down)
        return SpmdFullyShardedDataParallel(net)

    twin = expect_training(wrap, lambda step: torch_xla.compile(step, full_graph=True))
    assert spec_of(twin.down.weight) == COLUMNS
    with pytest.raises(TypeError, match="needs a module"):
        xs.apply_backward_optimization_barrier(twin.down.weight)


def check_a_backward_barrier_changes_no_gradient_at_any_length():
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    twin = copy.deepcopy(net).to("xla")
    xs.mark_sharding(twin[2].weight, xs.get_1d_mesh(), (0, None))
    xs.apply_backward_optimization_barrier(twin[2])
    met.clear_all()
    for length in range(3, 11):
        for model in (net, twin):
            model.zero_grad()
            model(torch.linspace(-1, 1, 4 * length).view(-1, 4).to(model[0].bias.device)).mean().backward()
        text = torch_xla._XLAC._get_xla_tensors_hlo([twin[0].weight.grad])
        assert re.search(r"optimization_barrier.*8x8xf32", text), text
        expect_close([p.grad for p in twin.parameters()], [p.grad for p in net.parameters()])
    assert met.counter_value("PaddedStep") >= 5


MODULE = sys.modules[__name__]
CHECKS = checks_of(MODULE)


@pytest.fixture(scope="module")
def outcomes():
    return run_checks(MODULE, 4, CHECKS, XLA_USE_SPMD="1")


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_devices(outcomes, name):
    assert not outcomes[name], outcomes[name]
