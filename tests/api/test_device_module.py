"""`torch.xla` as scripts use `torch.cuda`, and `torch.accelerator`."""

import gc
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from support.devices import checks_of, run_checks

import lazuli.runtime
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from lazuli.patches import accelerator

MIB = 1 << 20


@pytest.fixture
def before():
    gc.collect()
    return torch.xla.memory_allocated()


def mebibytes(count):
    return torch.rand(count * MIB // 4).to("xla")


# ---- Memory ----


def test_allocated_memory_is_that_of_the_tensors(before):
    torch.xla.reset_accumulated_memory_stats()
    steps = lazuli.runtime.step_count()
    x = mebibytes(2)
    pending, filled, view = x.tanh(), torch.zeros(MIB, dtype=torch.uint8, device="xla"), x[1:]
    assert torch.xla.memory_allocated() - before == 5 * MIB
    del x, filled
    pending.untyped_storage().resize_(0)
    assert torch.xla.memory_allocated("xla") - before == view.untyped_storage().nbytes()
    assert lazuli.runtime.step_count() == steps
    stats = torch.xla.memory_stats()
    assert (stats["allocated_bytes.all.allocated"], stats["allocated_bytes.all.freed"]) == (5 * MIB, 3 * MIB)
    assert f"{before / MIB + 2:.1f} MiB" in torch.xla.memory_summary()


def test_properties():
    properties, (free, total) = torch.xla.get_device_properties(0), torch.xla.mem_get_info()
    assert 0 < free < total == properties.total_memory
    assert torch.xla.get_device_name(torch.device("xla")) == properties.name != ""
    assert (torch.xla.get_device_capability() > (0, 0)) == (lazuli.runtime.platform() == "cuda")
    assert torch.xla.is_bf16_supported()
    with pytest.raises(RuntimeError, match="no device xla:99"):
        torch.xla.get_device_name(99)
    with pytest.raises(ValueError, match="expected an xla device"):
        torch.xla.memory_allocated("cpu")
    with pytest.raises(AttributeError, match=r"torch\.cuda\.CUDAGraph has no counterpart"):
        torch.xla.CUDAGraph()


# ---- Events ----


@pytest.mark.parametrize("make", [torch.xla.Event, lambda **options: torch.Event("xla", **options)])
def test_events_enclose_the_work_between_them(make):
    start, end = make(enable_timing=True), make(enable_timing=True)
    x = torch.ones(3).to("xla") + 1
    steps, earliest = lazuli.runtime.step_count(), time.perf_counter()
    start.record()
    assert lazuli.runtime.step_count() == steps + 1
    y = x * 2
    end.record(torch.xla.current_stream())
    assert lazuli.runtime.step_count() == steps + 2
    end.synchronize()
    assert 0 < start.elapsed_time(end) <= 1e3 * (time.perf_counter() - earliest)
    assert y.tolist() == [4, 4, 4] and lazuli.runtime.step_count() == steps + 2
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(make(enable_timing=True))


@pytest.mark.parametrize("make", [torch.xla.Stream, lambda: torch.Stream("xla")])
def test_a_side_stream_as_a_prefetcher_uses_it(make):
    side, main = make(), torch.xla.current_stream()
    steps = lazuli.runtime.step_count()
    side.wait_stream(main)
    with side, torch.xla.stream(side):
        x = torch.arange(3.0).to("xla", non_blocking=True) * 2
    side.record_event().wait(main)
    x.record_stream(main)
    assert lazuli.runtime.step_count() == steps
    side.synchronize()
    assert lazuli.runtime.step_count() == steps + 1 and side.query() and x.tolist() == [0, 2, 4]
    assert side == torch.xla.default_stream() and side.device == x.device


# ---- The rest ----


def test_amp():
    from torch.xla.amp import GradScaler, autocast

    weight, scaler = torch.ones(2, 2).to("xla").requires_grad_(), GradScaler(init_scale=4)
    with autocast(dtype=torch.float16):
        y = F.linear(weight, weight)
    scaler.scale(y.sum()).backward()
    assert y.dtype == torch.float16 and weight.grad.tolist() == [[16, 16]] * 2


def test_nvtx_ranges_are_in_the_profile():
    with torch.autograd.profiler.profile() as profile:
        assert torch.xla.nvtx.range_push("epoch") == 0
        with torch.xla.nvtx.range("step {}", 3):
            torch.xla.nvtx.mark("here")
        assert [torch.xla.nvtx.range_pop() for _ in range(2)] == [0, -1]
    events = {event.name: event for event in profile.function_events}
    assert (events["here"].cpu_parent.name, events["step 3"].cpu_parent.name) == ("step 3", "epoch")


# ---- In a process with two devices, and no other test's tensors ----


def check_the_peak_has_a_steps_temporaries_and_can_be_reset():
    torch.xla.reset_peak_memory_stats()
    x = torch.rand(1024, 8).to("xla")
    kept = (x @ x.T).softmax(1) @ x
    assert 4 * MIB <= torch.xla.max_memory_allocated() < 13 * MIB
    assert torch.xla.max_memory_reserved() >= torch.xla.max_memory_allocated()
    torch.xla.reset_peak_memory_stats()
    assert torch.xla.max_memory_allocated() == pytest.approx(x.nbytes + kept.nbytes, abs=4096)


def check_the_peak_has_no_intermediate_that_was_never_stored():
    torch.xla.reset_peak_memory_stats()
    x = mebibytes(4)
    for _ in range(5):
        x.add_(x.sin() * x.cos())
        torch_xla.sync()
    assert 4 * MIB <= torch.xla.max_memory_allocated() < 9 * MIB


def check_empty_cache_gives_up_what_is_reserved():
    torch.xla.reset_peak_memory_stats()
    x = mebibytes(8)
    del x
    assert torch.xla.memory_reserved() >= (8 * MIB if lazuli.runtime.backend() == "executor" else 0)
    torch.xla.empty_cache()
    assert torch.xla.memory_reserved() < MIB


def check_each_device_has_its_own_memory():
    torch.xla.reset_peak_memory_stats()
    x = mebibytes(1).to("xla:1")
    y = x + 1
    assert [torch.xla.memory_allocated(index) for index in range(2)] == [0, 2 * MIB]
    assert [torch.xla.max_memory_allocated(index) // MIB for index in range(2)] == [1, 2]
    with torch.xla.device_of(y):
        assert torch.xla.memory_allocated() == 2 * MIB and torch.xla.Stream().device == y.device


def check_random_states():
    torch.xla.seed_all()
    states = torch.xla.get_rng_state_all()
    drawn = [torch.rand(4, device=f"xla:{index}").tolist() for index in range(2)]
    torch.xla.set_rng_state_all(states)
    assert [torch.rand(4, device=f"xla:{index}").tolist() for index in range(2)] == drawn
    assert [generator.initial_seed() for generator in torch.xla.default_generators] == [
        torch.xla.initial_seed()
    ] * 2
    assert torch.xla.initial_seed() != 0


def check_the_accelerators_index():
    if accelerator._has_accelerator():
        return
    with torch.accelerator.device_index(1):
        assert torch.accelerator.current_device_index() == torch.ones(1, device="xla").get_device() == 1
    assert (torch.accelerator.current_device_index(), torch.accelerator.device_count()) == (0, 2)


def check_under_spmd_the_devices_count_together():  # The last, since SPMD cannot be turned off.
    xr.use_spmd()
    x = mebibytes(2)
    xs.mark_sharding(x, xs.Mesh([0, 1], (2,), ("data",)), ("data",))
    torch.xla.reset_peak_memory_stats()
    y = x + 1
    assert torch.xla.max_memory_allocated() == torch.xla.memory_allocated() == 2 * y.nbytes


@pytest.mark.jobs
@pytest.mark.backends("executor", "xla")
def test_in_a_new_process():
    module = sys.modules[__name__]
    assert "".join(run_checks(module, 2, checks_of(module)).values()) == ""


# ---- torch.accelerator ----

without_accelerator = pytest.mark.skipif(accelerator._has_accelerator(), reason="torch has an accelerator")


@without_accelerator
def test_a_device_neutral_script_finds_xla(before):
    assert torch.accelerator.is_available()
    device = torch.accelerator.current_accelerator(check_available=True)
    x = torch.ones(256).pin_memory().to(device, non_blocking=True) + 1
    steps = lazuli.runtime.step_count()
    torch.accelerator.synchronize()
    assert x.is_xla and lazuli.runtime.step_count() == steps + 1
    assert torch.accelerator.memory_allocated() - before == x.nbytes
    assert torch.accelerator.current_stream() == torch.get_device_module(device).current_stream()


@without_accelerator
def test_torch_itself_finds_none():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert [batch.tolist() for batch in torch.utils.data.DataLoader([1], pin_memory=True)] == [[1]]


def test_compiled_code_has_torchs_answer():
    def function(x):
        return x + torch.accelerator.is_available(), torch.accelerator.current_accelerator()

    _, found = torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1))
    assert found == torch._C._accelerator_getAccelerator.__wrapped__()


def test_another_accelerator_is_kept(monkeypatch):
    monkeypatch.setattr(accelerator, "_has_accelerator", lambda: True)
    assert torch.accelerator.current_accelerator() == torch._C._accelerator_getAccelerator.__wrapped__()
