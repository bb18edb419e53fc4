"""Checks of how spawned jobs start and end. This process is their parent, and never uses the device."""

import contextlib
import os
import pathlib
import signal
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from support import jobs
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import lazuli.runtime
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

FOLDER = pathlib.Path(sys.argv[1])
FOR_EVER = 10_000


def spawn(function, nprocs=3, **options):
    return xmp.spawn(function, nprocs=nprocs, start_method="fork", **options)


def total():
    return xm.all_reduce("sum", torch.ones(1, device="xla")).item()


def note(process_id):
    (FOLDER / f"{process_id}.pid").touch()


def assert_noted_processes_end():
    for file in FOLDER.glob("*.pid"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process, deadline = psutil.Process(int(file.stem)), time.monotonic() + 60
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} is left"
                time.sleep(0.05)
        file.unlink()


def start_a_child():
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGINT, signal.SIG_IGN), time.sleep(FOR_EVER)
    note(os.getpid()), note(child)


def check_forked_ranks_share_a_stream_only_after_a_seed():
    def main(_, distinct):
        assert len(xm.all_gather(torch.rand(1, device="xla")).unique()) == distinct

    spawn(main, args=(3,))
    with torch.random.fork_rng():
        torch.manual_seed(1)
        spawn(main, args=(1,))
    spawn(main, args=(3,))


def check_spawn_runs_again_with_any_number_of_ranks():
    def main(index, size):
        assert (index, xr.world_size(), torch_xla.device_count(), total()) == (
            xr.global_ordinal(),
            size,
            1,
            size,
        )
        assert int(os.environ["PJRT_NPROC"]) == max(1, len(os.sched_getaffinity(0)) // size)
        (FOLDER / f"ran-{size}-{index}").touch()

    spawn(main, 2, args=(2,))
    context = spawn(main, 5, args=(5,), join=False)
    assert len(context.processes) == 5 and context.join() and len(list(FOLDER.glob("ran-*"))) == 7
    called = []
    assert spawn(called.append, 1) is None and called == [0] and not lazuli.runtime.is_started()


def check_ranks_can_be_forked_after_work_on_the_cpu():
    def work(*_):
        torch.ones(500, 500, requires_grad=True).exp().sum().backward()

    work(), spawn(work, 2)


def check_a_shared_model_and_taking_turns():
    def main(index):
        def take_turn():
            (FOLDER / "turn").mkdir(), time.sleep(0.1), (FOLDER / "turn").rmdir()
            return executor.run(lambda: index)

        assert executor.run(take_turn) == index
        weight = wrapper.to(xm.xla_device()).weight
        assert weight.is_xla and weight.data.add_(1).item() == before + 1

    model, executor = torch.nn.Linear(1, 1, dtype=torch.float64), xmp.MpSerialExecutor()
    wrapper, before = xmp.MpModelWrapper(model), model.weight.item()
    spawn(main)
    assert model.weight.item() == before


def fail(index, how, is_connected):
    """Rank 1 fails, while rank 0 waits for it and rank 2 is busy and deaf."""
    start_a_child()
    if index == 2:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if is_connected:
        xm.rendezvous("connected")
    [total, how, lambda: time.sleep(FOR_EVER)][index]()


def check_a_failure_ends_the_job_with_its_error():
    for is_connected in (False, True):
        with pytest.raises(ProcessRaisedException, match=r"(?s)^rank 1 failed.*ZeroDivisionError"):
            spawn(fail, args=(lambda: 1 / 0, is_connected))
        with pytest.raises(ProcessExitedException, match="rank 1 was killed by SIGKILL"):
            spawn(fail, args=(lambda: os.kill(os.getpid(), signal.SIGKILL), is_connected))
        assert_noted_processes_end()


def check_a_rank_that_finishes_early_is_named():
    def main(index, batches, end):
        for _ in range(batches + (index != 1)):
            total()
        end()

    for batches, end in [(0, int), (2, int), (1, sys.exit), (0, lambda: os._exit(0))]:
        with pytest.raises(
            ProcessRaisedException, match=r"waits in all_reduce.*lifecycle.py.*rank 1 finished"
        ):
            spawn(main, args=(batches, end))


def check_ranks_that_wait_for_each_other_are_named():
    def main(index):
        xm.rendezvous(f"ring {index}", replicas=[index, (index + 1) % 3])

    with pytest.raises(ProcessRaisedException, match=r"(?s)wait for each other.*ring 0.*ring 1.*ring 2"):
        spawn(main)


def with_process_group(function):
    def main(index):
        dist.init_process_group("xla", init_method="xla://")
        function(index, torch.ones(2, 2).to("xla"))

    return main


def check_ranks_that_wait_for_each_other_in_different_lanes_are_named():
    for function, message in [
        (lambda index, x: dist.recv(x, 1 - index), "src=1.*src=0"),
        (
            lambda index, x: dist.all_reduce(x.cpu() if index else x),
            "rank 0: dist.all_reduce.*rank 1: dist.all_",
        ),
    ]:
        with pytest.raises(ProcessRaisedException, match=f"(?s)wait for each other.*{message}"):
            spawn(with_process_group(function), 2)


def check_a_call_that_nobody_waits_for_is_not_lost():
    def train(index, x):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to("xla"))
        for _ in range(3 - index):
            model(x).sum().backward()

    for function, message in [
        (lambda index, x: index or dist.all_reduce(x, async_op=True), "rank 1 finished without"),
        (lambda index, x: index or dist.isend(x, 1), "rank 1 finished without"),
        (lambda index, x: dist.all_reduce(x[index:], async_op=True), "the ranks disagree"),
        (train, r"(?s)backward\(\).*rank 1 finished without"),
    ]:
        with pytest.raises(ProcessRaisedException, match=message):
            spawn(with_process_group(function), 2)
    spawn(
        with_process_group(
            lambda index, x: (time.sleep(0.5), dist.recv(x, 0)) if index else dist.isend(x, 1)
        ),
        2,
    )


def check_a_late_rank_is_waited_for():
    def main(index):
        for _ in range(2):
            time.sleep(float(os.environ.get("LATE_SECONDS", "1.5")) * (index == 1))
            assert total() == 3

    spawn(main)


def check_the_wait_has_a_limit():
    def main(index):
        os.environ["LAZULI_RANK_TIMEOUT"] = "2"
        xm.rendezvous("start") if index != 1 else time.sleep(FOR_EVER)

    with pytest.raises(ProcessRaisedException, match=r"waited 2 s in rendezvous.* for ranks? (\d, )?1"):
        spawn(main)


def check_ranks_end_with_their_parent():
    def main(index):
        start_a_child(), xm.rendezvous("started")
        os.kill(os.getppid(), number) if index == 0 else xm.rendezvous("never")
        time.sleep(FOR_EVER)

    for number in (signal.SIGINT, signal.SIGKILL):  # noqa: B007
        if (parent := os.fork()) == 0:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                spawn(main, 2)
            finally:
                os._exit(0)
        os.waitpid(parent, 0)
        assert_noted_processes_end()


def check_only_loopback_is_listened_on():
    def main(index):
        dist.init_process_group("xla", init_method="xla://"), dist.barrier()
        sockets = [
            found for pid in (os.getpid(), os.getppid()) for found in psutil.Process(pid).net_connections()
        ]
        assert {found.laddr.ip for found in sockets if found.status == "LISTEN"} == {"127.0.0.1"}
        dist.barrier()

    spawn(main, 2)


def check_torchs_own_spawn_can_make_the_job():
    def main(index):
        dist.init_process_group("xla", init_method=f"file://{FOLDER}/store", rank=index, world_size=2)
        assert (xr.global_ordinal(), total()) == (index, 2)
        dist.barrier()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # A file does not say where the other ranks are.
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")


def check_forking_after_the_device_was_used_is_refused():
    torch.ones(1).to("xla")
    with pytest.raises(RuntimeError, match="start_method='spawn'"):
        spawn(print)


if __name__ == "__main__":
    jobs.run_checks(globals())
