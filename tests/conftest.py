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

pytest.register_assert_rewrite("support.golden", "support.harness")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=100, help="how many random aliasing programs to run")
    parser.addoption("--programs-seed", type=int, default=0, help="which random aliasing programs to run")
    parser.addoption(
        "--backend",
        choices=("executor", "reference", "xla"),
        help="run only the tests that have no `backends` marker, and on this backend of the CPU",
    )


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::lazuli.FallbackWarning")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("backends")
    if marker and len(marker.args) > 1:
        metafunc.parametrize("backend", marker.args, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("backends")])
        items[:] = [item for item in items if not item.get_closest_marker("backends")]


def _backend_of(item):
    marker = item.get_closest_marker("backends")
    if not marker:
        return item.config.getoption("backend") or "executor"
    return item.callspec.params["backend"] if len(marker.args) > 1 else marker.args[0]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Chooses the backend here and for child processes, before a fixture of any scope can start one."""
    name = _backend_of(item)
    if os.environ["PJRT_DEVICE"] != "CPU":
        if name != "xla" and item.get_closest_marker("backends"):
            pytest.skip(f"only the CPU has the {name}")
        return
    os.environ["LAZULI_CPU_KERNELS"] = "0" if name == "xla" else "1"
    if lazuli.runtime.backend() != name:
        lazuli.runtime.set_cpu_backend(name)


@pytest.fixture(autouse=True)
def backend(request):
    """The name of the one that this test runs on."""
    return _backend_of(request.node) if os.environ["PJRT_DEVICE"] == "CPU" else "xla"


def pytest_collectstart(collector):
    """Inputs that a module makes on import do not depend on which other modules were collected."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_start():
    """What a test draws and compiles does not depend on which tests its process ran before."""
    xr.clear_computation_cache()
    torch.manual_seed(0)
