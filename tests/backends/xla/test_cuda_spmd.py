"""SPMD across two processes, with the real CUDA plugin on the stand-in driver. No kernel runs."""

import os

import null_cuda
import pytest
import torch
from null_cuda import host

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from lazuli import RankError, sharding
from lazuli.ranks import jobs

pytestmark = [pytest.mark.cuda_plugin, pytest.mark.xdist_group("null_cuda")]


def share_a_mesh(rank, loads):
    if "XLA_USE_SPMD" not in os.environ:
        assert torch.ones(2).to("xla").device.type == "xla" and xr.world_size() == 2
        xr.use_spmd()
    assert (xr.world_size(), xr.global_ordinal(), xr.process_count(), xr.process_index()) == (1, 0, 2, rank)
    assert (xr.global_runtime_device_count(), sharding.local_devices()) == (2, [rank])
    attributes = xr.global_runtime_device_attributes()
    assert [(own["name"], own["process_index"], own["compute_capability"][:3]) for own in attributes] == [
        ("CUDA:0", 0, "9.0"),
        ("CUDA:1", 1, "9.0"),
    ]
    source, before = torch.arange(4096.0).view(64, 64), null_cuda.copied_bytes()
    weight = xs.ShardingSpec(xs.get_1d_mesh(), (0, None)).upload(source, "xla")
    assert torch.equal(sharding.read_shard(weight, rank), source.chunk(2)[rank])
    copied = {way: size - before[way] for way, size in null_cuda.copied_bytes().items()}
    assert copied == {"up": source.nbytes // 2, "down": source.nbytes // 2, "within": 0}

    result = weight.tanh()
    torch_xla.sync(wait=True)
    assert null_cuda.calls("cuGraphLaunch") == 1
    assert sharding.sharding_of(result) == sharding.sharding_of(weight) == ((2, 1), (0, 1))
    weight.neg_()  # No kernel runs, so what follows is the donated memory.
    assert torch.equal(sharding.read_shard(weight, rank), source.chunk(2)[rank])
    assert (met.counter_value("PersistentCacheHit") or 0) == loads
    with pytest.raises(RankError, match="recorded different steps"):
        result = weight.exp() if rank else weight.sin()
        torch_xla.sync()
    assert null_cuda.calls("cuGraphLaunch") == 2
    del result

    assert null_cuda.calls("ncclCommInitRankConfig") == 0
    assert weight.cpu().shape == source.shape and null_cuda.calls("ncclAllGather") == 1
    weight.sum().item()
    assert null_cuda.calls("ncclAllReduce") == 1
    first = int(jobs.exchange_among_processes("the test", str(os.getpid()).encode())[0])
    assert null_cuda.communicator() == (2, rank, first)


def two_ranks(loads):
    xmp.spawn(share_a_mesh, (loads,), nprocs=2, start_method="fork")


def test_two_processes_share_a_mesh_and_load_its_step_from_the_disk_cache(tmp_path):
    variables = {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "LAZULI_DISK_CACHE_MIB": 8,
        "XLA_PERSISTENT_CACHE_PATH": tmp_path,
    }
    assert host.call(two_ranks, 0, **variables).printed == ""
    assert host.call(two_ranks, 2, XLA_USE_SPMD=1, **variables).printed == ""


def refuse_spmd(rank):
    with pytest.raises(RuntimeError, match="some of them share a GPU"):
        xr.use_spmd()


def two_ranks_on_one_gpu():
    xmp.spawn(refuse_spmd, nprocs=2, start_method="fork")


def test_processes_that_share_a_gpu_are_refused():
    assert host.call(two_ranks_on_one_gpu).printed == ""


def train_on_four():
    xr.use_spmd()
    mesh = xs.Mesh([2, 0, 3, 1], (2, 2), ("data", "model"))
    layers = torch.nn.Embedding(9, 8), torch.nn.Conv1d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(24, 7)
    model = torch.nn.Sequential(*layers).to("xla")
    xs.mark_sharding(model[3].weight, mesh, ("model", "data"))  # Its 7 rows do not divide.
    before, optimizer = sharding.sharding_of(model[3].weight), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        batch = xs.ShardingSpec(mesh, ("data", None)).upload(torch.zeros(6, 3, dtype=torch.int64), "xla")
        outputs = model(batch)
        outputs.square().sum().backward()
        optimizer.step()
        torch_xla.sync(wait=True)
    assert sharding.sharding_of(model[3].weight) == before and sharding.sharding_of(outputs).parts == (2, 1)
    assert model[3].weight.cpu().shape == (7, 24) and null_cuda.calls("ncclAllReduce")
    return met.counter_value("UncachedCompile"), met.counter_value("PortableRecompile")


def test_shardy_divides_a_training_step_without_a_warning():
    counts, printed = host.call(train_on_four, CUDA_VISIBLE_DEVICES="0,1,2,3", TF_CPP_MIN_LOG_LEVEL=1)
    assert counts == [1, None] and "GSPMD" not in printed
