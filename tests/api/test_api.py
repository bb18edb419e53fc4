"""torch_xla's devices, step markers, closures, random state and small helpers."""

import io
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import lazuli.runtime
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu

IMPORT_THEN_EXIT = """
import pkgutil, time, lazuli.runtime, torch, torch_xla
for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla."):
    if not module.name.startswith("torch_xla._fastai."):  # Those load only once fastai has.
        __import__(module.name)
xm = torch_xla.core.xla_model
assert (torch_xla.runtime.device_type(), xm.xrt_world_size(), xm.is_master_ordinal()) == ("CPU", 1, True)
assert torch_xla.debug.metrics.metrics_report() == ""
assert not lazuli.runtime.is_started()

def report(loss):
    time.sleep(0.2)
    print(loss.item())
xm.add_step_closure(report, (torch.tensor(2.0).to("xla") * 3,), run_async=True)
xm.mark_step()
"""


def test_importing_starts_nothing_and_exiting_finishes_background_closures():
    command, environment = [sys.executable, "-c", IMPORT_THEN_EXIT], {**os.environ, "PJRT_DEVICE": "CPU"}
    assert subprocess.check_output(command, env=environment, text=True, timeout=120) == "6.0\n"


def test_one_device_under_all_its_names():
    first = torch.device("xla:0")
    assert (
        torch_xla.device() == torch_xla.device(0) == xm.xla_device() == xm.xla_device(devkind="TPU") == first
    )
    assert torch.ones(1, device="xla").device == first
    assert (torch_xla.devices(), torch_xla.real_devices()) == ([first], ["CPU:0"])
    assert xm.get_xla_supported_devices() == xm.get_xla_supported_devices("TPU", 8) == ["xla:0"]
    assert torch_xla.device_count() == xr.global_runtime_device_count() == xr.world_size() == 1
    assert xr.global_ordinal() == xm.get_ordinal() == xm.get_local_ordinal() == 0
    assert xr.device_type() == "CPU"


@pytest.mark.parametrize("index", [-1, 1])
def test_a_missing_device_is_an_error(index):
    with pytest.raises(IndexError, match=f"no device xla:{index}: this process has 1"):
        torch_xla.device(index)


def doubled():
    """Pending work, which runs at the next marker as long as the result is held."""
    return torch.arange(3.0).to("xla") * 2


def runs():
    xm.wait_device_ops()
    return (met.metric_data("ExecuteTime") or [0])[0]


@pytest.mark.parametrize("marker", [torch_xla.sync, xm.mark_step, lambda: torch_xla.sync(wait=True)])
def test_a_marker_runs_pending_work_once(marker):
    torch_xla.sync()
    before, result = runs(), doubled()
    assert runs() == before
    marker()
    assert runs() == before + 1
    assert result.tolist() == [0, 2, 4]
    assert runs() == before + 1


def test_step_is_a_block_and_a_decorator():
    torch_xla.sync()
    before, earlier = runs(), doubled()
    with torch_xla.step():
        assert runs() == before + 1
        inside = earlier * 2
    assert runs() == before + 2
    as_a_step = torch_xla.step()(doubled)
    results = [as_a_step(), as_a_step()]
    assert runs() == before + 4
    assert [inside.tolist(), results[1].tolist()] == [[0, 4, 8], [0, 2, 4]]


@pytest.mark.parametrize("block", [torch_xla.step, torch_xla.compile])
@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize(("error", "steps"), [(KeyError, 1), (KeyboardInterrupt, 0)])
def test_a_block_that_fails_ends_its_step(block, is_eager, error, steps):
    torch_xla.sync()
    before, seen = runs(), []
    with pytest.raises(error), torch_xla.experimental.eager_mode_context(is_eager), block():
        result = doubled().neg()
        xm.add_step_closure(seen.append, ["called"])
        raise error
    assert (runs() - before, len(seen)) == (steps, steps)
    torch_xla.sync()
    assert (result.tolist(), seen) == ([0, -2, -4], ["called"])


def test_closures_run_once_and_in_order_after_the_marker():
    seen = []
    xm.add_step_closure(lambda tensor: seen.append(tensor.tolist()), args=(doubled(),))
    xm.add_step_closure(lambda: xm.add_step_closure(seen.append, ["next step"]))
    xm.add_step_closure(seen.append, ["last"])
    assert seen == []
    xm.mark_step()
    assert seen == [[0, 2, 4], "last"]
    xm.mark_step()
    xm.mark_step()
    assert seen == [[0, 2, 4], "last", "next step"]


def test_a_failing_closure_does_not_lose_the_others():
    seen = []
    xm.add_step_closure(int, ["not a number"])
    xm.add_step_closure(seen.append, [1])
    with pytest.raises(ValueError, match="not a number"):
        xm.mark_step()
    xm.mark_step()
    assert seen == [1]


def test_closures_belong_to_their_thread():
    seen = []
    xm.add_step_closure(seen.append, [1])
    other = threading.Thread(target=xm.mark_step)
    other.start()
    other.join()
    assert seen == []
    xm.mark_step()
    assert seen == [1]


def test_background_closures_do_not_hold_up_the_marker_and_report_errors():
    gate, seen = threading.Event(), []
    xm.add_step_closure(gate.wait, [60], run_async=True)
    xm.add_step_closure(lambda tensor: seen.append(tensor.tolist()), [doubled()], run_async=True)
    xm.add_step_closure(int, ["not a number"], run_async=True)
    xm.mark_step()
    assert seen == []
    gate.set()
    with pytest.raises(ValueError, match="not a number"):
        xm.wait_device_ops()
    assert seen == [[0, 2, 4]]


def test_optimizer_step_passes_arguments_and_marks_with_a_barrier():
    weight = nn.Parameter(torch.ones(2).to("xla"))
    weight.grad = torch.tensor([1.0, 2.0]).to("xla")
    optimizer, marked = torch.optim.SGD([weight], lr=0.25), []
    xm.add_step_closure(marked.append, [True])
    assert xm.optimizer_step(optimizer, optimizer_args={"closure": lambda: "the loss"}) == "the loss"
    assert not marked
    xm.optimizer_step(optimizer, barrier=True)
    assert marked
    assert weight.tolist() == [0.5, 0]


def draw():
    return torch.rand(8, device="xla").tolist()


def test_manual_seed_replays_and_leaves_the_cpu_alone():
    cpu_state = torch.get_rng_state()
    torch_xla.manual_seed(5)
    first, second = draw(), draw()
    torch_xla.manual_seed(6, "xla:0")
    assert first != second != draw() != first
    torch_xla.manual_seed(5)
    assert draw() == first
    assert torch.equal(torch.get_rng_state(), cpu_state)
    with pytest.raises(ValueError, match="expected an xla device, but got cpu"):
        torch_xla.manual_seed(5, "cpu")


@pytest.mark.parametrize("seed", [7, 2**63 + 1, 2**64 - 1])
@pytest.mark.parametrize("draws_before", [0, 2])
def test_the_random_state_is_an_int64_that_replays(seed, draws_before):
    xm.set_rng_state(seed)
    earlier = [draw() for _ in range(draws_before)]
    state = torch.tensor(xm.get_rng_state()).item()
    assert xm.get_rng_state() == state
    assert draws_before or state % 2**64 == seed
    later = [draw(), draw()]
    assert not any(values in earlier for values in later)
    xm.set_rng_state(state)
    assert [draw(), draw()] == later
    assert lazuli.runtime.default_generator().initial_seed() == state % 2**64


def test_master_print(capsys):
    file = io.StringIO()
    xm.master_print("loss", 1.5)
    xm.master_print("elsewhere", fd=file, flush=True)
    assert (capsys.readouterr().out, file.getvalue()) == ("loss 1.5\n", "elsewhere\n")


def test_rate_tracker(monkeypatch):
    now = 100.0
    monkeypatch.setattr(xm.time, "perf_counter", lambda: now)
    tracker = xm.RateTracker(smooth_factor=0.25)
    assert tracker.rate() == tracker.global_rate() == 0
    now += 2
    tracker.add(20)
    assert tracker.rate() == 10
    now += 1
    tracker.add(70)
    assert (tracker.rate(), tracker.global_rate()) == (0.25 * 10 + 0.75 * 70, 30)


def test_sample_generator_repeats_on_every_pass():
    samples = xu.SampleGenerator(data="batch", sample_count=3)
    assert (len(samples), next(samples)) == (3, "batch")
    assert list(samples) == list(samples) == ["batch"] * 3


def test_getenv_as(monkeypatch):
    assert xu.getenv_as("LAZULI_TEST_VALUE", int, defval=4) == 4
    monkeypatch.setenv("LAZULI_TEST_VALUE", "0")
    assert xu.getenv_as("LAZULI_TEST_VALUE", bool, True) is False
    assert xu.getenv_as("LAZULI_TEST_VALUE", str) == "0"
    monkeypatch.setenv("LAZULI_TEST_VALUE", "many")
    with pytest.raises(ValueError, match="LAZULI_TEST_VALUE='many'"):
        xu.getenv_as("LAZULI_TEST_VALUE", int)


def test_streams_and_events():
    start, end, side = (
        torch.xla.Event(enable_timing=True),
        torch.xla.Event(enable_timing=True),
        torch.xla.Stream(),
    )
    start.record()
    with torch.xla.stream(side):
        doubled = torch.arange(3.0).to("xla") * 2
    torch.xla.current_stream().wait_event(side.record_event())
    steps = lazuli.runtime.step_count()
    end.record(), torch.xla.empty_cache()
    assert end.query() and lazuli.runtime.step_count() == steps + 1 and doubled.tolist() == [0, 2, 4]
    assert start.elapsed_time(end) == -end.elapsed_time(start) and side == torch.xla.current_stream("xla")
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(side.record_event())
