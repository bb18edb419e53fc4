"""A seeded part of PyTorch's OpInfo database, and that its harness can tell right from wrong."""

import os
import signal
import subprocess
import sys
import time
import types

import pytest
import torch
from opinfo import check, workers
from support import TESTS
from support.harness import randn

from lazuli import _plugins

FOLDER = TESTS / "opinfo"


@pytest.mark.heavy
@pytest.mark.backends("executor", "reference", "xla")
def test_seeded_part_fails_only_as_listed(backend):
    """XLA's part is the smallest, since each call compiles."""
    part = {"executor": "2000", "reference": "300", "xla": "120"}[backend]
    command = [
        sys.executable,
        FOLDER,
        "--backend",
        backend,
        "--dtypes",
        "all",
        "--part",
        part,
        "--samples",
        "4",
    ]
    if _plugins.platform() != "CPU":  # Compiles are slower there, and the machine larger.
        command += ["--jobs", "4"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{part} run:" in run.stdout


@pytest.mark.heavy
@pytest.mark.backends("executor", "xla")
def test_no_padding_reaches_a_result(backend):
    """The executor runs the same padded programs, and is quick enough for every entry."""
    part = ["--part", "40", "--samples", "4"] if backend == "xla" else ["--samples", "8"]
    run = subprocess.run(
        [sys.executable, FOLDER, "--padded", "--backend", backend, *part], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.jobs
@pytest.mark.backends("xla")
def test_every_entry_on_slices_that_change_size():
    command = [sys.executable, FOLDER, "--backend", "xla", "--forms", "resizing", "--samples", "8"]
    run = subprocess.run([*command, "--jobs", "2"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def _entry(on_cpu, on_xla):
    def samples(op, device, dtype, requires_grad):
        for size in (2, 3, 4):
            tensor = randn(size, 3).requires_grad_(requires_grad)
            yield types.SimpleNamespace(input=tensor, args=(), kwargs={}, output_process_fn_grad=lambda x: x)

    return types.SimpleNamespace(
        name="made_up",
        full_name="made_up",
        op=lambda x: (on_xla if x.is_xla else on_cpu)(x),
        sample_inputs_func=samples,
        supports_autograd=True,
        supported_backward_dtypes=lambda device: {torch.float32},
        is_factory_function=False,
        has_nondeterministic_output=False,
    )


@pytest.mark.parametrize(
    ("on_xla", "status", "failure_count", "text"),
    [
        (lambda x: x + x, "match", 0, ""),
        (lambda x: x * 2.001, "mismatch", 3, "result 0"),
        (lambda x: x + x.detach(), "mismatch", 3, "gradient 0"),
        (lambda x: (x + x, x.data.zero_())[0], "mismatch", 3, "argument 0"),
        (lambda x: (x + x).double(), "mismatch", 3, "float64"),
        (lambda x: (x + x).t().contiguous().t(), "mismatch", 3, "strides"),
        (lambda x: (x + x).cpu(), "mismatch", 3, "on cpu"),
        (lambda x: (x + x).view(min(len(x), 3), 3), "error", 1, "float32[4, 3]"),
    ],
)
def test_each_kind_of_difference_is_found(on_xla, status, failure_count, text):
    verdict = check.check_entry(_entry(lambda x: x * 2, on_xla), "float32", ["plain"], 0)
    assert (verdict.status, len(verdict.failures)) == (status, failure_count)
    assert all(text in failure for failure in verdict.failures)


def test_missing_error_is_found():
    verdict = check.check_entry(_entry(lambda x: x.view(7), torch.neg), "float32", ["plain"], 1)
    assert "nothing raised" in verdict.failures[0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_run_goes_on_after_a_crash_and_a_hang():
    def act(task):
        if task == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if task == "hang":
            time.sleep(600)
        return task.upper()

    assert dict(workers.run(act, ["hang"], jobs=1, timeout=0.1)) == {
        "hang": workers.Lost("no result in 0.1 s")
    }
    assert dict(workers.run(act, ["a", "crash", "b"], jobs=2, timeout=60)) == {
        "a": "A",
        "crash": workers.Lost("died of SIGKILL"),
        "b": "B",
    }
