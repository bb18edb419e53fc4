"""PyTorch/XLA's variables and modes. Each check has a process of its own, whose runtime has yet to start."""

import contextlib
import copy
import io
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from support.devices import run_checks
from torch import nn

import lazuli.runtime
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from lazuli import _disk_cache, _plugins
from torch_xla.experimental import plugins

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.backends("executor")]

spec_of = torch_xla._XLAC._get_xla_sharding_spec


def run(check, folder, device_count=1, **variables):
    name = check.__name__
    failure = run_checks(sys.modules[__name__], device_count, [name], FOLDER=str(folder), **variables)[name]
    assert not failure, failure


def here(name):
    return Path(os.environ["FOLDER"], name)


def three_steps():
    x = torch.arange(4.0).to("xla")
    for _ in range(2):
        x = x.tanh()
        torch_xla.sync()
    torch_xla.sync()  # It has nothing to run.
    x.sin().tolist()


# ---- Debugging ----


@pytest.mark.parametrize(("level", "compiles", "steps"), [("0", 0, 0), ("true", 2, 0), (' "2"\r', 2, 3)])
def test_debug_levels(level, compiles, steps, tmp_path):
    log = tmp_path / "log"
    log.touch()
    variables = {"PT_XLA_DEBUG_LEVEL": level, "PT_XLA_DEBUG": "1", "PT_XLA_DEBUG_FILE": str(log)}
    run(three_steps, tmp_path, LAZULI_CPU_KERNELS="0", **variables)
    assert log.read_text().count("compiled program") == compiles
    ended = re.findall(
        r"step (\w+) on xla:0 .* ended by a (\w+).*, at .*test_environment.py:\d+", log.read_text()
    )
    assert [cause for _, cause in ended] == ["marker", "marker", "read"][:steps]
    assert len({digest for digest, _ in ended}) == min(steps, 2)


@pytest.mark.parametrize(
    ("format", "tanh"), [("HLO", "stablehlo.tanh"), ("dot", 'label="tanh\\nfloat32 [4]"')]
)
def test_each_step_is_appended_to_a_file(format, tanh, tmp_path):
    (tmp_path / "steps.0").write_text("earlier\n")
    run(three_steps, tmp_path, XLA_SAVE_TENSORS_FILE=str(tmp_path / "steps"), XLA_SAVE_TENSORS_FMT=format)
    first, *steps = (tmp_path / "steps.0").read_text().split("// step ")
    assert first == "earlier\n" and [tanh in step for step in steps] == [True, True, False]


def a_failure_shows_its_program():
    safe = torch.arange(3.0).to("xla")
    assert safe.tanh()[0] == 0 and not here("failed").exists()
    with pytest.raises(torch.OutOfMemoryError, match=r"stablehlo\.exponential"):
        _huge = safe[0].expand(2**23, 2**23).exp()
        torch_xla.sync(wait=True)
    assert "stablehlo.exponential" in here("failed").read_text() and (safe * 2).tolist() == [0, 2, 4]


@pytest.mark.parametrize("has_executor", "10")
def test_a_failure_shows_its_program(has_executor, tmp_path):
    variables = {"XLA_SAVE_HLO_FILE": str(tmp_path / "failed"), "XLA_DUMP_HLO_GRAPH": "yes"}
    run(a_failure_shows_its_program, tmp_path, LAZULI_CPU_KERNELS=has_executor, **variables)


def xla_dumps_its_programs():
    del os.environ["LAZULI_CPU_KERNELS"], os.environ["LAZULI_DISK_CACHE_MIB"]
    three_steps()
    assert any("tanh" in path.read_text() for path in here("dump").glob("*before_optimizations.txt"))
    assert _disk_cache.settings().most_bytes == 0


def test_xla_dumps_its_programs(tmp_path):
    run(xla_dumps_its_programs, tmp_path, XLA_FLAGS=f"--xla_dump_to={tmp_path}/dump")


def programs_name_their_source_lines():
    source = "y = x.tanh()\nz = torch.nn.functional.layer_norm(y, [4]).sort()[0]"
    exec(
        compile(source, 'a "déjà":vu\\.py', "exec"),
        names := {"x": torch.arange(4.0).to("xla"), "torch": torch},
    )
    lines = [line for line in xm.get_stablehlo().splitlines() if "stablehlo.tanh" in line or "sqrt" in line]
    assert [line.split(" loc")[1] for line in lines] == [
        f'("a \\22d\\C3\\A9j\\C3\\A0\\22:vu\\5C.py":{number}:0)' for number in (1, 2)
    ]
    exec(source, expected := {"x": torch.arange(4.0), "torch": torch})
    torch.testing.assert_close(names["z"].cpu(), expected["z"])


def test_programs_name_their_source_lines(tmp_path):
    run(programs_name_their_source_lines, tmp_path, XLA_HLO_DEBUG="1", LAZULI_CPU_KERNELS="0")


def test_metrics_are_appended_at_each_marker(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XLA_METRICS_FILE", f" {tmp_path}/metrics\r")
    met.clear_all()
    three_steps()
    reports = re.findall(
        r"\[MetricsData; step=(\d+)].*?MarkStep\s+Value: (\d)", (tmp_path / "metrics").read_text(), re.S
    )
    assert [(int(step) - int(reports[0][0]), marks) for step, marks in reports] == [
        (0, "1"),
        (1, "2"),
        (2, "3"),
    ]
    monkeypatch.setenv("XLA_METRICS_FILE", "STDOUT")
    torch_xla.sync()
    assert "Counter: MarkStep" in capsys.readouterr().out
    for path, cause in (tmp_path / "missing" / "metrics", "No such file"), ("/dev/full", "No space"):
        monkeypatch.setenv("XLA_METRICS_FILE", str(path))
        with pytest.raises(OSError, match=f"XLA_METRICS_FILE: cannot write {path}: {cause}"):
            torch_xla.sync()


def test_a_marker_waits_on_request(monkeypatch):
    monkeypatch.setenv("XLA_SYNC_WAIT", "True")
    safe = torch.arange(3.0).to("xla")
    with pytest.raises(torch.OutOfMemoryError):
        _huge = safe[0].expand(2**23, 2**23).exp()
        torch_xla.sync()


def test_new_graphs_of_dynamo_are_printed(monkeypatch, capsys):
    monkeypatch.setenv("XLA_DYNAMO_DEBUG", "1")
    compiled = torch.compile(lambda x: x.tanh(), backend="openxla")
    for _ in range(2):
        compiled(torch.ones(2, device="xla"))
    assert capsys.readouterr().err.count("aten.tanh") == 1


def bad_values_are_named_and_unused_flags_are_told():
    bad = "PT_XLA_DEBUG_LEVEL XLA_SAVE_TENSORS_FMT XLA_DUMP_HLO_GRAPH XLA_USE_EAGER_DEBUG_MODE XLA_AUTO_SPMD"
    for name in *bad.split(), "XLA_IR_DEBUG":
        os.environ[name] = "-maybe"
        with pytest.raises(RuntimeError, match=f"{name} is '-maybe'"):
            torch.ones(1, device="xla")
        del os.environ[name]
    os.environ.update(XLA_USE_EAGER_DEBUG_MODE="on", XLA_USE_32BIT_LONG="0", XLA_USE_F16="1")
    assert torch_xla.experimental.is_eager_mode()
    with contextlib.redirect_stderr(io.StringIO()) as told:
        torch.arange(3.0).to("xla").sin().cos()
    assert re.findall(r"lazuli: (.*) has no effect", told.getvalue()) == ["XLA_USE_F16"]
    assert lazuli.runtime.step_count() == 2
    torch_xla.experimental.eager_mode(False)
    assert not torch_xla.experimental.is_eager_mode()


def test_bad_values_are_named_and_unused_flags_are_told(tmp_path):
    run(bad_values_are_named_and_unused_flags_are_told, tmp_path)


# ---- Devices ----


def test_gpu_num_devices_counts_the_ranks(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CUDA"), monkeypatch.setenv("GPU_NUM_DEVICES", " 3")
    assert _plugins.rank_count() == 3


def test_the_master_address_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert xr.get_master_ip() == "127.0.0.1"
    slice_of_two = {"WORKER_HOSTNAMES": "127.0.0.5, 127.0.0.6", "WORKER_ID": "1", "HOST_BOUNDS": "1,1,2"}
    for name, value in (slice_of_two | {"CHIPS_PER_HOST_BOUNDS": "2,2,1"}).items():
        monkeypatch.setenv(f"TPU_{name}", value)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    assert xr.get_master_ip() == "127.0.0.5"
    for name, address in ("localhost\n", "127.0.0.1"), ("::1", "::1"):
        monkeypatch.setenv("MASTER_ADDR", name)
        assert xr.get_master_ip() == address


class Example(plugins.DevicePlugin):
    options = {"unknown": 1}  # noqa: RUF012

    def library_path(self):
        return str(_plugins.find_plugin("CPU"))

    def configure_single_process(self):
        os.environ["CPU_NUM_DEVICES"] = "2"

    def physical_chip_count(self):
        return 5

    def client_create_options(self):
        return self.options


def an_installed_plugin_is_a_device():
    here("example-1.dist-info").mkdir()
    here("example-1.dist-info/METADATA").write_text("Name: example\nVersion: 1\n")
    here("example-1.dist-info/entry_points.txt").write_text(
        f"[torch_xla.plugins]\nexample = {__name__}:Example\n"
    )
    sys.path.append(os.environ["FOLDER"])
    xr.set_device_type("example")
    assert _plugins.rank_count() == 5
    with pytest.raises(RuntimeError, match="Example asks for client options"):
        torch_xla.device_count()
    Example.options = {}
    assert torch.ones(2, device="xla:1").sum().item() == 2
    with pytest.raises(RuntimeError, match="Can't change device type"):
        xr.set_device_type("TPU")


def test_an_installed_plugin_is_a_device(tmp_path):
    run(an_installed_plugin_is_a_device, tmp_path)


# ---- Automatic sharding ----


def trains_as_on_the_cpu(distribute):
    model = nn.Sequential(nn.Linear(66, 32), nn.Tanh(), nn.Linear(32, 34))
    twin, batch = distribute(copy.deepcopy(model)), torch.randn(16, 66)
    for each, device in (model, "cpu"), (twin, "xla"):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            each(batch.to(device)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(twin.parameters()), list(model.parameters()), check_device=False)
    return [spec_of(tensor) for tensor in (batch.to("xla"), twin[0].weight, twin[2].weight, twin[2].bias)]


def the_policy_splits_batches_and_weights():
    from torch.distributed.tensor import distribute_module, init_device_mesh

    mesh = init_device_mesh("xla", (xr.global_runtime_device_count(),))
    rows, columns = "{devices=[4,1]0,1,2,3}", "{devices=[1,4]0,1,2,3}"
    specs = trains_as_on_the_cpu(lambda model: distribute_module(model, mesh, xs.auto_policy))
    assert specs == [rows, rows, columns, "{replicated}"]
    marked = torch.ones(64, 64).to("xla")
    xs.mark_sharding(marked, xs.get_1d_mesh("all"), (None, "all"))
    assert spec_of(marked) == columns and marked.sum().item() == 4096


def the_variables_choose_a_mesh():
    for mesh, message in ("2x2", "must be numbers"), ("99,99", "a mesh has up to"):
        os.environ["XLA_AUTO_SPMD_MESH"] = mesh
        with pytest.raises(RuntimeError, match=message):
            torch_xla.device_count()
    os.environ["XLA_AUTO_SPMD_MESH"] = "2, 2"
    assert xr.is_spmd()
    assert trains_as_on_the_cpu(lambda model: model.to("xla"))[:3] == ["{devices=[2,2]0,1,2,3}"] * 3
    assert spec_of(torch.ones(2, 1023).to("xla")) == "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}"
    os.environ["XLA_AUTO_SPMD_MESH"] = "3"
    xr.use_spmd(auto=True)
    with pytest.raises(RuntimeError, match=r"XLA_AUTO_SPMD_MESH is \[3\], but there are 4"):
        torch.ones(64, 64).to("xla")


def test_automatic_sharding(tmp_path):
    run(the_policy_splits_batches_and_weights, tmp_path, 4)
    run(the_variables_choose_a_mesh, tmp_path, 4, XLA_AUTO_SPMD="true")


# ---- Preemption ----


def the_step_after_a_preemption_is_saved():
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager

    heard, state = [], {"weight": torch.arange(4.0).to("xla")}
    assert not CheckpointManager(here("steps"), 100).chkpt_on_preemption
    signal.signal(signal.SIGTERM, lambda *_: heard.append("by the script"))
    manager = CheckpointManager(here("steps"), 100, chkpt_on_preemption=True, num_of_threads=2)
    for step in range(1, 6):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        assert manager.save(step, state) == manager.reached_preemption(step) == (step == 3)
    manager.restore(3, restored := {"weight": torch.zeros(4).to("xla")})
    assert (manager.all_steps(), restored["weight"].tolist(), heard) == ([3], [0, 1, 2, 3], ["by the script"])


def test_the_step_after_a_preemption_is_saved(tmp_path):
    run(the_step_after_a_preemption_is_saved, tmp_path)


def preempted_rank(index):
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager

    torch.distributed.init_process_group("gloo", init_method="xla://")
    manager = CheckpointManager(here("steps"), 100, chkpt_on_preemption=True)
    for step in range(1, 4):
        if (index, step) == (1, 2):
            signal.raise_signal(signal.SIGTERM)
        assert manager.save(step, {"weight": torch.ones(2).to("xla")}) == (step == 2)
    three_steps()


def two_ranks():
    torch_xla.launch(preempted_rank, start_method="fork")


def test_ranks_save_together_and_keep_their_logs_apart(tmp_path):
    logs = {
        "XLA_METRICS_FILE": str(tmp_path / "metrics"),
        "XLA_SAVE_TENSORS_FILE": str(tmp_path / "programs"),
    }
    run(two_ranks, tmp_path, 2, **logs)
    assert sorted(os.listdir(tmp_path)) == ["metrics.0", "programs.0", "programs.1", "steps"]
