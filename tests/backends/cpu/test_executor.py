"""What the executor promises beside right results: the CPU's arithmetic, and nothing of a compiler's."""

import os
import subprocess
import sys

import pytest
import torch

import lazuli.runtime
import torch_xla.debug.metrics as met

pytestmark = pytest.mark.backends("executor", "reference")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_denormals_are_kept_unless_torch_flushes_them(dtype):
    tiny = torch.finfo(dtype).tiny
    x = torch.full((2**19,), tiny, dtype=dtype).to("xla")  # Enough for the pool's threads to take part.
    kept = x / 4
    assert torch.set_flush_denormal(True)
    try:
        flushed = x / 4
    finally:
        torch.set_flush_denormal(False)
    assert (flushed.cpu() == 0).all()
    assert (kept.cpu() == tiny / 4).all()
    assert ((x / 4).cpu() == tiny / 4).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "formula",
    [
        lambda zero, tiny, minus: zero / tiny / tiny,
        lambda zero, tiny, minus: (minus**5).log(),
        lambda zero, tiny, minus: (tiny + minus) - minus,
        lambda zero, tiny, minus: (minus * 500).exp().log(),
        lambda zero, tiny, minus: minus.sqrt() * minus.sqrt(),
        lambda zero, tiny, minus: (minus / zero) * zero,
    ],
)
def test_nothing_is_regrouped(formula, dtype):
    values = [torch.tensor([value], dtype=dtype) for value in (0, torch.finfo(dtype).tiny, -2)]
    found = formula(*(value.to("xla") for value in values))
    torch.testing.assert_close(found.cpu(), formula(*values), rtol=0, atol=0, equal_nan=True)


def test_each_new_program_adds_a_sample_to_compile_time():
    met.clear_all()
    for size in (3, 4, 3, 5):
        torch.ones(size).to("xla").sum().item()
    assert (met.metric_data("CompileTime")[0], met.counter_value("CachedCompile")) == (3, 1)


def test_tensors_outlive_a_change_of_backend(backend):
    x = torch.arange(4.0).to("xla")
    for name in ("xla", "reference", "executor", "xla", backend):
        x += x.flip(0)
        lazuli.runtime.set_cpu_backend(name)
        assert lazuli.runtime.backend() == name
    assert x.tolist() == [48] * 4
    with pytest.raises(ValueError, match="executor, reference, xla"):
        lazuli.runtime.set_cpu_backend("gpu")


@pytest.mark.parametrize("rows", [1, 3, 5, 1100])
def test_fourier_transforms_of_any_number_of_signals(rows):
    x = torch.randn(rows, 1024)
    torch.testing.assert_close(torch.fft.rfft(x.to("xla")).cpu(), torch.fft.rfft(x), rtol=1e-4, atol=1e-4)


PLAIN_RUN = """
import os, torch, torch_xla
for size in range(1, 40):
    assert torch.ones(size).to("xla").sum().item() == size
assert "xla_cpu_pjrt" not in open("/proc/self/maps").read()
names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
print(names.count("lazuli-worker\\n"))
"""


@pytest.mark.backends("executor")
def test_a_plain_run_is_silent_loads_no_plugin_and_keeps_to_its_cores(tmp_path):
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PJRT_DEVICE", "LAZULI_DISK_CACHE_MIB")
    }
    variables |= {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path)}
    command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, "-c", PLAIN_RUN]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("0\n", "", [])
