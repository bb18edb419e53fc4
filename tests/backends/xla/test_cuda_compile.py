"""Compiling with XLA's real CUDA plugin for a card that is only described."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import TESTS, offline
from support.quotients import QUOTIENTS, operands
from support.relus import rectified

import lazuli.runtime
import torch_xla
from lazuli import _command_line, _plugins
from lazuli.offline.cards import CARDS

pytestmark = [pytest.mark.cuda_plugin, pytest.mark.backends("executor")]


# ---- Division and roots ----


def roundings(compiled):
    """As in div.rn.f32, which is exact, or div.full.f32 and sqrt.approx.f32, which are not."""
    return set(re.findall(r"\b(?:div|rcp|r?sqrt)\.(\w+)[\w.]*\.f\d\d", compiled.ptx))


def count_of(op, compiled):
    return len(re.findall(rf"[]}}] {op}\(", compiled.hlo))


@pytest.mark.xdist_group("h100")
@pytest.mark.parametrize("name", QUOTIENTS)
def test_each_division_stays_one_and_rounds_exactly(name):
    result = QUOTIENTS[name](*(x.to("xla") for x in operands()))
    written = lazuli.runtime.stablehlo([result], cuda=True)
    compiled = offline.compile_tensors([result])
    assert roundings(compiled) == {"rn"}
    assert [count_of(op, compiled) for op in ("divide", "sqrt")] == [
        written.count(f"stablehlo.{op}") for op in ("divide", "sqrt")
    ]


def near_reductions_and_products():
    x, y, _ = (x.to("xla") for x in operands())
    return [x.softmax(-1), F.normalize(y), x.std(1), (x.bfloat16() / y.bfloat16()) @ y.bfloat16().t() / 3]


@pytest.mark.parametrize("card", ["a100", "b200"])
def test_no_fusion_goes_to_triton(card):
    compiled = offline.compile_tensors(near_reductions_and_products(), card)
    assert roundings(compiled) == {"rn"} and "triton" not in compiled.hlo
    assert f".target sm_{CARDS[card].compute_capability}" in compiled.ptx


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_users_own_flags_leave_that_so(tmp_path, in_a_file):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_emitter_re=ptx --xla_disable_hlo_passes=rematerialization\n"
    flags += "--xla_backend_extra_options=-nvptx-sched4reg=0"
    (tmp_path / "flags").write_text(flags)
    with offline.writing() as folder:
        kept = near_reductions_and_products()  # noqa: F841  Or it would not be computed.
        torch_xla.sync(wait=True)
        with offline.Compiler("h100", {"XLA_FLAGS": str(tmp_path / "flags") if in_a_file else flags}) as own:
            own.compile(next(folder.glob("*.mlir")))
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert roundings(offline.Compiled("", ptx, None)) == {"rn"}
    options = next(tmp_path.glob("*.debug_options")).read_text()
    assert "rematerialization" in options and "sched4reg" in options


# ---- NaN ----


@pytest.mark.xdist_group("h100")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_library_gets_a_relu(dtype):
    """cuBLASLt's and cuDNN's turn NaN into 0."""
    hlo = offline.compile_tensors(rectified(dtype, "xla")).hlo
    fused = re.findall(r'"(?:epilogue|activation_mode)":"(\w+)"', hlo)
    assert set(fused) == {"DEFAULT", "BIAS", "kNone"}


# ---- lazuli compile ----

TRAINING = """
import os
os.environ["PJRT_DEVICE"] = "CUDA"
import torch, torch_xla

weight = torch.ones(512, 512).to("xla")
for step in range(1, 10**9):
    weight *= 2
    if step == 2:
        order = weight.flatten().byte().argsort()
    torch_xla.sync(wait=True)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs `lazuli compile`, and gives its status and all that it printed."""

    def run(target, script=TRAINING):
        (tmp_path / "train.py").write_text(script)
        monkeypatch.setattr("sys.argv", ["lazuli", "compile", "--for", target, str(tmp_path / "train.py")])
        try:
            status = _command_line.main()
        except SystemExit as request:
            status = request.code
        return status, "".join(capfd.readouterr())

    return run


def test_it_gives_each_steps_time_and_memory(command):
    status, said = command(" H100")
    assert status == 0 and "compiling for 1 x NVIDIA H100 80GB HBM3" in said, said
    found = re.findall(
        r"step (\d): compiles in \d+\.\d s, and needs (.*): inputs 1\.0 MiB, new outputs (.*?),", said
    )
    assert [(step, outputs) for step, _, outputs in found] == [("1", "0 B"), ("2", "2.0 MiB")]
    assert f"The largest needs {found[1][1]} of each device, 0.0% of its 75.2 GiB." in said


SHARDED = """
import torch, torch_xla, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr

xr.use_spmd()
weight = torch.ones(1024, 1024).to("xla")
xs.mark_sharding(weight, xs.Mesh(range(4), (4,), ("rows",)), ("rows", None))
print((weight * weight).sum().item())
"""


def test_several_cards_share_a_tensor_and_too_little_memory_is_reported(command, monkeypatch):
    monkeypatch.delenv("CPU_NUM_DEVICES", raising=False)
    monkeypatch.setenv("PJRT_ALLOCATOR_FRACTION", "0.000001")
    status, said = command("a100:4", SHARDED)
    assert "compiling for 4 x NVIDIA A100" in said and "inputs 1.0 MiB" in said, said
    assert status == 1 and "of its 83.1 KiB, so it does not fit." in said


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("h1000", "'h1000' is no target. Give a GPU (a100, h100"),
        *((f"h100:{n}", "from 1 to 127") for n in ("0", "", "128", "²")),
    ],
)
def test_a_wrong_target_is_named(command, target, message):
    status, said = command(target)
    assert status == 2 and message in said, said


def test_without_the_plugin_it_says_what_to_install(command, monkeypatch):
    monkeypatch.setattr(_plugins, "_installed", lambda platform: None)
    status, said = command("b200")
    assert status == 2 and 'pip install "lazuli-xla[cuda]"' in said


# ---- All of Lazuli's programs ----


@pytest.mark.parametrize("flags", [[], ["--padded", "--seed", "1"]], ids=["exact", "padded"])
def test_a_seeded_part_compiles(flags):
    command = [sys.executable, TESTS / "compile_all", "--part", "60", "--new-pairs", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counted = re.search(r"^60 tasks, (\d+) programs, 0 failed", run.stdout, re.MULTILINE)
    assert int(counted[1]) >= 25  # A view, or an operator that the host computes, has none.
