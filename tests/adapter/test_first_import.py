"""The first `import torch_xla` on a machine: with the wrong torch, with no home to write, and in a crowd."""

import os
import subprocess
import sys

import pytest
from support import CHECKOUT
from support.programs import environment_with, run_python, with_own_disk

from lazuli import _build, _native, _torch_releases

pytestmark = pytest.mark.backends("executor")

COMPUTE = "import torch, torch_xla; print((torch.arange(3.0).to('xla') * 2).tolist())"
NO_CHOSEN_FOLDERS = dict.fromkeys(["LAZULI_CACHE_DIR", "XDG_CACHE_HOME", "XLA_PERSISTENT_CACHE_PATH"])


def test_an_old_torch_is_refused_before_anything_is_built(tmp_path):
    source = "import torch; torch.__version__ = '2.9.1+cpu'; import torch_xla"
    last_line = run_python(source, exit_code=1, LAZULI_CACHE_DIR=tmp_path).stderr.splitlines()[-1]
    assert (
        last_line.startswith("ImportError")
        and 'torch 2.9.1+cpu. Run `pip install "torch>=2.10"`' in last_line
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("version", ["2.10.0a0+git1234", "2.16.1", "2.100.0", "3.0.0.dev20270101"])
def test_any_later_torch_is_tried(version):
    _torch_releases.check(version)
    assert bool(_torch_releases.advice_if_untested(version)) == version.startswith(("2.100", "3"))


def test_the_oldest_release_is_the_one_that_is_required_and_tested():
    checkout, oldest = CHECKOUT, "{}.{}".format(*_torch_releases.OLDEST)
    assert f'dependencies = ["torch>={oldest}"' in (checkout / "pyproject.toml").read_text()
    assert f"TORCH_RELEASES ?= {oldest} " in (checkout / "Makefile").read_text()


# Stands in for the compiler, which takes long. It writes the real adapter once all eight have the lock open.
SLOW_COMPILER = """
until [ "$1" = -o ]; do shift; done
lock="${2%.*.partial}.lock"
until [ "$(find /proc/[0-9]*/fd -lname "$lock" 2>/dev/null | wc -l)" -ge 8 ]; do sleep 1; done
cp "$ADAPTER" "$2"
"""


@pytest.mark.jobs
def test_eight_processes_build_the_adapter_once_without_a_writable_home(tmp_path):
    home, temporary, compiler = tmp_path / "a file", tmp_path / "tmp", tmp_path / "compiler"
    home.touch(), temporary.mkdir(), compiler.write_text(SLOW_COMPILER)
    environment = environment_with(
        {
            **NO_CHOSEN_FOLDERS,
            "HOME": home,
            "TMPDIR": temporary,
            "CXX": f"timeout 300 sh {compiler}",
            "ADAPTER": _build.adapter_library(_native.folder()),
        }
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", COMPUTE], env=environment, **pipes) for _ in range(8)]
    results, notices = zip(*(run.communicate(timeout=600) for run in runs), strict=True)
    assert results == ("[0.0, 2.0, 4.0]\n",) * 8 and [run.returncode for run in runs] == [0] * 8, notices
    folder = temporary / f"lazuli-{os.geteuid()}"
    assert "".join(notices).count("building the adapter") == 1 and f"in {folder}," in "".join(notices)
    assert sorted(file.suffix for file in folder.iterdir()) == [".lock", ".so"]


@pytest.mark.backends("xla")
def test_a_read_only_home_costs_only_the_disk_cache(tmp_path):
    """The adapter is put where it would be built, to save that time."""
    home, spare = tmp_path / "home", tmp_path / "lazuli-0"  # The process is root in its namespace.
    home.mkdir(), spare.mkdir(mode=0o700)
    adapter = _build.adapter_library(_native.folder())
    (spare / adapter.name).symlink_to(adapter)
    done = run_python(
        f"{COMPUTE}; print(torch_xla.debug.metrics.counter_value('PersistentCacheSaveFailure'))",
        under=with_own_disk(home, "ro"),
        **NO_CHOSEN_FOLDERS,
        HOME=home,
        TMPDIR=tmp_path,
        LAZULI_DISK_CACHE_MIB=None,
    )
    assert (done.stdout, done.stderr) == ("[0.0, 2.0, 4.0]\n1\n", "")
