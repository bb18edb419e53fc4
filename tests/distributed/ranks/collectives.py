"""Checks of `xm`'s collectives, the same for processes and threads.

PYTHONPATH=tests CPU_NUM_DEVICES=3 python tests/distributed/ranks/collectives.py {fork,spawn,threads,launch}
"""

import functools
import io
import operator
import os
import sys

import pytest
import torch
from support import jobs
from support.harness import no_fallback

import lazuli
import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.data_parallel as dp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

same = functools.partial(torch.testing.assert_close, check_device=False, equal_nan=True)
REDUCTIONS = {"sum": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}
BITWISE = {"and": torch.bitwise_and, "or": torch.bitwise_or}


def values(*shape, dtype=torch.float32):
    """This rank's tensor on its device, and every rank's on the CPU. They are small whole numbers."""
    everyone = [(jobs.seeded((*shape, 2), seed=rank) * 1.5).round() for rank in range(xr.world_size())]
    everyone = [torch.view_as_complex(x) if dtype.is_complex else x[..., 0].to(dtype) for x in everyone]
    return everyone[xr.global_ordinal()].to("xla"), everyone


def odd_and_even():
    """Out of order, and of two sizes on three ranks."""
    groups = [list(range(xr.world_size()))[start::2][::-1] for start in (0, 1)]
    return groups, groups[xr.global_ordinal() % 2]


def check_names_of_every_era():
    rank, size = xr.global_ordinal(), xr.world_size()
    assert xm.rendezvous("names", b"%d" % rank) == [b"%d" % other for other in range(size)]
    assert xm.get_ordinal() == xm.get_local_ordinal() == xr.local_ordinal() == rank
    assert xm.xrt_world_size() == xr.global_device_count() == xr.global_runtime_device_count() == size
    assert xm.is_master_ordinal() == xm.is_master_ordinal(local=False) == (rank == 0) and xr.host_index() == 0
    printed, saved = io.StringIO(), io.BytesIO()
    xm.master_print("hello", fd=printed), xm.save({}, saved)
    assert bool(printed.getvalue()) == bool(saved.getvalue()) == (rank == 0)


def check_all_reduce():
    for dtypes, reductions in [
        ((torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.bool), REDUCTIONS),
        ((torch.int32, torch.bool), BITWISE),
        ((torch.complex64,), {"sum": torch.add, "mul": torch.mul}),
    ]:
        for name, combine in reductions.items():
            mine, everyone = zip(*(values(3, 2, dtype=dtype) for dtype in dtypes), strict=True)
            xm.all_reduce(name, mine)
            same(list(mine), [functools.reduce(combine, tensors) for tensors in everyone])
    mine, everyone = values(4, 3)
    same(xm.all_reduce("sum", mine.t(), scale=0.5), sum(everyone).t() / 2)
    same(mine, everyone[xr.global_ordinal()])


def check_all_reduce_scales_every_dtype():
    mine, everyone = zip(
        *(values(5, dtype=d) for d in (torch.bfloat16, torch.int32, torch.complex64)), strict=True
    )
    xm.all_reduce("sum", mine, scale=0.25)
    same(list(mine), [(sum(tensors) * 0.25).to(tensors[0].dtype) for tensors in everyone])


def check_the_caller_keeps_its_scheduling_policy():
    xm.rendezvous("connected")
    assert os.sched_getscheduler(0) == os.sched_getscheduler(os.getppid())


def check_all_reduce_writes_through_views():
    (mine, everyone), rank = values(4, 3), xr.global_ordinal()
    scalar, empty = torch.tensor(rank).to("xla"), torch.empty(0, 2, device="xla")
    xm.all_reduce(xm.REDUCE_SUM, [mine[:, 1], scalar, empty, scalar, mine.data[0, ::2]])
    expected, total = everyone[rank], sum(everyone)
    expected[:, 1], expected[0] = total[:, 1], total[0]
    same((mine, scalar.item()), (expected, sum(range(xr.world_size()))))


def check_a_nan_on_any_rank_survives():
    mine = torch.zeros(xr.world_size()).index_fill(0, torch.tensor(xr.global_ordinal()), torch.nan).to("xla")
    assert all(xm.all_reduce(name, mine).isnan().all() for name in REDUCTIONS)


def check_more_than_a_bucket():
    mine, everyone = zip(*(values(count) for count in (700_000, 1_200_000, 3, 500_000)), strict=True)
    xm.all_reduce("sum", mine)
    same(list(mine), [sum(tensors) for tensors in everyone])


def check_large_tensors_in_every_kind_of_reduction():
    rank, size = xr.global_ordinal(), xr.world_size()
    for dtype, name, count in [
        (torch.float64, "sum", 2_300_001),
        (torch.bfloat16, "sum", 400_003),
        (torch.float32, "max", 200_000),
        (torch.bool, "or", 600_001),
    ]:
        mine, everyone = values(count, dtype=dtype)
        expected, whole = functools.reduce((REDUCTIONS | BITWISE)[name], everyone), count - count % size
        same(xm.reduce_scatter(name, mine[:whole], 1, 0, size), expected[:whole].chunk(size)[rank])
        same((xm.all_gather(mine), xm.all_reduce(name, mine)), (torch.cat(everyone), expected))
        xm.all_reduce(name, [mine.copy_(mine.flip(0))])
        same(mine, expected.flip(0))


def check_all_gather():
    mine, everyone = values(2, 3)
    for dim in (0, 1, -1):
        same(xm.all_gather(mine, dim), torch.cat(everyone, dim), check_stride=True)
    same(
        xm.all_gather([mine[0, 0], mine[:0], mine > 0]),
        [torch.stack(everyone)[:, 0, 0], torch.empty(0, 3), torch.cat(everyone) > 0],
    )
    output = torch.zeros(2 * xr.world_size(), 3, device="xla")
    assert xm.all_gather(mine, output=output) is output
    same(output, torch.cat(everyone))


def check_reduce_scatter_and_all_to_all():
    rank, size = xr.global_ordinal(), xr.world_size()
    mine, everyone = values(3, 2 * size)
    same(xm.reduce_scatter("sum", mine, 0.5, -1, size), sum(everyone).chunk(size, 1)[rank] / 2)
    same(
        xm.reduce_scatter("max", [mine.t()], 1, 0, size),
        [torch.stack(everyone).amax(0).t().chunk(size)[rank]],
    )
    for dim in (0, 1):
        same(xm.all_to_all(mine, 1, dim, size), torch.cat([x.chunk(size, 1)[rank] for x in everyone], dim))


def check_permute_and_broadcast():
    rank, size = xr.global_ordinal(), xr.world_size()
    mine, everyone = values(2, 3)
    same(xm.collective_permute(mine, [[n, (n + 1) % size] for n in range(size)]), everyone[rank - 1])
    same(xm.collective_permute(mine, [[1, 0]]), everyone[1] * (rank == 0))
    flags = mine > 0
    xm.collective_broadcast([mine.t(), flags], size - 1)
    same((mine, flags), (everyone[-1], everyone[-1] > 0))


def check_groups():
    (groups, group), rank = odd_and_even(), xr.global_ordinal()
    mine, everyone = values(len(group), 2)
    theirs, position = [everyone[member] for member in group], group.index(rank)
    same(xm.all_reduce("sum", mine[0], groups=groups), sum(theirs)[0])
    same(xm.all_gather(mine[0], groups=groups), torch.cat([x[0] for x in theirs]))
    same(xm.reduce_scatter("sum", mine, 1, 0, len(group), [group]), sum(theirs)[position, None])
    same(xm.all_to_all(mine, 0, 0, len(group), [group]), torch.stack([x[position] for x in theirs]))
    xm.collective_broadcast([mine], group[-1], groups)
    same(mine, theirs[-1])
    assert xm.rendezvous("some", str(rank), group) == [b"%d" % member for member in group]


def check_objects():
    rank, ranks = xr.global_ordinal(), range(xr.world_size())
    assert xm.rendezvous("padded", b"\0 " * rank) == [b"\0 " * other for other in ranks]
    assert xm.mesh_reduce("count", rank + 1, sum) == sum(ranks) + len(ranks)
    found = xm.mesh_reduce("uneven", {"x": torch.ones(rank, device="xla")}, list)
    torch.testing.assert_close(found, [{"x": torch.ones(other)} for other in ranks])
    assert xm.do_on_ordinals(operator.attrgetter("is_cpu"), (torch.ones(1, device="xla"),)) == (
        rank == 0 or None
    )


def check_differentiable_forms():
    rank = xr.global_ordinal()
    forms = [
        (lambda x: xf.all_reduce("sum", x, 0.5), lambda xs: sum(xs) / 2),
        (lambda x: xf.all_reduce("mul", x), lambda xs: torch.stack(xs).prod(0)),
        (
            lambda x: xf.all_reduce("max", x + rank / 16),
            lambda xs: torch.stack([x + n / 16 for n, x in enumerate(xs)]).amax(0),
        ),
        (lambda x: xf.all_gather(x, 1).mul_(2), lambda xs: torch.cat(xs, 1) * 2),
        (lambda x: xf.all_gather(x.sum()), lambda xs: torch.stack([x.sum() for x in xs])),
    ]
    for form, whole in forms:
        mine, everyone = values(4, 3)
        results = form(mine.requires_grad_()), whole([x.requires_grad_() for x in everyone])
        for result in results:
            result.square().sum().backward()
        same((results[0], mine.grad), (results[1], everyone[rank].grad))


def check_it_trains_as_one_cpu():
    model = jobs.make_model(seed=xr.global_ordinal()).to("xla")
    xm.broadcast_master_param(model)

    def update(optimizer):
        if xm.is_master_ordinal():  # So the ranks cut their steps at different places.
            model[0].weight.grad.sum().item()
        xm.optimizer_step(optimizer)

    with no_fallback():
        jobs.train(model, pl.MpDeviceLoader(jobs.own_batches(), "xla"), update)
    jobs.assert_as_on_one_cpu(model.state_dict())


def check_ranks_draw_different_numbers_until_they_are_seeded():
    def count_distinct():
        return len(xm.all_gather(torch.rand(1, 8, device="xla")).cpu().unique(dim=0))

    assert count_distinct() == xr.world_size()
    torch.manual_seed(5)
    first = torch.rand(8, device="xla")
    assert count_distinct() == 1
    with torch.random.fork_rng():
        torch.manual_seed(5 + xr.global_ordinal())
        assert count_distinct() == xr.world_size()
    assert count_distinct() == 1
    torch.manual_seed(5)
    same(torch.rand(8, device="xla"), first)
    torch_xla.manual_seed(5)
    assert count_distinct() == 1


def check_a_disagreement_is_named_and_loses_nothing():
    is_odd_one, x = xr.global_ordinal() == 1, torch.ones(4).to("xla")
    for usual, odd, message in [
        (
            lambda: xm.all_reduce("sum", x),
            lambda: xm.all_gather(x),
            r"all_gather\(float32\[4\], dim=0\) at .*collectives.py:",
        ),
        (lambda: xm.all_reduce("sum", x), lambda: xm.all_reduce("sum", x[1:]), r"all_reduce\(float32\[3\]"),
        (lambda: xm.all_reduce("sum", x), lambda: xm.all_reduce("max", x), "all_reduce.*'max'"),
        (lambda: xm.rendezvous("train"), lambda: xm.rendezvous("save"), r"rendezvous\(tag='save'\)"),
    ]:
        with pytest.raises(lazuli.RankMismatchError, match=rf"ranks? 0[^:]*: .*\n  rank 1: {message}"):
            odd() if is_odd_one else usual()
    weights = [torch.nn.Parameter(x.clone()) for _ in range(2)]
    weights[is_odd_one].sum().backward()
    with pytest.raises(lazuli.RankMismatchError, match="differ in which tensors"):
        xm.optimizer_step(torch.optim.SGD(weights, 1))
    assert xm.all_reduce("sum", x).tolist() == [xr.world_size()] * 4


def check_bad_arguments():
    x, size = torch.ones(5, device="xla"), xr.world_size()
    for call, error, message in [
        (lambda: xm.all_reduce("mean", x), ValueError, "'mean'"),
        (lambda: xm.all_reduce("and", x), TypeError, "float32"),
        (lambda: xm.all_reduce("sum", [x, 1]), TypeError, "int"),
        (lambda: xm.all_reduce("sum", x, groups=[[0, 1], [1]]), ValueError, "at most once"),
        (lambda: xm.all_reduce("sum", x, groups=[[(xr.global_ordinal() + 1) % size]]), ValueError, "in none"),
        (lambda: xm.all_gather(x, 1), IndexError, "out of range"),
        (lambda: xm.all_gather(x, output=x), ValueError, "shapes"),
        (lambda: xm.reduce_scatter("sum", x, 1, 0, size), ValueError, "does not divide"),
        (lambda: xm.all_to_all(x, 0, 0, 5), ValueError, "5 parts"),
        (lambda: xm.collective_permute(x, [[0, 1], [0, 0]]), ValueError, "send once"),
        (lambda: xm.collective_broadcast([x], size), ValueError, "root"),
        (lambda: xm.rendezvous("number", 3), TypeError, "bytes"),
    ]:
        with pytest.raises(error, match=message):
            call()


def main(index, *_):
    assert sys.argv[1] == "threads" or index == xr.global_ordinal()
    jobs.run_checks(globals())


if __name__ == "__main__":
    if sys.argv[1] == "threads":
        dp.DataParallel(torch.nn.Identity)(main, [])
    elif sys.argv[1] == "launch":
        torch_xla.launch(main)
    else:
        xmp.spawn(main, start_method=sys.argv[1])
