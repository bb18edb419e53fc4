import os

import pytest
import torch

import lazuli.runtime
import torch_xla.runtime as xr

# Here and in child processes, so that counts of compiles hold and the user's cache is left alone.
os.environ["LAZULI_DISK_CACHE_MIB"] = "0"

# Most tests are about the CPU device. `make test-device` asks for another.
if not os.environ.get("PJRT_DEVICE"):
    os.environ["PJRT_DEVICE"] = "CPU"

pytest.register_assert_rewrite("support.harness")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=100, help="how many random aliasing programs to run")
    parser.addoption("--programs-seed", type=int, default=0, help="which random aliasing programs to run")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::lazuli.FallbackWarning")


def pytest_collectstart(collector):
    """Inputs that a module makes on import do not depend on which other modules were collected."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_start():
    """What a test draws and compiles does not depend on which tests its process ran before."""
    xr.clear_computation_cache()
    torch.manual_seed(0)


@pytest.fixture(params=["tuned", "plain"])
def with_and_without_kernels(request, monkeypatch):
    """Without them, XLA fuses and sums as it does for SPMD, exports and accelerators."""
    lazuli.runtime.device_count()  # A runtime that started without them would never have them.
    monkeypatch.setenv("LAZULI_CPU_KERNELS", "1" if request.param == "tuned" else "0")
