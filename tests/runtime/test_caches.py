"""Compiled programs are kept, in memory and on disk, within bounds."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.harness import count_compiles

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from lazuli import _disk_cache, _plugins

pytestmark = pytest.mark.backends("xla")

TRAIN = """
import json, torch, torch_xla, torch_xla.debug.metrics as met
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Dropout(), torch.nn.Flatten()).to("xla")
best = []
for rows in (4, 4, 2):
    model.zero_grad()
    scores = model(torch.randn(rows, 3, 6, 6).to("xla")[torch.randperm(rows, device="xla")])
    scores.square().mean().backward()
    model[0].weight.data -= model[0].weight.grad
    best.append(scores.sort().values[0, -1].item())
counts = [met.counter_value(f"PersistentCache{name}") or 0 for name in ("Hit", "Miss", "SaveFailure")]
print(json.dumps([best, (met.metric_data("CompileTime") or [0])[0], *counts]))
"""


def train(folder, count=1, **environment):
    """Each of `count` runs at once gives its results, and its compiles, hits, misses and failures to save."""
    environment = {
        **os.environ,
        "LAZULI_DISK_CACHE_MIB": "",
        "XLA_PERSISTENT_CACHE_PATH": str(folder),
        **environment,
    }
    runs = [
        subprocess.Popen([sys.executable, "-c", TRAIN], env=environment, stdout=subprocess.PIPE)
        for _ in range(count)
    ]
    return [json.loads(run.communicate(timeout=180)[0]) for run in runs]


def test_a_second_run_compiles_nothing(tmp_path):
    folder = tmp_path / "made" / "on demand"
    [(results, *counts)] = train(folder)
    assert counts == [2, 0, 2, 0]
    assert train(folder) == [[results, 0, 2, 0, 0]]
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


@pytest.mark.slow
def test_processes_fill_one_folder_at_once(tmp_path):
    runs = train(tmp_path, count=3)
    assert all(run[0] == runs[0][0] and run[-1] == 0 for run in runs)
    assert len(list(tmp_path.iterdir())) == 2
    assert train(tmp_path) == [[runs[0][0], 0, 2, 0, 0]]


@pytest.mark.slow
def test_entries_of_another_plugin_or_setting_are_passed_over(tmp_path):
    folder, plugin = tmp_path / "cache", shutil.copy(_plugins.find_plugin(), tmp_path)
    train(folder)
    for other in (
        {"PJRT_LIBRARY_PATH": plugin},
        {"LAZULI_CPU_KERNELS": "0"},
        {"PJRT_NPROC": "1"},
        {"XLA_FLAGS": "--xla_cpu_prefer_vector_width=128"},
    ):
        assert train(folder, **other)[0][1:] == [2, 0, 2, 0], other
    os.remove(plugin)


@pytest.fixture
def use_cache():
    """Turns the disk cache on in this process."""
    torch_xla.sync(wait=True)
    before = dict(os.environ)

    def use(folder, mib=1024, **options):
        os.environ["LAZULI_DISK_CACHE_MIB"] = str(mib)
        xr.initialize_cache(folder, **options)

    yield use
    os.environ.clear()
    os.environ.update(before)
    _disk_cache.configure()


def run(size):
    """A program for each size. Gives its compiles, and the disk cache's counters that it moved."""
    names = [f"PersistentCache{name}" for name in ("Hit", "Miss", "DeserializeFailure", "SaveFailure")]
    before = [met.counter_value(name) for name in names]
    x = torch.arange(size, dtype=torch.int16)
    with count_compiles() as compiles:
        assert torch.equal((~x.to("xla")).cpu(), ~x)
    moved = [name for name, count in zip(names, before, strict=True) if met.counter_value(name) != count]
    return compiles.count, *(name.removeprefix("PersistentCache") for name in moved)


def spoil_entries(entries):
    """Each in another way."""
    empty, cut, flipped, longer, renamed, shared, pipe, folder, sound = entries
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-9])
    contents = bytearray(flipped.read_bytes())
    contents[len(contents) // 2] ^= 1
    flipped.write_bytes(contents)
    longer.write_bytes(longer.read_bytes() + b"\0")
    renamed.write_bytes(sound.read_bytes())
    shared.chmod(0o666)
    pipe.unlink(), os.mkfifo(pipe)
    folder.unlink(), folder.mkdir()


@pytest.mark.slow
def test_both_caches_are_bounded_and_damaged_entries_are_replaced(tmp_path, use_cache):
    """One test, because pushing programs out of memory takes 256 compiles."""
    kept, crowded, entries = tmp_path / "kept", tmp_path / "crowded", []
    use_cache(kept)
    for size in range(1000, 1009):
        assert run(size) == (1, "Miss")
        entries += set(kept.iterdir()) - set(entries)
    spoil_entries(entries)
    assert run(999) == (1, "Miss")

    crowded.mkdir()
    (crowded / "notes.txt").write_bytes(bytes(2**21))
    ballast = [crowded / f"{number:032x}.lazuli" for number in range(8)]
    for number, path in enumerate(ballast):
        path.write_bytes(bytes(2**17))
        os.utime(path, (number, number))
    use_cache(crowded, mib=1)
    for size in range(2000, 2255):
        assert run(size) == (1, "Miss")
        assert run(999) == (0,)  # In use, so it stays in memory.
        assert sum(path.stat().st_size for path in crowded.glob("*.lazuli")) <= 2**20
        assert size > 2000 or [path.exists() for path in ballast] == [False] + [True] * 7
    assert (crowded / "notes.txt").exists() and not ballast[3].exists()

    use_cache(kept)
    os.utime(entries[8], (0, 0))
    assert [run(size) for size in range(1000, 1009)] == [(1, "Miss")] * 7 + [
        (1, "Miss", "SaveFailure"),
        (0, "Hit"),
    ]
    assert all(entry.is_file() and entry.stat().st_mode & 0o777 == 0o600 for entry in entries[:7])
    assert entries[8].stat().st_mtime > 0 and len(list(kept.iterdir())) == 10


def test_a_cache_that_is_unwritable_read_only_or_off(tmp_path, use_cache):
    (tmp_path / "file").touch()
    use_cache(tmp_path / "file" / "folder")
    assert run(3000) == (1, "Miss", "SaveFailure")
    use_cache(tmp_path, readonly=True)
    assert run(3001) == (1, "Miss")
    use_cache(tmp_path, mib=0)
    assert run(3002) == (1,)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    with pytest.raises(RuntimeError, match="LAZULI_DISK_CACHE_MIB is '1GB'"):
        use_cache(tmp_path, mib="1GB")


def test_the_cache_is_on_by_default(tmp_path, use_cache):
    for name in ("LAZULI_DISK_CACHE_MIB", "XLA_PERSISTENT_CACHE_PATH"):
        os.environ.pop(name, None)
    os.environ["LAZULI_CACHE_DIR"] = str(tmp_path)
    _disk_cache.configure()
    assert run(3003) == (1, "Miss")
    assert len(list((tmp_path / "programs").iterdir())) == 1
