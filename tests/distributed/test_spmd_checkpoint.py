"""Distributed checkpoints under SPMD. The checks run in a child with four devices."""

import copy
import os
import shutil
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.devices import checks_of, run_checks
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.distributed_checkpoint as xc
from torch_xla.experimental.distributed_checkpoint import _helpers, _storage, planners

pytestmark = [
    pytest.mark.xdist_group(__name__),
    pytest.mark.backends("xla"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]

spec_of = torch_xla._XLAC._get_xla_sharding_spec


def sharded(host, *spec, ids=range(4)):
    return xs.ShardingSpec(xs.Mesh(ids, (2, 2)), spec).upload(host)


def expect_equal(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=0)


def new_folder():
    return Path(tempfile.mkdtemp(dir=os.environ["FOLDER"]))


def chunks_of(folder, key):
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata[key]
    return sorted((*chunk.offsets, *chunk.sizes) for chunk in saved.chunks)


def restored(manager, step, shape=(4,)):
    state = {"x": torch.empty(shape)}
    manager.restore(step, state)
    return state["x"]


# ---- The planners ----


def check_loading_under_any_other_sharding():
    host = torch.randn(5, 3)
    specs = [(0, 1), ((1, 0), None), (None, (0, 1)), (1, None), (None, None)]
    for saved_spec in specs:
        folder = new_folder()
        dcp.save({"x": sharded(host, *saved_spec)}, checkpoint_id=folder, planner=xc.SPMDSavePlanner())
        for x in sharded(host * 0, *specs[0], ids=[2, 0, 3, 1]), *(sharded(host * 0, *s) for s in specs[1:]):
            before = spec_of(x)
            dcp.load({"x": x}, checkpoint_id=folder, planner=xc.SPMDLoadPlanner())
            assert torch.equal(x.cpu(), host) and spec_of(x) == before
        dcp.load(plain := {"x": torch.empty(5, 3)}, checkpoint_id=folder)
        assert torch.equal(plain["x"], host)


def check_each_tile_is_written_once_with_no_program():
    folder, host = new_folder(), torch.randn(5, 3)
    state = {"copies": sharded(host, 1, None), "short": sharded(host, None, (0, 1)), "whole": host.to("xla")}
    torch_xla.sync(wait=True)
    met.clear_all()
    dcp.save(state, checkpoint_id=folder, planner=xc.SPMDSavePlanner())
    dcp.load(state, checkpoint_id=folder, planner=xc.SPMDLoadPlanner())
    assert met.metric_data("ExecuteTime") is None
    assert chunks_of(folder, "copies") == [(0, 0, 3, 3), (3, 0, 2, 3)]
    assert chunks_of(folder, "short") == [(0, 0, 5, 1), (0, 1, 5, 1), (0, 2, 5, 1)]
    assert chunks_of(folder, "whole") == [(0, 0, 5, 3)]


def odd_state(seed, place):
    torch.manual_seed(seed)
    base, image = place(torch.randn(8, 4), 0, 1), torch.randn(2, 4, 3, 2)
    return {
        "views": [base[:4].t(), base[4:].view(-1)],
        "reshaped": place(torch.randn(4, 4), 0, None).view(2, 8),
        "pending": place(torch.randn(4, 2), 1, 0) + 1,
        "weight": nn.Parameter(place(torch.randn(4).bfloat16(), 0)),
        "image": place(image.contiguous(memory_format=torch.channels_last), 0, 1, None, None),
        "others": {"scalar": place(torch.tensor(seed)), "empty": place(torch.ones(0, 2), 0, 1), "seed": seed},
        "host": torch.randn(2),
    }


def check_views_layouts_and_other_values():
    manager = xc.CheckpointManager(new_folder(), 1)
    manager.save(0, odd_state(1, sharded))
    manager.save_async(1, odd_state(1, sharded))
    for step, place in (0, sharded), (1, sharded), (0, lambda host, *_: host):
        manager.restore(step, state := odd_state(2, place))
        expect_equal(state, odd_state(1, lambda host, *_: host))


def check_checkpoints_that_do_not_fit():
    folder, x = new_folder(), sharded(torch.ones(4, 2), 0, None)
    dcp.save({"x": x, "number": 1}, checkpoint_id=folder, planner=xc.SPMDSavePlanner())
    for message, state in (
        ("Size mismatch", {"x": x[:2]}),
        ("Missing key", {"y": x}),
        ("not in the", {"number": x}),
    ):
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load(state, checkpoint_id=folder, planner=xc.SPMDLoadPlanner())
    dcp.load({"y": x}, checkpoint_id=folder, planner=xc.SPMDLoadPlanner(allow_partial_load=True))
    assert x.sum().item() == 8
    with (
        mock.patch.object(_helpers, "local_devices", lambda: [0, 1]),
        pytest.raises(dcp.CheckpointException, match="all must save it together"),
    ):
        dcp.save({"x": x}, checkpoint_id=new_folder(), planner=xc.SPMDSavePlanner())


# ---- The manager ----


def check_training_resumes_exactly():
    def build():
        model = nn.Linear(6, 4).to("xla")
        xs.mark_sharding(model.weight, xs.Mesh(range(4), (2, 2)), (0, 1))
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 6).to("xla")).square().sum().backward()
        optimizer.step()
        torch_xla.sync()

    manager, (model, optimizer), (twin, resumed) = xc.CheckpointManager(new_folder(), 1), build(), build()
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.2
    manager.save(1, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    before = copy.deepcopy(twin.state_dict())
    assert xc.prime_optimizer(resumed).param_groups[0]["lr"] == 0.1 and twin.weight.grad is None
    expect_equal(twin.state_dict(), before)
    manager.restore(1, {"model": twin, "optimizer": resumed})
    assert spec_of(resumed.state[twin.weight]["exp_avg"]) == spec_of(twin.weight) == "{devices=[2,2]0,1,2,3}"
    train(model, optimizer)
    train(twin, resumed)
    expect_equal(twin.state_dict(), model.state_dict())


def check_intervals_and_what_is_kept():
    local, state = new_folder(), {"x": sharded(torch.ones(4), 0)}
    dcp.save(state, checkpoint_id=local / "5")  # Not a manager's, so never deleted.
    for path in local, "memory://checkpoints":
        manager = xc.CheckpointManager(path, 10, max_to_keep=2)
        assert [step for step in range(1, 31) if manager.save(step, state)] == [10, 20, 30]
        assert manager.all_steps() == [20, 30]
        assert manager.save_async(3, state, force=True) and not manager.save_async(4, state)
        manager.join()
        manager = xc.CheckpointManager(path, 10, max_to_keep=2)
        manager.save(10, state)
        assert manager.all_steps() == [3, 10] and torch.equal(restored(manager, 3), torch.ones(4))
        with pytest.raises(ValueError, match=r"no checkpoint of step 30; its steps are \[3, 10\]"):
            manager.restore(30, state)
    assert sorted(os.listdir(local)) == ["10", "3", "5"]
    for options in {"save_interval": 0}, {"max_to_keep": -1}, {"max_pending_async": 0}:
        with pytest.raises(ValueError, match=f"{next(iter(options))} is .* at least"):
            xc.CheckpointManager(local, **{"save_interval": 1, **options})


def check_an_async_save_is_a_snapshot():
    def state_of(value):
        tensors = [sharded(torch.full((4,), value), 0), sharded(torch.full((4,), value), None)]
        return {"tensors": [*tensors, torch.full((4,), value)], "history": [value]}

    manager, state, changed = xc.CheckpointManager(new_folder(), 1), state_of(1.0), threading.Event()
    manager._background.submit(changed.wait)
    try:
        manager.save_async(0, state)
        torch._foreach_add_(state["tensors"], 1.0)
        state["history"].append(2.0)
        torch_xla.sync(wait=True)
        assert manager.all_steps() == []
    finally:
        changed.set()
    manager.restore(0, state)
    expect_equal(state, state_of(1.0))


def check_a_failed_save_is_raised_and_leaves_no_data():
    folder = new_folder()
    manager = xc.CheckpointManager(folder, 1, max_to_keep=1)
    with mock.patch.object(_storage, "_FILE_BYTES", 8):
        manager.save(0, {"x": sharded(torch.ones(4), 0)})
    files = set(folder.glob("*/*"))
    assert len([path for path in files if path.suffix == ".distcp"]) == 2
    for step in 0, 1:
        with mock.patch("os.fsync", side_effect=OSError("disk full")):
            manager.save_async(step, {"x": sharded(torch.zeros(4), 0)})
            with pytest.raises(dcp.CheckpointException, match="disk full"):
                manager.join()
    assert set(folder.glob("*/*")) == files and torch.equal(restored(manager, 0), torch.ones(4))


def check_a_save_stopped_at_any_change_to_the_folder():
    """A copy of the folder before each change is what a kill at that moment would leave."""
    folder, copies, watching = new_folder(), [], []

    def copy_folder(event, arguments):
        if watching and event in ("open", "os.rename", "os.remove", "os.rmdir"):
            watching.clear()
            copies.append(shutil.copytree(folder, new_folder() / "copy"))
            watching.append(True)

    sys.addaudithook(copy_folder)
    manager = xc.CheckpointManager(folder, 1, max_to_keep=1)
    manager.save(0, {"x": sharded(torch.zeros(4), 0)})
    watching.append(True)
    for step, value in (0, 1.0), (1, 2.0):
        manager.save(step, {"x": sharded(torch.full((4,), value), 0)})
    watching.clear()
    seen = []
    for path in copies:
        manager = xc.CheckpointManager(path, 1)
        found = {step: restored(manager, step).unique().item() for step in manager.all_steps()}
        seen += [found] * (found not in seen)
    assert seen == [{0: 0}, {0: 1}, {0: 1, 1: 2}, {1: 2}]
    assert len(list(folder.glob("*/*.distcp"))) == 1


MODULE = sys.modules[__name__]
CHECKS = checks_of(MODULE)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_checks(MODULE, 4, CHECKS, XLA_USE_SPMD="1", FOLDER=str(tmp_path_factory.mktemp("checkpoints")))


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_devices(outcomes, name):
    assert not outcomes[name], outcomes[name]


# ---- Several processes. Each has four devices, and is told that only two of them are its own. ----

WEIGHT = torch.arange(35.0).view(7, 5)


def save_and_load_half():
    rank, folder, written = int(os.environ["HALF"]), os.environ["FOLDER"], []
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    manager, own = xc.CheckpointManager(folder, 1, max_to_keep=1), [2 * rank, 2 * rank + 1]
    x = sharded(WEIGHT, 0, 1)
    with (
        mock.patch.object(_helpers, "local_devices", lambda: own),
        mock.patch.object(_helpers, "read_shard", wraps=_helpers.read_shard) as read,
        mock.patch.object(planners, "write_shards", lambda tensor, sharding, parts: written.append(parts)),
    ):
        manager.save(0, {"x": x})
        manager.save_async(1, {"x": x})
        manager.restore(1, {"x": sharded(WEIGHT * 0, None, (0, 1))})
    assert [call.args[1] for call in read.call_args_list] == own * 2 and manager.all_steps() == [1]
    expect_equal(written, [{device: WEIGHT[:, 2 * device : 2 * device + 2] for device in own}])
    dist.destroy_process_group()


def load_on_three_devices_and_be_killed_saving():
    manager = xc.CheckpointManager(os.environ["FOLDER"], 1, max_to_keep=1)
    x = xs.ShardingSpec(xs.get_1d_mesh(), (0, None)).upload(WEIGHT * 0)
    manager.restore(1, {"x": x})
    expect_equal(x, WEIGHT)
    with mock.patch("os.fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        manager.save(2, {"x": x})


def test_two_processes_then_three_devices_then_the_cpu(tmp_path):
    def run(count, name, **environment):
        options = {"XLA_USE_SPMD": "1", "FOLDER": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo", **environment}
        failure = run_checks(MODULE, count, [name], **options)[name]
        assert not failure, failure

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda half: run(4, "save_and_load_half", HALF=half), "01"))
    with pytest.raises(BrokenProcessPool):
        run(3, "load_on_three_devices_and_be_killed_saving")
    manager = xc.CheckpointManager(tmp_path, 1)
    assert list(tmp_path.glob("2/*.distcp")) and manager.all_steps() == [1]
    assert torch.equal(restored(manager, 1, (7, 5)), WEIGHT)
