"""Checks of the "xla" backend of `torch.distributed`."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import jobs
from support.harness import no_fallback
from torch.nn.parallel import DistributedDataParallel

import lazuli
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend  # noqa: F401
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

same = functools.partial(torch.testing.assert_close, check_device=False)


def values(*shape):
    everyone = [jobs.seeded(*shape, seed=rank) for rank in range(dist.get_world_size())]
    return everyone[dist.get_rank()].to("xla"), everyone


def empty(*shape):
    return torch.empty(shape, device="xla")


def check_the_group_is_the_job():
    assert (dist.get_rank(), dist.get_world_size()) == (xr.global_ordinal(), xr.world_size())
    assert dist.get_backend() == dist.group.WORLD.name() == "xla"
    dist.barrier()


def check_reductions():
    rank, size = dist.get_rank(), dist.get_world_size()
    for op, reduce in [
        (dist.ReduceOp.SUM, torch.sum),
        (dist.ReduceOp.AVG, torch.mean),
        (dist.ReduceOp.MAX, torch.amax),
    ]:
        mine, everyone = values(size, 3)
        expected, part, other_part, at_root = (
            reduce(torch.stack(everyone), 0),
            empty(1, 3),
            empty(3),
            mine.clone(),
        )
        dist.reduce_scatter_tensor(part, mine, op), dist.reduce_scatter(other_part, list(mine), op)
        dist.reduce(at_root, 1, op)
        dist.all_reduce(mine, op, async_op=True).wait()
        same((mine, part[0], other_part), (expected, expected[rank], expected[rank]))
        same(at_root, expected if rank == 1 else everyone[rank])


def check_moves():
    rank, size = dist.get_rank(), dist.get_world_size()
    mine, everyone = values(size, 2)
    listed, whole, swapped, part = (
        [empty(size, 2) for _ in everyone],
        empty(size * size, 2),
        empty(size, 2),
        empty(2),
    )
    at_root = [empty(size, 2) for _ in everyone] if rank == 1 else None
    dist.all_gather(listed, mine), dist.all_gather_into_tensor(whole, mine), dist.gather(mine, at_root, 1)
    dist.all_to_all_single(swapped, mine), dist.scatter(part, list(mine) if rank == 1 else None, 1)
    dist.broadcast(mine, 1)
    same((listed, whole, at_root or everyone), (everyone, torch.cat(everyone), everyone))
    same((swapped, part, mine), (torch.stack(everyone)[:, rank], everyone[1][rank], everyone[1]))


def check_uneven_all_to_all():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    received = empty(rank * len(ranks))
    dist.all_to_all_single(
        received, torch.full([sum(ranks)], rank + 0.5).to("xla"), [rank] * len(ranks), list(ranks)
    )
    assert received.tolist() == [other + 0.5 for other in ranks for _ in range(rank)]


def check_uneven_gather_integer_mean_and_scaled_sum():
    rank, size = dist.get_rank(), dist.get_world_size()
    parts, counts, ones = (
        [empty(other) for other in range(size)],
        torch.tensor([2**40 + 1]).to("xla"),
        empty(2),
    )
    dist.all_gather(parts, torch.full([rank], rank + 0.5).to("xla"))
    (
        dist.all_reduce(counts, dist.ReduceOp.AVG),
        dist.all_reduce(ones.fill_(1), dist._make_nccl_premul_sum(0.5)),
    )
    assert [part.tolist() for part in parts] == [[other + 0.5] * other for other in range(size)]
    assert (counts.item(), ones.tolist()) == (2**40 + 1, [size / 2] * 2)
    if hasattr(dist, "gather_single"):
        whole = empty(size) if rank == 1 else None
        dist.gather_single(empty(1).fill_(rank), whole, dst=1)
        assert whole is None or whole.tolist() == list(range(size))
    with pytest.raises(ValueError, match=r"\[5\] does not hold"):
        dist.all_gather_into_tensor(empty(5), empty(2))


def check_large_tensors_where_memory_cannot_be_shared():
    rank, size = dist.get_rank(), dist.get_world_size()
    (mine, everyone), group = values(size, 400_000), dist.new_group()
    mine, whole, part = mine.cpu(), torch.empty(size * size, 400_000), torch.empty(1, 400_000)
    with mock.patch(
        "os.memfd_create", side_effect=PermissionError if rank == 1 else os.memfd_create
    ) as create:
        dist.all_gather_into_tensor(whole, mine, group), dist.reduce_scatter_tensor(part, mine, group=group)
        dist.all_reduce(mine, group=group)
    assert create.call_count == 1
    same((whole, part[0], mine), (torch.cat(everyone), sum(everyone)[rank], sum(everyone)))


def check_objects_subgroups_and_pairs():
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    found = [None] * (last + 1)
    dist.all_gather_object(found, "x" * rank)
    assert found == ["x" * other for other in range(last + 1)]
    (mine, everyone), ends = values(3), dist.new_group([0, last])
    if rank in (0, last):
        dist.all_reduce(mine, group=ends)
        dist.send(mine * 2, 0) if rank else dist.recv(mine, last)
        same(mine, (everyone[0] + everyone[last]) * (1 if rank else 2))


def check_ddp_trains_as_one_cpu():
    for as_views in (False, True):
        model = jobs.make_model(seed=dist.get_rank()).to("xla")
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=as_views, bucket_cap_mb=0.0002)
        with no_fallback():
            jobs.train(wrapped, jobs.own_batches())
        jobs.assert_as_on_one_cpu(model.state_dict())


def check_ddp_with_buffers_unused_weights_and_xm():
    model = jobs.make_model()
    model[0].register_buffer("origin", torch.tensor([dist.get_rank()]))
    model[0].unused = torch.nn.Parameter(torch.ones(2))
    wrapped = DistributedDataParallel(model.to("xla"), find_unused_parameters=True)
    state = jobs.train(wrapped, jobs.own_batches(), xm.optimizer_step).module.state_dict()
    assert (state.pop("0.origin").tolist(), state.pop("0.unused").tolist()) == ([0], [1, 1])
    jobs.assert_as_on_one_cpu(state)


def check_ddp_with_sparse_gradients():
    table = DistributedDataParallel(torch.nn.Embedding(20, 1, sparse=True).to("xla"))
    table(torch.arange(dist.get_rank() + 1, device="xla") + 1).sum().backward()
    grad, size = table.module.weight.grad.coalesce().cpu(), dist.get_world_size()
    assert grad.indices().tolist() == [list(range(1, size + 1))]
    torch.testing.assert_close(grad.values()[:, 0], torch.arange(size, 0, -1) / size)


def check_a_disagreement_is_named():
    with pytest.raises(lazuli.RankMismatchError, match=r"rank 1: dist.barrier\(\) at .*process_group.py"):
        dist.barrier() if dist.get_rank() == 1 else dist.all_reduce(empty(2))


def main(index):
    dist.init_process_group("xla", init_method="xla://")
    jobs.run_checks(globals())
    dist.destroy_process_group()


if __name__ == "__main__":
    xmp.spawn(main, start_method="fork")
