"""Checks that collectives hold up neither the host nor a compiled graph, and that failures still surface."""

import datetime
import functools
import os
import pathlib
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import jobs
from torch.nn.parallel import DistributedDataParallel

import lazuli
import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp

FOLDER = pathlib.Path(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
same = functools.partial(torch.testing.assert_close, check_device=False)


def mine(*shape):
    return torch.full(shape, dist.get_rank() + 1.0).to("xla")


def total():
    return sum(range(dist.get_world_size() + 1))


def await_file(name):
    deadline = time.monotonic() + 120
    while not (FOLDER / name).exists():
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.01)


def check_the_host_goes_on_before_the_others_have_called():
    x, other, whole = mine(3) * 2, mine(3), torch.empty(3 * dist.get_world_size(), device="xla")
    if dist.get_rank() > 0:
        await_file("went on")
    works = [dist.all_reduce(x, async_op=True), dist.all_gather_into_tensor(whole, x + 1, async_op=True)]
    if dist.get_rank() == 0:
        assert not works[0].is_completed() and other.tolist() == [1] * 3
        with pytest.raises(lazuli.RankError, match="waited"):
            works[0].wait(datetime.timedelta(milliseconds=10))
        (FOLDER / "went on").touch()
    assert all(work.wait() for work in works)
    assert (
        whole.tolist() == [2 * total() + 1] * len(whole) and works[0].result()[0].data_ptr() == x.data_ptr()
    )


def check_a_call_takes_its_tensor_as_it_was():
    for count in (3, 200_000):
        x = mine(count) + 0
        before, whole = x.clone(), torch.empty(dist.get_world_size(), count, device="xla")
        gathering = dist.all_gather_into_tensor(whole, x, async_op=True)
        for _ in range(3):
            dist.all_reduce(x, async_op=True)
        gathering.wait()
        same(whole[:, -1], torch.arange(1.0, len(whole) + 1))
        same((before, x), (mine(count), torch.full([count], float(total() * len(whole) ** 2))))


def check_ddps_buckets_travel_during_the_backward_pass():
    model, futures = jobs.make_model().to("xla"), []
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.0001)

    def reduce(_, bucket):
        futures.append(dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True))
        return futures[-1].get_future().then(lambda done: done.value()[0])

    def see_a_bucket_arrive(_):
        while futures and not futures[0].is_completed():
            time.sleep(0.01)
        arrived.append(len(futures))

    arrived = []
    wrapped.register_comm_hook(None, reduce)
    model[0].weight.register_hook(see_a_bucket_arrive)
    jobs.train(wrapped, jobs.own_batches(), lambda optimizer: (optimizer.step(), futures.clear()))
    assert arrived[-1] > 1
    jobs.assert_as_on_one_cpu(model.state_dict())


def check_every_rank_can_send_before_it_receives():
    rank, size = dist.get_rank(), dist.get_world_size()
    for device in ("xla", "cpu"):
        received = torch.zeros(2, 4, dtype=torch.int64, device=device)
        sent = [torch.arange(4).to(device) + 10 * rank + tag for tag in range(2)]
        operations = [dist.P2POp(dist.isend, sent[tag], (rank + 1) % size, tag=tag) for tag in range(2)]
        operations += [dist.P2POp(dist.irecv, received[tag], (rank - 1) % size, tag=tag) for tag in range(2)]
        works = dist.batch_isend_irecv(operations)
        dist.all_reduce(mine(1))
        assert all(work.wait() for work in works)
        assert received.tolist() == [
            [n + 10 * ((rank - 1) % size) + tag for n in range(4)] for tag in range(2)
        ]


def check_a_receive_that_is_posted_early_is_no_deadlock():
    rank, size, received = dist.get_rank(), dist.get_world_size(), mine(2)
    work = dist.irecv(received, (rank - 1) % size)
    time.sleep(0.8)
    dist.send(mine(1, 2), (rank + 1) % size), work.wait()
    assert received.tolist() == [(rank - 1) % size + 1] * 2


def check_a_thread_exchanges_objects_while_the_device_reduces():
    def gather():
        for number in range(20):
            dist.all_gather_object(found, (dist.get_rank(), number))

    found = [None] * dist.get_world_size()
    thread, sums = threading.Thread(target=gather), [mine(2) for _ in range(20)]
    thread.start(), list(map(dist.all_reduce, sums)), thread.join()
    assert (
        found == [(rank, 19) for rank in range(len(found))]
        and torch.stack(sums).cpu().unique().item() == total()
    )


def check_collectives_in_compiled_graphs():
    rank, size = dist.get_rank(), dist.get_world_size()

    def use_xm(x, weight):
        gathered = xm.all_gather(xm.all_reduce("sum", x, 0.5) + x, 1, pin_layout=False)
        part = xm.reduce_scatter("max", gathered, 2, 1, size, groups=[list(range(size))])
        moved = xm.collective_permute(xm.all_to_all(gathered, 1, 0, size), [[0, 1], [1, 0]])
        xm.all_reduce("sum", [x])
        xm.collective_broadcast([moved], 1)
        return part, moved, xf.all_gather(xf.all_reduce("sum", weight * x, 0.5)).square().sum()

    def use_dist(x, weight):
        whole, part = x.new_empty(size * 2, 3), torch.empty_like(x)
        (
            dist.all_reduce(x),
            dist.all_gather_into_tensor(whole, x + rank),
            dist.reduce_scatter_tensor(part, whole),
        )
        return whole, part, (weight * part).sum()

    def results_of(form):
        x, weight = jobs.seeded(2, 3, seed=rank).to("xla"), mine(3).requires_grad_()
        results = form(x, weight)
        results[-1].backward()
        return [tensor.cpu() for tensor in (*results, x, weight.grad)]

    for function in (use_xm, use_dist):
        expected = results_of(function)
        for form in (
            torch.compile(function, backend="openxla", fullgraph=True),
            torch_xla.compile(function, full_graph=True),
        ):
            same(results_of(form), expected), same(results_of(form), expected)
    meet = torch.compile(lambda x: x * len(xm.rendezvous("compiled")) + 1, backend="openxla")
    assert meet(mine(1)).item() == (rank + 1) * size + 1


def check_a_whole_step_is_one_graph():
    model = jobs.make_model().to("xla")
    optimizer = jobs.make_optimizer(model)
    step = torch_xla.compile(jobs.train, full_graph=True, max_different_graphs=2)
    for batch in jobs.own_batches():
        step(model, [batch], xm.optimizer_step, optimizer)
    jobs.assert_as_on_one_cpu(model.state_dict())


def check_ddp_in_one_graph():
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        model = DistributedDataParallel(jobs.make_model().to("xla"), **options)
        optimizer, step = jobs.make_optimizer(model), torch_xla.compile(jobs.train, full_graph=True)
        for batch in jobs.own_batches():
            step(model, [batch], optimizer=optimizer)
        jobs.assert_as_on_one_cpu(model.module.state_dict())


def check_a_bad_batch_on_one_rank_updates_no_ranks_weights():
    model = jobs.make_model().to("xla")
    optimizer, (images, labels) = jobs.make_optimizer(model), jobs.own_batches()[0]
    labels = labels + 100 * (dist.get_rank() == 1)
    with pytest.raises(IndexError if dist.get_rank() == 1 else lazuli.RankError, match="out of"):
        F.cross_entropy(model(images.to("xla")), labels.to("xla")).backward()
        xm.optimizer_step(optimizer), torch_xla.sync(wait=True)
    jobs.assert_as_on_one_cpu(jobs.train(model, jobs.own_batches(), xm.optimizer_step).state_dict())


def check_a_disagreement_surfaces_at_the_wait_and_at_a_read():
    for use in (lambda work, x: work.wait(), lambda work, x: (x + 1).cpu()):
        x = mine(2 + (dist.get_rank() == 1))
        with pytest.raises(
            lazuli.RankMismatchError, match=r"rank 1: dist.all_reduce\(float32\[3\].*overlap.py"
        ):
            use(dist.all_reduce(x, async_op=True), x)
    x = mine(2 + (dist.get_rank() == 1))
    with pytest.raises(lazuli.RankMismatchError):
        dist.all_reduce(x)
    same(x, mine(len(x)))
    assert xm.all_reduce("sum", mine(1)).item() == total()


def check_a_gloo_group_refuses_xla_tensors():
    with pytest.raises(RuntimeError, match='backend "xla"'):
        dist.all_reduce(mine(2), group=dist.new_group(backend="gloo"))


def main(index):
    dist.init_process_group("xla", init_method="xla://")
    jobs.run_checks(globals())


if __name__ == "__main__":
    xmp.spawn(main, start_method="fork")
