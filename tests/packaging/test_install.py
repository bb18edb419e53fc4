"""The distributions, installed as a user would: by pip, with build isolation, away from the checkout."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import CHECKOUT

pytestmark = pytest.mark.install
shares_dist = pytest.mark.xdist_group("dist")

# Without the development environment, whose cmake and ninja a user does not have.
USER_PATH = os.pathsep.join(p for p in os.get_exec_path() if Path(p) != Path(sys.executable).parent)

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
    subprocess.run(command, cwd=cwd, env=environment, check=True, timeout=900)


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


def assert_installs_and_trains(requirement, folder, **build_environment):
    python = make_environment_with_torch(folder / "environment")
    run(python, "-m", "pip", "install", "--quiet", requirement, cwd=folder, **build_environment)
    # With an empty cache, the adapter is built from the sources that were installed.
    run(python, "-c", TRAIN_A_STEP, cwd=folder, LAZULI_CACHE_DIR=str(folder / "cache"))


def source_files(*folders):
    files = (file for folder in folders for file in (CHECKOUT / folder).rglob("*") if file.is_file())
    return {str(file.relative_to(CHECKOUT)) for file in files if "__pycache__" not in file.parts}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the wheel from the sdist, which shows that the sdist is whole."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, cwd=folder)
    return folder


@shares_dist
def test_sdist_holds_only_sources(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if not member.isdir()}
    sources = source_files("adapter", "cmake", "include", "python", "src")
    assert names == sources | {"CHANGELOG.md", "CMakeLists.txt", "PKG-INFO", "README.md", "pyproject.toml"}


@shares_dist
def test_wheel_holds_the_packages_the_core_and_the_adapter_source(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    native = {f"lazuli/native/{name}" for name in ("liblazuli.so", "lazuli.h", *source_files("adapter"))}
    assert names == native | {name.removeprefix("python/") for name in source_files("python")}


@shares_dist
def test_wheel_trains(dist, tmp_path):
    assert_installs_and_trains(next(dist.glob("*.whl")), tmp_path)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")
def test_git_url_trains(tmp_path):
    """Installs the last commit, without any change since. The wheel's test covers the optimized build."""
    assert_installs_and_trains(f"git+{CHECKOUT.as_uri()}", tmp_path, SKBUILD_CMAKE_BUILD_TYPE="None")
