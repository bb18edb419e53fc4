"""The distributions, installed as a user would: by pip, with build isolation, away from the checkout."""

import importlib.metadata
import math
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from import_time import readme_script
from packaging.requirements import Requirement
from support import CHECKOUT

pytestmark = pytest.mark.install
shares_dist = pytest.mark.xdist_group("dist")

# Without the development environment, whose cmake and ninja a user does not have.
USER_PATH = os.pathsep.join(p for p in os.get_exec_path() if Path(p) != Path(sys.executable).parent)

# It saves most of a build. `make test-torch` runs the optimized wheel.
UNOPTIMIZED = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}

TRAIN_A_STEP = """
import copy, importlib.metadata, sys
import torch, lazuli, torch_xla, torch_xla.debug.metrics as met, torch_xla.distributed.parallel_loader as pl

assert lazuli.__file__.startswith(sys.prefix) and torch_xla.__file__.startswith(sys.prefix)
assert importlib.metadata.version("lazuli-xla") == lazuli.__version__

def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for images in batches:
        model(images).square().mean().backward()
        optimizer.step()
    return model.weight.cpu()

model, batches = torch.nn.Conv2d(3, 4, 3), [torch.randn(2, 3, 8, 8)]
trained = train(copy.deepcopy(model).to("xla"), pl.MpDeviceLoader(batches, "xla"))
torch.testing.assert_close(trained, train(model, batches))
assert met.metric_data("ExecuteTime") and not met.executed_fallback_ops()
"""


def run(*command, cwd, **environment):
    environment = {**os.environ, "PATH": USER_PATH, **environment}
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def with_dependencies(name, extras=()):
    distribution = importlib.metadata.distribution(name)
    yield distribution
    for needed in map(Requirement, distribution.requires or ()):
        if needed.marker is None or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield from with_dependencies(needed.name, needed.extras)


def make_environment_with_torch(folder):
    """Holds pip and torch alone. torch takes gigabytes, so it is linked from this environment."""
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in {found.name: found for found in with_dependencies("torch")}.values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin" / "python"


def install(requirement, folder):
    python = make_environment_with_torch(folder / "environment")
    run(python, "-m", "pip", "install", "--quiet", requirement, cwd=folder, **UNOPTIMIZED)
    return python


def source_files(*folders):
    files = (file for folder in folders for file in (CHECKOUT / folder).rglob("*") if file.is_file())
    return {str(file.relative_to(CHECKOUT)) for file in files if "__pycache__" not in file.parts}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the wheel from the sdist, which shows that the sdist is whole."""
    folder = tmp_path_factory.mktemp("dist")
    prebuild = f"--config-setting=cmake.define.LAZULI_PREBUILD_FOR={sys.executable}"
    run(sys.executable, "-m", "build", prebuild, "--outdir", folder, CHECKOUT, cwd=folder, **UNOPTIMIZED)
    return folder


@pytest.fixture(scope="module")
def python_with_wheel(dist, tmp_path_factory):
    return install(next(dist.glob("*.whl")), tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def without_compiler(python_with_wheel, tmp_path):
    """Runs that Python with an empty PATH, and with an empty home and temporary folder that must stay so."""
    folders = dict.fromkeys(["HOME", "TMPDIR", "PATH"], str(tmp_path))
    unset = dict.fromkeys(["CXX", "LAZULI_CACHE_DIR", "XDG_CACHE_HOME"], "")
    yield lambda *arguments: run(python_with_wheel, *arguments, cwd=tmp_path, **folders, **unset)
    assert list(tmp_path.iterdir()) == []


@shares_dist
def test_sdist_holds_only_sources(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if not member.isdir()}
    sources = source_files("adapter", "cmake", "include", "python", "src")
    assert names == sources | {"CHANGELOG.md", "CMakeLists.txt", "PKG-INFO", "README.md", "pyproject.toml"}


@shares_dist
def test_wheel_holds_the_packages_the_core_and_the_adapter_as_source_and_built(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    native = {f"lazuli/native/{name}" for name in ("liblazuli.so", "lazuli.h", *source_files("adapter"))}
    python = {name.removeprefix("python/") for name in source_files("python")}
    [prebuilt] = names ^ (native | python)
    release = importlib.metadata.version("torch").partition("+")[0]
    assert prebuilt.startswith(f"lazuli/native/prebuilt/adapter-torch{release}-")


@shares_dist
def test_wheel_is_tagged_for_this_processor_and_promises_no_older_glibc(dist):
    assert next(dist.glob("*.whl")).name.endswith(f"-py3-none-linux_{platform.machine()}.whl")


@shares_dist
def test_wheel_runs_the_readmes_script_with_no_compiler_and_builds_nothing(without_compiler):
    done = without_compiler("-c", f"{readme_script()}\nimport sys; assert 'torch._dynamo' not in sys.modules")
    assert math.isfinite(float(done.stdout.split()[-1])) and done.stderr == ""


@shares_dist
def test_wheel_trains(without_compiler):
    without_compiler("-c", TRAIN_A_STEP)


@shares_dist
def test_doctor_names_the_wheels_adapter_and_asks_for_no_compiler(without_compiler):
    report = without_compiler("-m", "lazuli", "doctor").stdout
    assert re.search(r"ok +compiler +none", report)
    assert re.search(r"ok +adapter +came with the wheel: .*/prebuilt/adapter-torch", report)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")
def test_git_url_trains(tmp_path):
    """Installs the last commit, without any change since. The adapter is built from what was installed."""
    python = install(f"git+{CHECKOUT.as_uri()}", tmp_path)
    done = run(python, "-c", TRAIN_A_STEP, cwd=tmp_path, LAZULI_CACHE_DIR=str(tmp_path / "cache"))
    assert "building the adapter" in done.stderr
