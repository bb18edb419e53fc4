"""One mesh over the made-up TPU of two hosts. Each runs this with no launcher, as on a pod."""

import io
import os
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import jobs

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.experimental.distributed_checkpoint as xc
import torch_xla.runtime as xr
from lazuli import RankError, sharding
from lazuli.sharding import Sharding

ROWS = Sharding((4, 1), (0, 1, 2, 3))


def mesh():
    return xs.Mesh(range(4), (2, 2), ("data", "model"))


def runs():
    torch_xla.sync(wait=True)
    return (met.metric_data("ExecuteTime") or [0])[0]


def of_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def split(host):
    tensor = host.to("xla")
    sharding.shard(tensor, ROWS)
    return tensor


def check_the_processes_are_one_replica_on_four_devices():
    own = int(os.environ["TPU_WORKER_ID"])
    assert (xr.process_index(), xr.process_count(), xr.host_index()) == (own, 2, own)
    assert (xr.global_ordinal(), xr.world_size(), xr.global_device_count()) == (0, 1, 1)
    assert (xr.global_runtime_device_count(), xr.addressable_runtime_device_count()) == (4, 2)
    assert sharding.local_devices() == [1 - own, 3 - own]
    assert xr.global_runtime_device_attributes() == [
        {"name": f"TPU:{device}", "coords": [device % 2, device // 2, 0], "process_index": 1 - device % 2}
        for device in range(4)
    ]


def check_unseeded_processes_draw_the_same_numbers():
    first, second = of_both((torch.rand(4).tolist(), torch.rand(4, device="xla").tolist()))
    assert first == second


def check_training_matches_one_cpu():
    model, compiles = jobs.make_model().to("xla"), []
    xs.mark_sharding(model[3].weight, mesh(), ("model", "data"))  # Its 7 rows do not divide.
    before, optimizer = sharding.sharding_of(model[3].weight), jobs.make_optimizer(model)
    images = xs.ShardingSpec(mesh(), (("data", "model"), None, None, None))
    for batch in pl.MpDeviceLoader([jobs.batch(step) for step in range(4)], "xla", input_sharding=images):
        jobs.train(model, [batch], xm.optimizer_step, optimizer)
        torch_xla.sync()
        compiles.append(met.counter_value("UncachedCompile"))
    assert compiles[1] == compiles[3], compiles
    assert sharding.sharding_of(model[3].weight) == before
    jobs.assert_as_on_one_cpu(model.state_dict(), steps=4)


def check_a_process_writes_and_reads_only_its_own_parts():
    host, tensor = torch.arange(21.0).view(7, 3), torch.empty(7, 3, device="xla")
    parts = {device: host[ROWS.indices(host.shape, device)] for device in sharding.local_devices()}
    sharding.write_shards(tensor, ROWS, parts)
    assert tensor.mul_(2).sum().item() == 2 * host.sum()
    before = runs()
    for device in parts if xr.process_index() else ():  # It needs no other process.
        assert torch.equal(sharding.read_shard(tensor, device), 2 * parts[device])
    assert runs() == before
    with pytest.raises(ValueError, match="not one of this process's"):
        sharding.read_shard(tensor, xr.process_index())


def check_reading_a_whole_tensor_gathers_it():
    host = torch.randn(7, 3, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    tensor = split(host)
    for view in (lambda t: t, lambda t: t.mH, lambda t: t[6, 1]):
        assert torch.equal(view(tensor).cpu(), view(host))
    assert sharding.sharding_of(tensor) == ROWS
    # Each process has a device for each tile of this one, so it needs no step.
    sharding.shard(tensor, Sharding((1, 2), (0, 0, 1, 1)))
    before = runs()
    assert torch.equal(tensor.cpu(), host) and runs() == before
    with warnings.catch_warnings(action="ignore"):  # It runs on the host.
        counts = torch.histogram(split(host.real.clone()), 4).hist
    assert torch.equal(counts.cpu(), torch.histogram(host.real, 4).hist)


def check_sizes_that_change():
    for rows in 8, 12, 20:
        host = jobs.seeded(rows, 2, seed=rows)
        torch.testing.assert_close(split(host).softmax(0).cpu(), host.softmax(0))


def check_one_process_saves_what_all_gather():
    host, file = torch.arange(21.0).view(7, 3), io.BytesIO()
    xm.save({"weight": split(host)}, file, global_master=True)
    assert [size > 0 for size in of_both(file.tell())] == [True, False]
    assert xr.process_index() or torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"], host)


def check_each_process_loads_its_rows_of_a_batch():
    grid, own = xs.HybridMesh((1, 2), (2, 1), ("data", "model")), xr.process_index()
    assert grid.get_logical_mesh()[own].tolist() == sharding.local_devices()
    whole = torch.arange(18.0).view(6, 3), torch.arange(6)
    spec = xs.ShardingSpec(grid, ("data", "model"), minibatch=True)
    (batch,) = pl.MpDeviceLoader([[rows.chunk(2)[own] for rows in whole]], "xla", input_sharding=spec)
    torch.testing.assert_close(batch, whole, check_device=False)
    marked = xs.wrap_as_sharded_tensor(batch[0])
    shards = marked.local_shards
    assert [shard.indices[0].start for shard in shards] == [3 * own] * 2
    for shard in shards:
        shard.data.neg_()
    marked.load_local_shards_(shards)
    assert torch.equal(marked.cpu(), -whole[0])
    with pytest.raises(ValueError, match="gives the same rows to several"):
        xs.ShardingSpec(grid, ("model", None), minibatch=True).upload(whole[0])


def check_a_checkpoint_of_both_processes():
    def state(host, spec):
        def part(values):
            return xs.ShardingSpec(mesh(), spec).upload(values)

        return {
            "weight": part(host),
            "one element": part(host[:1, :1]),
            "pending": part(host) * 2,
            "views": [part(host)[2:].t(), part(host).view(-1), host.to("xla")[1:]],
            "whole": host.to("xla"),
            "filled": torch.full((3,), host[0, 1].item(), device="xla"),
        }

    host = torch.arange(21.0).view(7, 3) + 1
    with tempfile.TemporaryDirectory() as own:
        manager = xc.CheckpointManager(of_both(own)[0], 1)
        manager.save(0, state(host, ("data", "model")))
        manager.save_async(1, state(host, ("model", None)))
        for step in 0, 1:
            manager.restore(step, loaded := state(host * 0, (None, ("model", "data"))))
            torch.testing.assert_close(loaded, state(host, (None, None)))
        dist.barrier()


def check_a_bad_index_in_one_process_is_raised_in_both_at_one_line():
    table, rows = torch.ones(5, 2).to("xla"), torch.tensor([[0], [1], [9], [2]]).repeat(1, 8)
    kept, markers = F.embedding(split(rows), table), 0
    with pytest.raises(IndexError, match="out of"):
        for _ in range(5):
            torch_xla.sync()
            markers += 1
            table.neg_()
    assert of_both(markers) == [2, 2]
    del kept


def check_explicit_collectives_go_through_the_host():
    group, whole = dist.new_group(backend="xla"), torch.ones(8, 3).to("xla")
    assert torch.equal(xm.all_reduce("sum", whole).cpu(), torch.ones(8, 3))  # There is one replica.
    dist.all_reduce(whole, group=group)
    assert torch.equal((whole * split(torch.ones(8, 3))).cpu(), torch.full((8, 3), 2.0))


def expect_refusal(message, diverge):
    weight = split(torch.ones(8, 3))
    with pytest.raises(RankError, match=message):
        diverge(weight, xr.process_index())
        torch_xla.sync()
    assert torch.equal(weight.cpu(), torch.ones(8, 3))


def check_processes_that_diverge_lose_only_that_step():
    expect_refusal("0 and 1 recorded different steps", lambda x, own: x.neg_() if own else x.exp_())
    expect_refusal("different numbers", lambda x, own: x.mul_(3.0 + own))
    expect_refusal(
        "uploaded different values", lambda x, own: x.add_(torch.full((8, 3), own + 0.0).to("xla"))
    )
    columns = xs.ShardingSpec(mesh(), (None, "data"))  # Both processes hold each tile.
    expect_refusal(
        "uploaded different", lambda x, own: x.add_(columns.upload(torch.full((8, 3), own + 0.0), "xla"))
    )

    def draw(x, own):
        torch.manual_seed(own)
        x.normal_()

    expect_refusal("such as a seed", draw)


def check_a_step_that_the_other_process_never_takes():
    """The last, since it ends the job."""
    tensor = split(torch.ones(8, 3))
    if xr.process_index() == 0:
        with pytest.raises(RankError, match="a step of SPMD"):
            tensor.cpu()


if __name__ == "__main__":
    torch.set_num_threads(1)
    xr.use_spmd()
    dist.init_process_group("gloo", init_method="xla://")
    jobs.run_checks(globals())
