"""ParallelLoader, PerDeviceLoader and MpDeviceLoader."""

import itertools
import multiprocessing
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support.harness import count_compiles
from torch.utils.data import DataLoader

import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl


def batches(count=None):
    return (torch.tensor([float(index)]) for index in itertools.islice(itertools.count(), count))


def values(loader):
    return [batch.item() for batch in loader]


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lazuli-loader"]


def test_every_pass_yields_the_batches_on_the_device():
    data = [{"image": torch.full((2,), float(index)), "name": f"n{index}"} for index in range(21)]
    loader = pl.MpDeviceLoader(DataLoader(data, batch_size=2), xm.xla_device(), device_prefetch_size=2)
    assert len(loader) == len(iter(loader)) == 11
    for _ in range(2):
        seen = list(loader)
        assert all(batch["image"].is_xla for batch in seen)
        assert [name for batch in seen for name in batch["name"]] == [item["name"] for item in data]
        assert [row[0] for batch in seen for row in batch["image"].tolist()] == list(range(21))
    assert loader_threads() == []


@pytest.mark.parametrize("data", [[], [None, 0, ()]])
def test_odd_sources(data):
    assert list(pl.MpDeviceLoader(data, "xla")) == data


@pytest.mark.parametrize("per_step, marked", [(1, [0, 1, 2, 3, 4]), (2, [0, 0, 2, 2, 4])])
def test_steps_are_marked_between_batches_and_after_the_last(per_step, marked):
    closed, closed_by_then = [], []
    for batch in pl.MpDeviceLoader(batches(5), "xla", batches_per_execution=per_step):
        closed_by_then.append(len(closed))
        xm.add_step_closure(closed.append, [batch])
    assert (closed_by_then, values(closed)) == (marked, [0, 1, 2, 3, 4])


def test_background_uploads_do_not_change_the_step():
    total = torch.zeros(1).to("xla")
    with count_compiles() as compiles:
        for batch in pl.MpDeviceLoader(batches(200), "xla"):
            total += batch
    assert total.item() == sum(range(200))
    assert compiles.count <= 1


def test_it_reads_ahead_on_another_thread_but_only_so_far():
    readers, is_ahead = [], threading.Event()

    def source():
        for batch in batches():
            readers.append(threading.current_thread())
            if len(readers) == 4:
                is_ahead.set()
            yield batch

    for _ in pl.MpDeviceLoader(source(), "xla", device_prefetch_size=3):
        assert is_ahead.wait(60)
        break
    assert len(readers) == 4 and threading.current_thread() not in readers


@pytest.mark.parametrize("error", [KeyError("bad sample"), SystemExit("bad sample")])
def test_the_sources_error_follows_the_good_batches(error):
    def source():
        yield from batches(2)
        raise error

    loader = iter(pl.MpDeviceLoader(source(), "xla"))
    assert values([next(loader), next(loader)]) == [0, 1]
    with pytest.raises(type(error), match="bad sample"):
        next(loader)
    assert list(loader) == []


def test_a_failed_upload_is_raised():
    with pytest.raises((RuntimeError, TypeError), match="ComplexHalf"):
        list(pl.MpDeviceLoader([torch.zeros(2).view(torch.complex32)], "xla"))


def test_break_leaves_no_thread_and_another_loop_carries_on():
    parallel = pl.ParallelLoader(batches(40), ["xla"])
    for _ in parallel.per_device_loader("xla:0"):
        break
    assert loader_threads() == []
    held = parallel.per_device_loader("xla")
    for _ in held:
        break
    assert loader_threads() == []
    assert values(held) == list(range(2, 40))


def test_close_ends_the_pass():
    parallel = pl.ParallelLoader(batches(), ["xla"])
    loader = parallel.per_device_loader("xla")
    next(loader)
    parallel.close()
    assert (loader_threads(), list(loader)) == ([], [])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_forked_workers_after_a_break(persistent):
    children = multiprocessing.active_children()
    source = DataLoader(list(batches(40)), batch_size=None, num_workers=2, persistent_workers=persistent)
    loader = pl.MpDeviceLoader(source, "xla")
    for _ in loader:
        break
    assert loader_threads() == []
    assert persistent or multiprocessing.active_children() == children
    unfinished = iter(loader)
    next(unfinished)
    assert values(loader) == list(range(40))


def test_scripts_can_reach_the_inner_loader():
    source = [1, 2]
    parallel = pl.ParallelLoader(source, ["xla"])
    loader = pl.PerDeviceLoader(parallel, xm.xla_device())
    assert loader._loader._loader is loader._loader._cpu_loader is pl.MpDeviceLoader(source, "xla")._loader


@pytest.mark.parametrize(
    "devices, options, error, message",
    [
        ([], {}, ValueError, "needs a device"),
        (["cpu"], {}, ValueError, "expected an xla device"),
        (["xla"], {"batches_per_execution": 0}, ValueError, "at least 1"),
        (["xla"], {"device_prefetch_size": 0}, ValueError, "at least 1"),
        (["xla:0", "xla"], {}, ValueError, "twice"),
        (["xla"], {"input_sharding": object()}, TypeError, "input_sharding"),
    ],
)
def test_bad_arguments(devices, options, error, message):
    with pytest.raises(error, match=message):
        pl.ParallelLoader([], devices, **options)


def test_only_its_own_device_is_fed():
    with pytest.raises(ValueError, match="feeds xla:0, not xla:1"):
        pl.ParallelLoader([], ["xla"]).per_device_loader("xla:1")


EXIT_WHILE_READING = """
import itertools, threading, time, torch, torch_xla.distributed.parallel_loader as pl

def stuck():
    yield torch.ones(1)
    threading.Event().wait()

def busy():
    while True:
        yield (torch.ones(500, 500) @ torch.ones(500, 500))[:1, :1]

sources = itertools.repeat(torch.ones(1)), busy(), stuck()
loaders = [iter(pl.MpDeviceLoader(source, "xla", device_prefetch_size=10**4)) for source in sources]
for loader in loaders:
    next(loader)
try:
    print("waiting", flush=True)
    next(loaders[-1])
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_and_exit_with_loaders_that_are_full_busy_and_stuck():
    command = [
        sys.executable,
        "-c",
        "import signal; signal.signal(2, signal.default_int_handler)" + EXIT_WHILE_READING,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "waiting\n"
            script.send_signal(signal.SIGINT)
            assert (script.communicate(timeout=60)[0], script.returncode) == ("interrupted\n", 0)
        finally:
            script.kill()
