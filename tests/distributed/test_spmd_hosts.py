"""SPMD across hosts, on the mock of libtpu. It shows what Lazuli does, and nothing about a real TPU."""

import socket
import subprocess
import sys
from pathlib import Path

import mock_tpu
import pytest
from support import jobs

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.backends("xla")]

SCRIPT = Path(__file__).parent / "ranks/spmd_hosts.py"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = mock_tpu.host_variables(tmp_path_factory.mktemp("tpu"), 2) | {
        "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1",
        "TPU_HOST_BOUNDS": "1,2,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,1,1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "LAZULI_RANK_TIMEOUT": 100,
    }
    launched = [
        subprocess.Popen(
            [sys.executable, SCRIPT],
            env=jobs.environment(**shared, TPU_WORKER_ID=own),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for own in range(2)
    ]
    try:
        return [(host.communicate(timeout=200)[0], host.returncode) for host in launched]
    finally:
        for host in launched:
            host.kill()


@pytest.mark.parametrize("name", jobs.checks_in(SCRIPT))
def test_on_two_hosts(hosts, name):
    assert all(f"passed {name}\n" in printed for printed, _ in hosts), "\n".join(text for text, _ in hosts)


def test_both_hosts_end_well(hosts):
    assert [status for _, status in hosts] == [0, 0], hosts


PER_CHIP = """
import torch, torch_xla, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr
from lazuli import sharding

def main(rank):
    xr.use_spmd()
    host = torch.arange(6.0)
    split = xs.mark_sharding(host.to("xla"), xs.get_1d_mesh(), (0,)).global_tensor
    assert [sharding.process_of(device) for device in sharding.local_devices()] == [rank]
    assert xr.global_runtime_device_count() == 2 and torch.equal(split.cumsum(0).cpu(), host.cumsum(0))

torch_xla.launch(main, start_method="fork")
"""


@pytest.mark.jobs
def test_a_process_for_each_chip(tmp_path):
    run = jobs.run_script("-c", PER_CHIP, **mock_tpu.host_variables(tmp_path, 2))
    assert run.returncode == 0, run.stderr[-6000:]
    assert len(list(tmp_path.glob("joined-*"))) == 2
