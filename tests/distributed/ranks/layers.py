"""Checks of the layers that span ranks, of bucketized collectives, and of `xm.send`.

PYTHONPATH=tests CPU_NUM_DEVICES=4 python tests/distributed/ranks/layers.py
"""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support import jobs
from support.harness import no_fallback
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr


def assert_close(actual, expected, **tolerances):
    tolerances = {"rtol": 1e-4, "atol": 1e-4} | tolerances
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


def assert_normalizes_as_one_cpu(layer, oracle, x, sizes=None, ranks=None, **tolerances):
    """`x` is the batch of `ranks`, who have `sizes` samples of it."""
    ranks = ranks or range(xr.world_size())
    sizes, position = sizes or [len(x) // len(ranks)] * len(ranks), ranks.index(xr.global_ordinal())
    layer, oracle = jobs.fill(layer).to("xla"), jobs.fill(oracle)
    for step in range(2):
        whole = (x * (step + 1) + step).requires_grad_()
        mine = whole.detach().split(sizes)[position].to("xla").requires_grad_()
        grad = jobs.seeded(*x.shape, seed=step).to(x.dtype)
        with no_fallback():
            y = layer(mine)
            y.backward(grad.split(sizes)[position].to("xla"))
        expected = oracle(whole)
        expected.backward(grad)
        assert_close(y, expected.split(sizes)[position], **tolerances)
        assert_close(mine.grad, whole.grad.split(sizes)[position], **tolerances)
        assert not mine.numel() or y.stride() == mine.grad.stride() == mine.stride()
    for parameter, wanted in zip(layer.parameters(), oracle.parameters(), strict=True):
        assert_close(xm.all_reduce("sum", parameter.grad, groups=[list(ranks)]), wanted.grad, **tolerances)
    state = layer.state_dict()
    assert_close(state, {name: oracle.state_dict()[name] for name in state}, **tolerances)
    assert_close(layer.eval()(x.to("xla")), oracle.eval()(x), **tolerances)


def normalized_model(norm):
    layers = nn.Conv2d(2, 3, 3), norm(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 5)
    return jobs.fill(nn.Sequential(*layers))


def check_both_sync_batch_norms_need_no_process_group():
    for norm in (xf.SyncBatchNorm, nn.SyncBatchNorm):
        assert_normalizes_as_one_cpu(norm(3), nn.BatchNorm1d(3), jobs.seeded(8, 3, seed=0))
        model = jobs.train(normalized_model(norm).to("xla"), jobs.own_batches(), xm.optimizer_step)
        state = {"1.num_batches_tracked": torch.tensor(jobs.STEPS)} | model.state_dict()
        jobs.assert_as_on_one_cpu(state, normalized_model(nn.BatchNorm2d))
    with pytest.raises(ValueError, match=r"expected \[batch, 3, ...\], not \[2, 4\]"):
        xf.SyncBatchNorm(3)(torch.ones(2, 4))
    with pytest.raises(ValueError, match="on the xla device, not on cpu"):
        xf.SyncBatchNorm(3)(torch.ones(2, 3))


def check_sync_batch_norm_with_each_option():
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    x = jobs.seeded(8, 3, 2, 5, seed=0)
    for options in ({"momentum": None}, {"affine": False, "eps": 0.5}, {"track_running_stats": False}):
        assert_normalizes_as_one_cpu(nn.SyncBatchNorm(3, **options), nn.BatchNorm2d(3, **options), x)
    last = x.contiguous(memory_format=torch.channels_last)
    assert_normalizes_as_one_cpu(nn.SyncBatchNorm(3), nn.BatchNorm2d(3), last)
    assert_normalizes_as_one_cpu(nn.SyncBatchNorm(3), nn.BatchNorm2d(3), x + 1000, atol=5e-3)
    assert_normalizes_as_one_cpu(nn.SyncBatchNorm(3), nn.BatchNorm3d(3), x[..., None].bfloat16(), atol=0.1)
    with torch.autocast("xla", torch.bfloat16):
        y = normalized_model(nn.SyncBatchNorm)[:2].to("xla")(jobs.own_batches()[0][0].to("xla"))
    expected = normalized_model(nn.BatchNorm2d)[:2](jobs.batch(0)[0]).chunk(xr.world_size())
    assert_close(y, expected[xr.global_ordinal()].bfloat16(), atol=0.05)


def check_sync_batch_norm_with_uneven_and_empty_batches():
    size = xr.world_size()
    for sizes in ([1, 5, 2, 3][:size], [0, 4, 1, 0][:size]):
        x = jobs.seeded(sum(sizes), 3, seed=0)
        assert_normalizes_as_one_cpu(nn.SyncBatchNorm(3), nn.BatchNorm1d(3), x, sizes)
    narrow = jobs.seeded(4, 3, 2, seed=0).bfloat16()
    assert_normalizes_as_one_cpu(
        nn.SyncBatchNorm(3), nn.BatchNorm1d(3), narrow, [4, 0, 0, 0][:size], atol=0.1
    )
    layer = nn.SyncBatchNorm(3).to("xla")
    assert layer(torch.ones(0, 3, device="xla")).shape == (0, 3)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)


def check_sync_batch_norm_in_groups_and_under_ddp():
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    rank, halves = xr.global_ordinal(), [range(first, xr.world_size(), 2) for first in (0, 1)]
    group = [dist.new_group(list(half)) for half in halves][rank % 2]
    x, layer = jobs.seeded(6, 3, seed=rank % 2), nn.SyncBatchNorm(3, process_group=group)
    assert_normalizes_as_one_cpu(layer, nn.BatchNorm1d(3), x, ranks=halves[rank % 2])

    plain = normalized_model(nn.BatchNorm2d)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to("xla")
    with no_fallback():
        jobs.train(DistributedDataParallel(model), jobs.own_batches())
    jobs.assert_as_on_one_cpu(model.state_dict(), plain)


def check_sync_batch_norm_under_torch_compile():
    model = normalized_model(nn.SyncBatchNorm).to("xla")
    jobs.train(torch.compile(model, backend="openxla"), jobs.own_batches(), xm.optimizer_step)
    jobs.assert_as_on_one_cpu(model.state_dict(), normalized_model(nn.BatchNorm2d))


def check_sync_batch_norm_in_one_graph_reads_nothing():
    model = normalized_model(nn.SyncBatchNorm).to("xla")
    step = functools.partial(
        jobs.train, model, update=xm.optimizer_step, optimizer=jobs.make_optimizer(model)
    )
    met.clear_all()
    for batch in jobs.own_batches():
        torch_xla.compile(step, full_graph=True)([batch])
    assert met.metric_data("TransferFromDeviceTime") is None
    jobs.assert_as_on_one_cpu(model.state_dict(), normalized_model(nn.BatchNorm2d))


def check_distributed_mm():
    rank, size = xr.global_ordinal(), xr.world_size()
    w, xs = jobs.seeded(3, 2 * size, seed=0).requires_grad_(), jobs.seeded(size, 2 * size, 5, seed=1)
    (w @ xs.requires_grad_()).square().sum().backward()
    for split in (1, 2):
        part, x = (t.detach().to("xla").requires_grad_() for t in (w.chunk(size, 1)[rank], xs[rank]))
        (y := xf.distributed_mm(part, x, split)).square().sum().backward()
        assert_close(
            [y, x.grad, part.grad], [w @ xs[rank], xs.grad[rank], w.grad.chunk(size, 1)[rank] / size]
        )
    with pytest.raises(ValueError, match=r"cannot multiply . parts of \[3, 2\]"):
        xf.distributed_mm(part, x[1:])

    (xf.AllReduceSumLayer.apply(x := torch.ones(2, device="xla", requires_grad=True)) * rank).sum().backward()
    assert x.grad.tolist() == [sum(range(size))] * 2


def check_buckets_give_what_single_calls_do():
    rank, size = xr.global_ordinal(), xr.world_size()
    shapes = {(4, 8): torch.float32, (8, 4, 2): torch.float32, (4, 4): torch.int64, (4, 0, 4): torch.float32}
    tensors = [(jobs.seeded(*shape, seed=rank) * 9).to("xla", dtype) for shape, dtype in shapes.items()]
    halves = [list(range(size))[first::2] for first in (0, 1)]
    for cap, (dim, groups) in itertools.product((0, 160), ((0, None), (-1, halves))):
        count = len(groups[0]) if groups else size
        gathered = [xm.all_gather(tensor, dim, groups) for tensor in tensors]
        assert_close(xm.all_gather_bucketized(tensors, dim, groups, bucket_cap_mb=cap), gathered)
        arguments = "max", tensors[:3], 1, dim, count, groups
        expected = xm.reduce_scatter(*arguments)
        outputs = [torch.zeros_like(tensor) for tensor in expected]
        assert_close(
            [xm.reduce_scatter_bucketized(*arguments, outputs, bucket_cap_mb=cap), outputs], [expected] * 2
        )
    means = [xm.all_reduce("sum", tensor, 1 / size) for tensor in tensors[:2]]
    xm.all_reduce_bucketized_gradients(reversed(tensors[:2]), 1 / size, None, True, 1)
    assert_close(tensors[:2], means)
    assert xm.all_gather_bucketized([torch.tensor(rank, device="xla")])[0].tolist() == list(range(size))
    with pytest.raises(TypeError, match="takes a list of tensors"):
        xm.all_gather_bucketized(tensors[0])
    with pytest.raises(ValueError, match=r"\[3\] does not divide"):
        xm.reduce_scatter_bucketized("sum", [torch.ones(3, device="xla")], 1, 0, size)


def check_a_tensor_is_passed_down_the_ranks():
    rank, size = xr.global_ordinal(), xr.world_size()
    x = torch.zeros(3, device="xla")
    if rank > 0:
        assert xm.recv(x, rank - 1) is x
    if rank < size - 1:
        assert xm.send(x + rank + 1, channel_id=rank + 1).tolist() == [sum(range(rank + 2))] * 3
    torch_xla.sync()
    assert x.tolist() == [sum(range(rank + 1))] * 3
    xm.send(x := torch.tensor([rank], device="xla"), (rank + 1) % size)  # All send first.
    assert xm.recv(x, (rank - 1) % size).tolist() == [(rank - 1) % size]
    if size == 2:
        assert (xm.recv if rank else xm.send)(x, 7).tolist() == [1]
    else:
        with pytest.raises(ValueError, match="must be the rank at the other end"):
            xm.send(x, rank)


def main(index):
    jobs.run_checks(globals())


if __name__ == "__main__":
    xmp.spawn(main, start_method="fork")
