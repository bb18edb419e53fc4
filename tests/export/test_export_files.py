"""An export's folder: the stored versions, damage, and saves that stop halfway."""

import concurrent.futures
import errno
import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import zlib

import pytest
import torch
from support import TESTS
from support.harness import assert_close, randn
from torch import nn

from lazuli.export import files
from torch_xla.stablehlo import StableHLOGraphModule, exported_program_to_stablehlo

STORED = TESTS / "exports"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_version_is_stored():
    stored = {json.loads(path.read_text())["version"] for path in STORED.glob("*/manifest.json")}
    assert stored == set(range(1, files.VERSION + 1))


def test_version_1_runs():
    module = StableHLOGraphModule.load(STORED / "version1")
    tokens, total, noises = torch.tensor([3, 0, 1]), torch.tensor([10.0, 20.0]), []
    for call in (1, 2):
        rows = torch.arange(8.0).view(4, 2)[tokens] * torch.tensor([0.5, -0.5]) + call
        expected_total = total + rows.sum(0)
        result = module(tokens, total)
        assert_close((result["rows"], total), (rows, expected_total), rtol=0, atol=0)
        noises += result["noise"].tolist()
    assert len(set(noises)) == 4 and all(0 <= noise < 1 for noise in noises)


@pytest.mark.backends("executor", "xla")
def test_version_2_runs():
    module, total = StableHLOGraphModule.load(STORED / "version2"), torch.tensor([10.0, 20.0])
    for call, count in enumerate((16, 2, 6), 1):
        tokens = torch.arange(count) * 3 % 4
        rows = torch.arange(8.0).view(4, 2)[tokens] * torch.tensor([0.5, -0.5]) + call
        pairs = rows[1::2, 1].repeat_interleave(2) * count**-0.5 + torch.arange(count)
        expected_total = total + rows.sum(0)
        result = module(tokens, total)
        assert_close((result["rows"], result["pairs"], total), (rows, pairs, expected_total))


# ---- Damage ----


def rewriting(pattern, change):
    def damage(folder):
        path = next(folder.glob(pattern))
        path.write_bytes(change(path.read_bytes()))

    return damage


def replacing(pattern, old, new):
    return rewriting(pattern, lambda data: data.replace(old, new))


def with_program(old, new, kind="program"):
    """Changes the program or the calls, and the manifest's size and checksum with them."""

    def damage(folder):
        replacing(f"{kind}-*", old, new)(folder)
        program = next(folder.glob(f"{kind}-*")).read_bytes()
        facts = {f"{kind}_bytes": len(program), f"{kind}_crc32": zlib.crc32(program)}
        rewriting("manifest.json", lambda data: json.dumps(json.loads(data) | facts).encode())(folder)

    return damage


def with_pipe(folder):
    path = next(folder.glob("*.safetensors"))
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "short manifest": (rewriting("*.json", lambda data: data[:200]), "manifest.json: .* cut short"),
    "short program": (rewriting("*.mlir", lambda data: data[:-9]), r"\.mlir: .* cut short"),
    "short weights": (
        rewriting("*.safetensors", lambda data: data[:-1]),
        "cut short, before the end of scale",
    ),
    "other weights": (rewriting("*.safetensors", lambda data: data[:-1] + b"!"), "scale fails its checksum"),
    "other program": (replacing("*.mlir", b".add", b".and"), r"\.mlir: it fails its checksum"),
    "other shape": (
        replacing("*.safetensors", b"[4,2]", b"[2,4]"),
        r"table is F32\[2, 4\], but .* F32\[4, 2\]",
    ),
    "other name": (replacing("*.safetensors", b"table", b"cable"), "lacks the weight table"),
    "other input": (replacing("*.json", b'"shape": [3]', b'"shape": [4]'), "not those of the manifest"),
    "later version": (
        replacing("*.json", b'"version": 1', b'"version": 99'),
        "version 99, .* upgrade Lazuli",
    ),
    "outside file": (replacing("*.json", b'"weights-', b'"../weights-'), "a file in the same folder"),
    "missing file": (lambda folder: next(folder.glob("*.mlir")).unlink(), r"\.mlir: No such file"),
    "pipe": (with_pipe, "not a regular file"),
    "call": (replacing("*.json", b"[null, null]", b"[null]"), '"python" does not fit'),
    "custom call": (with_program(b".add", b".custom_call"), "custom call"),
    "escaped custom call": (with_program(b".add", rb".custom\5Fcall"), "an escape"),
    "no StableHLO": (with_program(b".add", b".unheard_of"), "did not compile"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(name, tmp_path):
    damage, message = DAMAGE[name]
    damage(shutil.copytree(STORED / "version1", tmp_path, dirs_exist_ok=True))
    with pytest.raises(RuntimeError, match=message):
        StableHLOGraphModule.load(tmp_path)(torch.tensor([3, 0, 1]), torch.zeros(2))


DAMAGED_CALLS = {
    "missing": (lambda folder: next(folder.glob("calls-*")).unlink(), r"calls-\w+\.json: No such file"),
    "changed": (replacing("calls-*", b"mul.", b"div."), r"calls-\w+\.json: it fails its checksum"),
    "unnamed": (replacing("manifest.json", b"calls_file", b"other"), '"calls_file" must be'),
    "bounds": (replacing("manifest.json", b"[2, 16]", b"[16, 2]"), r'inputs\[0\]: "bounds" must be'),
    "operator": (with_program(b"mul.", b"mull.", "calls"), "calls mull.Tensor, .* upgrade Lazuli"),
    "tensor": (with_program(b'"tensor", 1]', b'"tensor", 99]', "calls"), r"calls\[\d+\]: .* not yet made"),
    "size": (with_program(b'"size", 0, 0', b'"size", 0, 1', "calls"), "a dimension that no input has"),
    "view": (with_program(b'"permute"', b'"slice"', "calls"), "slice takes other arguments"),
    "arithmetic": (with_program(b'["size", 0, 0]', b'["mod", 1, 0]', "calls"), "arithmetic is defined"),
}


@pytest.mark.parametrize("name", DAMAGED_CALLS)
def test_damage_to_calls_is_named(name, tmp_path):
    damage, message = DAMAGED_CALLS[name]
    damage(shutil.copytree(STORED / "version2", tmp_path, dirs_exist_ok=True))
    with pytest.raises(RuntimeError, match=message):
        StableHLOGraphModule.load(tmp_path)(torch.tensor([3, 0]), torch.zeros(2))


def test_a_manifest_may_be_saved_again_by_an_editor_and_have_unknown_keys(tmp_path):
    shutil.copytree(STORED / "version1", tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "manifest.json").read_text()) | {"note": ["größe", 1.5]}
    text = json.dumps(manifest, indent="\t", sort_keys=True, ensure_ascii=False)
    (tmp_path / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    total = torch.zeros(2)
    StableHLOGraphModule.load(tmp_path)(torch.tensor([0, 0, 0]), total)
    assert total.tolist() == [3, 1.5]


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not an export"):
        StableHLOGraphModule.load(tmp_path)
    (tmp_path / "functions").mkdir()
    with pytest.raises(NotImplementedError, match="PyTorch/XLA's format"):
        StableHLOGraphModule.load(tmp_path)


# ---- Saving ----


@pytest.fixture(scope="module")
def old_and_new():
    programs = (torch.export.export(nn.Linear(64, size), (randn(64),)) for size in (2, 64))
    return [exported_program_to_stablehlo(program) for program in programs]


def test_a_save_replaces_an_export_and_nothing_else(old_and_new, tmp_path):
    old, new = old_and_new
    (tmp_path / "notes.txt").write_text("mine")
    old.save(tmp_path)
    new.save(tmp_path)
    assert StableHLOGraphModule.load(tmp_path)._files == new._files
    assert len(contents(tmp_path)) == 5 and contents(tmp_path)["notes.txt"] == b"mine"

    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="is not an export's manifest"):
        old.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_save_that_runs_out_of_room_changes_nothing(old_and_new, tmp_path):
    old, new = old_and_new
    old.save(tmp_path / "old")
    before, limits = contents(tmp_path / "old"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for folder in (tmp_path / "old", tmp_path / "fresh"):
        with pytest.raises(OSError, match=re.escape(str(folder))) as failure:
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (len(new._files.weights) // 2, limits[1]))
                new.save(folder)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert failure.value.errno == errno.EFBIG
    assert contents(tmp_path / "old") == before and not (tmp_path / "fresh").exists()


# For each folder <n>, a child is killed just before the nth time that it opens, renames or removes a file.
KILLED_SAVES = """
import itertools, os, signal, sys
from pathlib import Path
from torch_xla.stablehlo import StableHLOGraphModule

def kill_at(fatal):
    counter = itertools.count()
    def hook(event, arguments):
        if event in ("open", "os.rename", "os.remove") and next(counter) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

module = StableHLOGraphModule.load(sys.argv[1])
for folder in map(Path, sys.argv[2:]):
    if os.fork() == 0:
        kill_at(int(folder.name))
        module.save(folder)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_kill_at_any_point_of_a_save_leaves_the_old_export_or_the_new(old_and_new, tmp_path):
    old, new = old_and_new
    new.save(tmp_path / "new")
    folders = [tmp_path / str(point) for point in range(24)]
    for folder in folders:
        old.save(folder)
    command = [sys.executable, "-c", KILLED_SAVES, tmp_path / "new", *folders]
    codes = list(map(int, subprocess.check_output(command, timeout=300).split()))
    found = [StableHLOGraphModule.load(folder)._files for folder in folders]
    stages = [stage for stage, _ in itertools.groupby(zip(codes, found, strict=True))]
    assert stages == [(-signal.SIGKILL, old._files), (-signal.SIGKILL, new._files), (0, new._files)]
    for folder in folders:
        new.save(folder)
        assert contents(folder) == contents(tmp_path / "new")


def test_saves_at_once_leave_one_whole_export(old_and_new, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda module: module.save(tmp_path), old_and_new * 10))
    assert StableHLOGraphModule.load(tmp_path)._files in [module._files for module in old_and_new]
    assert len(contents(tmp_path)) == 4
