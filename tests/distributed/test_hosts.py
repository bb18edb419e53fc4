"""Two hosts, each a network namespace that reaches only the other."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import TESTS, jobs

pytestmark = pytest.mark.jobs
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    names = [f"lazuli-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("making a network namespace needs root and iproute2")
            cleanup.callback(ip, "netns", "delete", name)
        ip(
            "-n",
            names[0],
            "link",
            "add",
            "name",
            "wire",
            "type",
            "veth",
            "peer",
            "name",
            "wire",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            (
                ip("-n", name, "link", "set", "dev", "wire", "up"),
                ip("-n", name, "link", "set", "dev", "lo", "up"),
            )
        yield names


def kill_host(agent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
            process.send_signal(signal.SIGKILL)
    agent.wait()


@pytest.fixture
def torchrun(hosts, tmp_path):
    """Starts torchrun on a host, whose output goes to the file `log`."""
    agents = []

    def start(host, command, restarts=0, rendezvous="static", ranks=1):
        options = {"nnodes": 2, "nproc-per-node": ranks, "max-restarts": restarts, "rdzv-backend": rendezvous}
        options |= {"rdzv-endpoint": f"{ADDRESSES[0]}:29400", "local-addr": ADDRESSES[host]}
        variables = {}
        if rendezvous == "static":
            options["node-rank"] = host
        else:
            options["rdzv-conf"] = f"is_host={int(host == 0)}"
            # Otherwise torchrun never tells a new host where the store is.
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = 1
        command = [
            *("ip", "netns", "exec", hosts[host], sys.executable, "-m", "torch.distributed.run"),
            *(f"--{name}={value}" for name, value in options.items()),
            *command,
        ]
        with (tmp_path / "log").open("a") as log:
            agents.append(
                subprocess.Popen(command, env=jobs.environment(**variables), stdout=log, stderr=log)
            )
        return agents[-1]

    yield start
    for agent in agents:
        if agent.poll() is None:
            kill_host(agent)


@pytest.fixture
def start(torchrun, tmp_path):
    script = TESTS / "distributed/ranks/resumable.py"
    return lambda host, mishap, *options: torchrun(host, (script, tmp_path, mishap), *options)


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_a_job_resumes_after_a_host_is_killed(rendezvous, start, tmp_path):
    first, second = start(0, "pause", 3, rendezvous), start(1, "pause", 3, rendezvous)
    deadline = time.monotonic() + 600
    while not (tmp_path / "paused").exists():
        assert first.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
        time.sleep(0.1)
    kill_host(second)
    second = start(1, "pause", 3, rendezvous)
    assert (first.wait(600), second.wait(600)) == (0, 0), (tmp_path / "log").read_text()
    saved = torch.load(tmp_path / "checkpoint")
    assert (saved["start"], saved["hosts"]) == (1, [(0, 0, 0), (1, 0, 0)])
    jobs.assert_as_on_one_cpu(saved["model"])
    assert "has lost its connection to rank 1" in (tmp_path / "log").read_text()


def test_a_host_hears_of_the_others_error(start, tmp_path):
    agents = start(0, "raise", 0), start(1, "raise", 0)
    assert all(agent.wait(600) != 0 for agent in agents)
    assert "but rank 1 failed with LookupError: no such sample" in (tmp_path / "log").read_text()


def test_a_llama_that_is_killed_while_it_saves_resumes_on_fewer_ranks(torchrun, tmp_path):
    transformers = pytest.importorskip("transformers")
    script, folder, log = TESTS.parent / "examples/train_llama.py", tmp_path / "run", tmp_path / "log"
    torn = folder / "step-00000004"
    torn.mkdir(parents=True)
    os.mkfifo(torn / "__3_0.distcp")  # The last rank blocks as it opens its file.
    command = (script, folder, "--quick", "--tensor-parallel=2")
    agents, deadline = [torchrun(host, command, ranks=2) for host in range(2)], time.monotonic() + 600
    while sum(file.stat().st_size > 0 for file in torn.iterdir()) < 3:
        assert agents[0].poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)
    for agent in agents:
        kill_host(agent)
    (torn / "__3_0.distcp").unlink()

    agents = [torchrun(host, command[:-1]) for host in range(2)]
    unbroken = jobs.run_script(
        script, tmp_path / "unbroken", "--quick", "--device=cpu", GLOO_SOCKET_IFNAME="lo"
    )
    assert [agent.wait(600) for agent in agents] == [0, 0], log.read_text()
    assert unbroken.returncode == 0, unbroken.stderr
    assert "resumed after step 2 on 2 ranks" in log.read_text()
    models = [run / "model" for run in (folder, tmp_path / "unbroken")]
    assert all((model / "config.json").exists() for model in models)
    found, expected = (transformers.LlamaForCausalLM.from_pretrained(model).state_dict() for model in models)
    # A step moves each weight by about 1e-3. Adam magnifies the rounding of gradients that are near zero.
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=5e-5)
