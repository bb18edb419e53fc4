"""Checks of DataParallel and of a loader over several devices."""

import itertools

import pytest
import torch
from support import jobs
from support.harness import no_fallback

import lazuli
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.data_parallel as dp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr

SIZE = torch_xla.device_count()


def run(loop, loader=()):
    return dp.DataParallel(torch.nn.Identity)(lambda _, batches, *__: loop(batches), loader)


def total():
    return xm.all_reduce("sum", torch.ones(1, device="xla")).item()


def check_it_trains_as_one_cpu():
    def loop(model, loader, device, context):
        optimizer = context.getattr_or("optimizer", lambda: jobs.make_optimizer(model))
        jobs.train(model, loader, xm.optimizer_step, optimizer)
        return device, xm.xla_device(), xr.world_size()

    replicas = dp.DataParallel(jobs.make_model, device_ids=xm.get_xla_supported_devices())
    for steps in ([0, 1], [2]):
        with no_fallback():
            results = replicas(loop, [jobs.batch(step, rank, SIZE) for step in steps for rank in range(SIZE)])
    assert results == [(device, device, SIZE) for device in torch_xla.devices()] and xr.world_size() == 1
    for model in replicas.models:
        jobs.assert_as_on_one_cpu(model.state_dict())


def check_sparse_gradients_are_averaged():
    def train(device, batches, step):
        table = torch.nn.Embedding.from_pretrained(torch.eye(20), freeze=False, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
        for shift in (0, 9):
            optimizer.zero_grad()
            sum(table(ids.to(device) + shift).sin().sum() / len(batches) for ids in batches).backward()
            step(optimizer)
        return table.weight.cpu(), table.weight.grad.to_dense().cpu()

    batches = [torch.arange(rank + 1) + rank for rank in range(SIZE)]
    found = run(lambda _: train("xla", [batches[xr.global_ordinal()]], xm.optimizer_step))
    torch.testing.assert_close(found, [train("cpu", batches, torch.optim.SparseAdam.step)] * SIZE)


def check_a_seed_gives_the_devices_one_stream():
    torch.manual_seed(3)
    first = run(lambda _: torch.rand(1, device="xla").item())
    torch.manual_seed(3)
    assert run(lambda _: torch.rand(1, device="xla").item()) == first and len(set(first)) == 1


def check_batches_are_dealt_in_turn_and_evenly():
    devices = torch_xla.devices()[::-1]
    loader = pl.ParallelLoader([torch.tensor(n) for n in range(2 * SIZE + 1)], devices)
    for position, device in enumerate(devices):
        own = loader.per_device_loader(device)
        assert len(own) == 2 and [(x.device, x.item()) for x in own] == [
            (device, position),
            (device, position + SIZE),
        ]


def check_a_loaders_error_is_raised_after_its_batches():
    def broken():
        yield from range(SIZE)
        raise KeyError("damaged")

    loader = pl.ParallelLoader(broken(), torch_xla.devices())
    for own in map(loader.per_device_loader, torch_xla.devices()):
        next(own)
        with pytest.raises(KeyError, match="damaged"):
            next(own)


def check_a_failure_stops_every_thread():
    def loop(batches, step):
        try:
            for _ in batches:
                step(1 / (xr.global_ordinal() - 1))
        finally:
            stopped.append(xr.global_ordinal())

    for step in (lambda _: total(), float):
        stopped = []
        with pytest.raises(ZeroDivisionError):
            run(lambda batches, step=step: loop(batches, step), itertools.count())
        assert sorted(stopped) == list(range(SIZE))


def check_a_thread_that_finishes_early_is_named():
    with pytest.raises(lazuli.RankMismatchError, match=r"waits in all_reduce.*replicas.py.*rank 1 finished"):
        run(lambda _: [total() for _ in range(1 + (xr.global_ordinal() != 1))])
    assert run(lambda _: total()) == [SIZE] * SIZE


def check_no_devices_means_plain_pytorch():
    assert dp.DataParallel(torch.nn.Identity, [])(
        lambda _, loader, device, __: (loader, device.type), [1]
    ) == [([1], "cpu")]


if __name__ == "__main__":
    jobs.run_checks(globals())
