"""A kill or a full disk, in the middle of a save or of a write to the disk cache, loses nothing older."""

import os
import signal
import subprocess
from unittest import mock

import pytest
import torch
from support.programs import run_python, with_own_disk

import torch_xla.core.xla_model as xm
from lazuli import _files

pytestmark = pytest.mark.backends("xla")

PRELUDE = """
import errno, os, signal, sys
import pytest, torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
from pathlib import Path

folder = Path(sys.argv[1])

def run_program(size):
    "Gives what it added to the cache's hits, and to its failures to save."
    torch_xla.runtime.clear_computation_cache(), met.clear_counters()
    assert (torch.arange(size).to("xla") * 3).tolist() == list(range(0, 3 * size, 3))
    return [met.counter_value(f"PersistentCache{name}") or 0 for name in ("Hit", "SaveFailure")]
"""

# Loaded first, it kills the process halfway through the bytes of a write to a file in KILL_IN.
KILLER = r"""
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int descriptor, const void *bytes, size_t size) {
  char link[64], path[4096] = "";
  const char *folder = getenv("KILL_IN");
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  int kills = folder && size > 1000 && readlink(link, path, sizeof path - 1) > 0 && strstr(path, folder);
  ssize_t written = syscall(SYS_write, descriptor, bytes, kills ? size / 2 : size);
  if (kills) raise(SIGKILL);
  return written;
}
"""


@pytest.fixture(scope="module")
def killer(tmp_path_factory):
    library = tmp_path_factory.mktemp("killer") / "killer.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=KILLER, text=True, check=True)
    return library


def test_a_kill_during_a_save_leaves_the_old_file(tmp_path, killer):
    xm.save(torch.arange(4).to("xla"), tmp_path / "model.pt")
    source = PRELUDE + "xm.save(torch.ones(2**20).to('xla'), folder / 'model.pt')"
    run_python(source, tmp_path, exit_code=-signal.SIGKILL, LD_PRELOAD=killer, KILL_IN=tmp_path)
    assert torch.load(tmp_path / "model.pt").tolist() == [0, 1, 2, 3]
    if unnamed := _files._open_unnamed(tmp_path):
        unnamed.close()
        assert os.listdir(tmp_path) == ["model.pt"]


def test_a_kill_during_a_cache_write_leaves_the_other_entries(tmp_path, killer):
    cache = {"XLA_PERSISTENT_CACHE_PATH": tmp_path, "LAZULI_DISK_CACHE_MIB": None}
    source = PRELUDE + "run_program(5); os.environ['KILL_IN'] = str(folder); run_program(6)"
    run_python(source, tmp_path, exit_code=-signal.SIGKILL, LD_PRELOAD=killer, **cache)
    assert len(list(tmp_path.glob("*.lazuli"))) == len(list(tmp_path.glob("*.lazuli.*"))) == 1
    source = PRELUDE + "assert [run_program(size) for size in (5, 6, 6)] == [[1, 0], [0, 0], [1, 0]]"
    run_python(source, tmp_path, **cache)


FILL_THE_DISK = """
path, old = folder / "model.pt", torch.arange(1000.0)
xm.save(old.to("xla"), path)
assert run_program(5) == [0, 0]

def assert_refused(data):
    files = set(folder.rglob("*"))
    with pytest.raises(OSError, match="No space left on device: .*model.pt"):
        xm.save(data, path)
    assert torch.equal(torch.load(path), old) and set(folder.rglob("*")) == files

assert_refused(torch.ones(2**20).to("xla"))  # The disk fills up in the middle.
with pytest.raises(OSError), open(folder / "ballast", "wb") as ballast:
    ballast.write(bytes(2**21))
assert_refused(1)  # And only as the last bytes are flushed.
assert run_program(6) == [0, 1] and run_program(5) == [1, 0]
assert len(os.listdir(folder / "cache")) == 1

os.remove(folder / "ballast")
xm.save(1, path)
assert torch.load(path) == 1 and run_program(6) == [0, 0]
"""


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    run_python(
        PRELUDE + FILL_THE_DISK,
        tmp_path,
        under=with_own_disk(tmp_path, "size=1m"),
        XLA_PERSISTENT_CACHE_PATH=tmp_path / "cache",
        LAZULI_DISK_CACHE_MIB=None,
    )


def test_saving_on_a_file_system_without_unnamed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_open_unnamed", lambda folder: None)
    path = tmp_path / "model.pt"
    xm.save("old", path)
    with pytest.raises(TypeError, match="pickle"):
        xm.save((item for item in "new"), path)
    assert torch.load(path) == "old" and os.listdir(tmp_path) == ["model.pt"]


def test_saving_where_hard_links_are_forbidden(tmp_path):
    path = tmp_path / "model.pt"
    path.touch(mode=0o600)
    with mock.patch("os.link", side_effect=PermissionError):
        xm.save("new", path)
    assert torch.load(path) == "new" and path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(tmp_path) == ["model.pt"]
