"""Choosing and starting a device, with made-up TPU chips and the mock of libtpu."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import mock_tpu
import pytest
import torch
from support import TESTS, devices, jobs

import lazuli
import torch_xla
import torch_xla.runtime as xr
from lazuli import _cuda, _plugins, device_collectives, metrics
from lazuli.tpu import chips, hosts, variables
from torch_xla._internal import tpu
from torch_xla.distributed import xla_multiprocessing as xmp

pytestmark = pytest.mark.backends("xla")

TWO_HOSTS = {
    "TPU_WORKER_HOSTNAMES": "first,second",
    "TPU_WORKER_ID": "1",
    "TPU_HOST_BOUNDS": "1,1,2",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes a host that has these chips and variables, and no plugin."""
    for name in [name for name in os.environ if "TPU_" in name or name.startswith("PJRT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(_cuda, "_DEVICE_FILES", tmp_path / "dev")

    def make(count, model=mock_tpu.V5E, **given):
        monkeypatch.setattr(chips, "_ROOT", mock_tpu.make_host(tmp_path / "root", count, model))
        monkeypatch.setattr("sys.path", [str(tmp_path)])
        for name, value in given.items():
            monkeypatch.setenv(name, value)

    return make


# ---- Choosing ----


@pytest.mark.parametrize(("count", "is_installed", "chosen"), [(4, 1, "TPU"), (4, 0, "CPU"), (0, 1, "CPU")])
def test_the_tpu_is_the_default_only_with_chips_and_its_plugin(host, tmp_path, count, is_installed, chosen):
    host(count)
    if is_installed:
        (tmp_path / "libtpu").mkdir(), (tmp_path / "libtpu/libtpu.so").touch()
    assert _plugins.platform() == chosen
    assert tpu.num_available_devices() == (count if chosen == "TPU" else 0)


@pytest.mark.parametrize(("model", "generation"), [(mock_tpu.V4, 4), (mock_tpu.V8T, 8), (mock_tpu.V8I, 8)])
def test_chips_tell_their_generation(host, model, generation):
    host(4, model)
    assert (chips.count(), tpu.version()) == (4, generation)


def test_only_chips_with_a_device_file_count(host, tmp_path):
    host(4, TPU_ACCELERATOR_TYPE="v5litepod-4")
    files = tmp_path / "root/dev/vfio"
    (files / "0").unlink(), (files / "1").unlink()
    (files / "1").touch()  # What a sandbox leaves in place of another's chip.
    assert chips.visible() == [0, 1] and not hosts.are_several()

    (files / "2").unlink(), (files / "3").unlink()
    with pytest.raises(RuntimeError, match="may not open their files in /dev/vfio"):
        chips.visible()
    assert _plugins.platform() == "CPU" and "may not open" in next(_plugins._notices("cpu"))

    (tmp_path / "root/sys/bus/pci/devices/2/vfio-dev/vfio7").mkdir(parents=True)
    (files / "devices").mkdir(), (files / "devices/vfio7").symlink_to(os.devnull)
    assert chips.count() == 1
    (files.parent / "accel0").symlink_to(os.devnull)
    assert chips.count() == 4


def test_libtpu_is_not_loaded_for_another_device(host, tmp_path):
    (tmp_path / "libtpu.so").touch()
    host(0, PJRT_DEVICE="CPU", PJRT_LIBRARY_PATH=str(tmp_path / "libtpu.so"))
    with pytest.raises(RuntimeError, match=r"PJRT_DEVICE is CPU, but .* is for a TPU"):
        _plugins.find_plugin()


# ---- libtpu's variables ----


def test_a_rank_gets_one_chip_and_every_address(host):
    host(4, **TWO_HOSTS)
    assert variables.for_rank(local_rank=2, local_size=4, size=8) == {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,2",
        "TPU_HOST_BOUNDS": "2,2,2",
        "CLOUD_TPU_TASK_ID": "6",
        "TPU_PROCESS_ADDRESSES": "first:8476,first:8477,first:8478,first:8479,"
        "second:8476,second:8477,second:8478,second:8479",
        "TPU_PROCESS_PORT": "8478",
        "TPU_VISIBLE_CHIPS": "2",
        "TPU_VISIBLE_DEVICES": "2",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


@pytest.mark.parametrize("selection", ["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"])
def test_visible_chips_take_a_host_out_of_its_slice(host, selection):
    host(4, **TWO_HOSTS | {"TPU_VISIBLE_DEVICES": "0"} | {selection: "2,3"})
    second = variables.for_rank(1, 2, 2)
    assert (second["TPU_VISIBLE_CHIPS"], second["TPU_PROCESS_BOUNDS"]) == ("3", "1,2,1")
    assert second["TPU_PROCESS_ADDRESSES"] == "localhost:8476,localhost:8477"
    assert variables.for_lone_process() == {
        "TPU_VISIBLE_CHIPS": "2,3",
        "TPU_VISIBLE_DEVICES": "2,3",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,2,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_HOST_BOUNDS": "1,1,1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def grids(given):
    return given["TPU_PROCESS_BOUNDS"], given["TPU_CHIPS_PER_PROCESS_BOUNDS"]


@pytest.mark.parametrize(
    ("model", "count", "given", "grid", "one"),
    [
        (mock_tpu.V5E, 8, {}, "2,4,1", "1,1,1"),
        (mock_tpu.V6E, 8, {}, "2,4,1", "1,1,1"),
        (mock_tpu.V5E, 8, {"TPU_CHIPS_PER_HOST_BOUNDS": "4,2,1"}, "4,2,1", "1,1,1"),
        (mock_tpu.V7, 2, {}, "1,1,1,2", "1,1,1,1"),
        (mock_tpu.V7, 8, {}, "2,2,1,2", "1,1,1,1"),
        (mock_tpu.V7, 4, {"TPU_CHIPS_PER_HOST_BOUNDS": "2,1,1,2"}, "2,1,1,2", "1,1,1,1"),
        (mock_tpu.V8T, 4, {}, "2,2,1", "1,1,1"),
        (mock_tpu.V8I, 8, {}, "4,1,1,2", "1,1,1,1"),
    ],
)
def test_each_model_has_its_grid(host, monkeypatch, model, count, given, grid, one):
    host(count, model, **given)
    assert grids(variables.for_rank(0, count, count)) == (grid, one)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", ",".join(map(str, range(count))))
    assert grids(variables.for_lone_process()) == (one, grid)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "1")
    assert grids(variables.for_lone_process()) == (one, one)


def test_halves_go_by_twos(host, monkeypatch):
    host(8, mock_tpu.V7, **TWO_HOSTS)
    assert grids(variables.for_rank(0, 8, 16)) == ("2,2,2,2", "1,1,1,1")
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "0,1,2")
    with pytest.raises(RuntimeError, match="3 of those make no grid"):
        variables.for_lone_process()


@pytest.mark.parametrize(
    ("count", "alone", "several"),
    [
        (4, "v5p-8", "v5p-16"),
        (4, "v5litepod-4", "v5litepod-8"),
        (8, "v6e-8", "v6e-16"),
        (8, "tpu7x-8", "tpu7x-16"),
    ],
)
def test_the_name_of_a_slice_tells_whether_it_has_other_hosts(host, monkeypatch, count, alone, several):
    host(count, TPU_ACCELERATOR_TYPE=alone)
    assert not hosts.are_several()
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", several)
    assert hosts.are_several()


def test_a_users_flags_join_ours_and_cannot_bring_back_the_barrier(host, monkeypatch):
    given = "--undefok=a,b\n -mine -1 --xla_latency_hiding_scheduler_rerun=2 --undefok c"
    host(4, LIBTPU_INIT_ARGS=f"{given} --xla_tpu_use_enhanced_launch_barrier ")
    found = variables.for_compiler(4)
    assert found == {
        "LIBTPU_INIT_ARGS": "--xla_tpu_prefer_async_allgather_to_allreduce=true "
        "--xla_tpu_enable_flash_attention=false -mine -1 --xla_latency_hiding_scheduler_rerun=2 "
        "--xla_tpu_use_enhanced_launch_barrier=false --undefok=a,b,c,mine,xla_latency_hiding_scheduler_rerun,"
        "xla_tpu_enable_flash_attention,xla_tpu_prefer_async_allgather_to_allreduce,"
        "xla_tpu_use_enhanced_launch_barrier",
        "TPU_MEGACORE": "megacore_dense",
    }
    monkeypatch.setenv("LIBTPU_INIT_ARGS", found["LIBTPU_INIT_ARGS"])  # As a child process finds it.
    assert variables.for_compiler(4) == found


@pytest.mark.parametrize(
    ("given", "sizes", "message"),
    [
        ({}, (2, 2), "2 ranks for 4 TPU chips"),
        ({}, (4, 8), "(?s)asks no metadata server.*TPU_WORKER_HOSTNAMES.*TPU_WORKER_ID"),
        ({"TPU_ACCELERATOR_TYPE": "v4-16"}, (4, 4), "spans several TPU hosts"),
        ({"TPU_VISIBLE_CHIPS": "0,4"}, (2, 2), "distinct chips from 0 to 3"),
        ({"TPU_VISIBLE_CHIPS": "0,1,2"}, (3, 3), "Set TPU_CHIPS_PER_HOST_BOUNDS"),
        (TWO_HOSTS, (4, 12), "12 ranks, but the TPU has 2 hosts with 4 chips"),
        (TWO_HOSTS | {"TPU_WORKER_ID": "2"}, (4, 8), "TPU_WORKER_ID is '2'"),
        (TWO_HOSTS | {"TPU_HOST_BOUNDS": "1,2"}, (4, 8), "three positive numbers"),
        (TWO_HOSTS | {"TPU_HOST_BOUNDS": "1,2,2"}, (4, 8), "TPU_HOST_BOUNDS has 4 hosts"),
        (TWO_HOSTS | {"TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1"}, (4, 8), "this host uses 4 chips"),
    ],
)
def test_a_job_that_does_not_fit_the_tpu_is_refused(host, given, sizes, message):
    host(4, **given)
    with pytest.raises(RuntimeError, match=message):
        variables.for_rank(0, *sizes)


def test_spmd_needs_a_process_on_each_host_and_at_most_128_chips(host, monkeypatch):
    host(4, **TWO_HOSTS)
    assert variables.for_whole_host(2) == {}
    with pytest.raises(RuntimeError, match="3 processes, one on each host, but the TPU has 2 hosts"):
        variables.for_whole_host(3)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", ",".join(["name"] * 64))
    monkeypatch.setenv("TPU_HOST_BOUNDS", "8,8,1")
    with pytest.raises(NotImplementedError, match="at most 128 devices, but this TPU has 256"):
        variables.for_whole_host(64)


def test_one_process_cannot_span_hosts(host):
    host(4, **TWO_HOSTS)
    with pytest.raises(RuntimeError, match="one process cannot span them"):
        variables.for_lone_process()


# ---- Starting, each time in a new process ----


def check_start():
    """Notes what the start said, and then the platform or the error."""
    mock_tpu.use_chips()
    _plugins._PLATFORMS["TPU"] = _plugins._PLATFORMS["TPU"]._replace(libraries=())  # Never the real one.
    with (mock_tpu.own_folder() / "said").open("w") as said, contextlib.redirect_stderr(said):
        try:
            assert (torch.arange(3, device="xla") * 2).tolist() == [0, 2, 4]
            print(xr.device_type(), len(torch_xla.devices()), file=said)
        except RuntimeError as error:
            print(error, file=said)


def check_spawning_after_the_start():
    mock_tpu.use_chips()
    torch.ones(1, device="xla")
    with pytest.raises(RuntimeError, match="this process holds the TPU"):
        xmp.spawn(print)


def run_check(name, folder, count, **given):
    environment = mock_tpu.host_variables(folder, count) | {"CUDA_VISIBLE_DEVICES": ""} | given
    assert devices.run_checks(sys.modules[__name__], 1, [name], **environment) == {name: ""}


def said_at_start(folder, count, **given):
    run_check("check_start", folder, count, **given)
    return (folder / "said").read_text().splitlines()


def test_a_tpu_starts_with_its_options(tmp_path):
    assert said_at_start(tmp_path, 4) == ["TPU 4"]
    (start,) = mock_tpu.starts(tmp_path)
    assert {name: value for name, value in start.items() if name.startswith("option")} == {
        "option ml_framework_name": "Lazuli",
        "option ml_framework_version": lazuli.__version__,
        "option max_inflight_computations": "32",
    }
    assert len(start["LIBTPU_INIT_ARGS"].split()) == 5 and "insecure" not in start["LIBTPU_INIT_ARGS"]


def test_the_manuals_cure_for_a_hanging_handshake_adds_its_flag_and_loses_none(tmp_path, monkeypatch):
    (cure,) = re.findall("`LIBTPU_INIT_ARGS=(.*?)`", (TESTS.parent / "docs/accelerators.md").read_text())
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    usual = variables.for_compiler(5)["LIBTPU_INIT_ARGS"].split()[:-1]
    assert said_at_start(tmp_path, 1, LIBTPU_INIT_ARGS=cure) == ["TPU 1"]
    (start,) = mock_tpu.starts(tmp_path)
    assert set(start["LIBTPU_INIT_ARGS"].split()[:-1]) == {*usual, "--slicebuilder_use_insecure_grpc=true"}


@pytest.mark.parametrize(
    ("count", "given", "notice", "result"),
    [
        (2, {"PJRT_DEVICE": ""}, "running on the TPU. PJRT_DEVICE=CPU", "TPU 2"),
        (2, {"PJRT_DEVICE": "", "TPU_LIBRARY_PATH": ""}, 'pip install "lazuli-xla[tpu]"', "CPU 1"),
        (2, {"PJRT_DEVICE": "CPU", "XRT_TPU_CONFIG": "w;0;h:1", "XRT_WORKERS": "w"}, "no effect", "CPU 1"),
    ],
)
def test_one_line_says_what_was_chosen(tmp_path, count, given, notice, result):
    line, last = said_at_start(tmp_path, count, **given)
    assert line.startswith("lazuli: ") and notice in line and last == result
    assert len(mock_tpu.starts(tmp_path)) == result.startswith("TPU")


def test_a_machine_with_only_a_cpu_says_nothing(tmp_path):
    assert said_at_start(tmp_path, 0, PJRT_DEVICE="") == ["CPU 1"]
    assert not mock_tpu.starts(tmp_path)


def test_any_plugin_loads_by_its_path(tmp_path):
    given = {"PJRT_DEVICE": "", "PJRT_LIBRARY_PATH": str(mock_tpu.plugin()), "MOCK_TPU_CHIPS": "1"}
    assert said_at_start(tmp_path, 0, **given) == [
        "lazuli: running on the 'tpu' plugin that PJRT_LIBRARY_PATH names.",
        "TPU 1",
    ]


@pytest.mark.parametrize(
    ("count", "given", "message"),
    [
        (0, {}, "A TPU was asked for, but"),
        (
            1,
            {"TPU_LIBRARY_PATH": str(mock_tpu.CPU_PLUGIN)},
            "asked for is 'tpu', but the plugin is for 'cpu'",
        ),
        (
            0,
            {"PJRT_DEVICE": "NEURON", "PJRT_LIBRARY_PATH": str(mock_tpu.CPU_PLUGIN)},
            "asked for is 'neuron'",
        ),
    ],
)
def test_an_absent_device_is_an_error(tmp_path, count, given, message):
    (line,) = said_at_start(tmp_path, count, **given)
    assert message in line
    assert mock_tpu.starts(tmp_path) == []


def test_a_process_that_holds_the_tpu_starts_no_ranks(tmp_path):
    run_check("check_spawning_after_the_start", tmp_path, 2)


def check_one_process():
    mock_tpu.use_chips()
    xmp.spawn(lambda _: None, nprocs=1)
    assert tpu.num_available_devices() == 4
    found = []
    xmp.spawn(lambda _: found.extend(torch_xla.devices()), nprocs=1)
    assert len(found) == 1


def test_one_process_takes_one_chip_even_of_a_slice(tmp_path):
    run_check("check_one_process", tmp_path, 4, **TWO_HOSTS)
    (start,) = mock_tpu.starts(tmp_path)
    assert (start["TPU_VISIBLE_CHIPS"], start["TPU_HOST_BOUNDS"]) == ("0", "1,1,1")


def check_collectives_of_all_chips_and_of_some():
    mock_tpu.use_chips()
    ones, loads = [torch.ones(2).to(device) for device in torch_xla.devices()], []
    for group in ones, ones[2:]:
        metrics.clear()
        assert device_collectives.all_reduce(group, "sum")[-1].tolist() == [len(group)] * 2
        loads.append(metrics.counters().get("PersistentCacheHit", 0))
    (mock_tpu.own_folder() / "loads").write_text(str(loads))


def test_only_a_collective_of_all_chips_is_loaded_from_disk(tmp_path):
    cache = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path / "cache"), "LAZULI_DISK_CACHE_MIB": "10"}
    for folder, loads in (tmp_path / "first", "[0, 0]"), (tmp_path / "second", "[1, 0]"):
        folder.mkdir()
        run_check("check_collectives_of_all_chips_and_of_some", folder, 4, **cache)
        assert (folder / "loads").read_text() == loads


# ---- Ranks ----

COLLECTIVES = TESTS / "distributed/ranks/collectives.py"
TRAINS = "it_trains_as_one_cpu"


@pytest.mark.jobs
def test_each_chip_gets_a_rank_and_xla_joins_them(tmp_path):
    run = jobs.run_script(COLLECTIVES, "fork", **mock_tpu.host_variables(tmp_path, 4))
    assert run.returncode == 0, run.stderr[-6000:]
    jobs.assert_passed(run, TRAINS, 4)
    given = sorted((start["RANK"], start["TPU_VISIBLE_CHIPS"]) for start in mock_tpu.starts(tmp_path))
    assert given == [(str(rank), str(rank)) for rank in range(4)]
    assert len(list(tmp_path.glob("joined-*"))) == 4


@pytest.mark.jobs
def test_the_ranks_of_two_hosts_form_one_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = (
        mock_tpu.host_variables(tmp_path, 2) | TWO_HOSTS | {"MASTER_PORT": port, "LAZULI_RANK_TIMEOUT": 200}
    )
    shared |= {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,2,1"}
    launched = [
        subprocess.Popen(
            [sys.executable, COLLECTIVES, "fork"],
            env=jobs.environment(**shared | {"TPU_WORKER_ID": own}, CHECKS=TRAINS),
            stdout=subprocess.PIPE,
            text=True,
        )
        for own in range(2)
    ]
    outputs = [sorted(host.communicate()[0].splitlines()) for host in launched]
    assert [host.returncode for host in launched] == [0, 0]
    assert outputs == [[f"rank {rank} passed {TRAINS}" for rank in own] for own in ((0, 1), (2, 3))]
    given = sorted(
        (start["CLOUD_TPU_TASK_ID"], start["TPU_VISIBLE_CHIPS"]) for start in mock_tpu.starts(tmp_path)
    )
    assert given == [("0", "0"), ("1", "1"), ("2", "0"), ("3", "1")]
