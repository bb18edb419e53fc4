"""The benchmark's six workloads train as they do on the CPU, and settle: no fallback, compile or growth."""

import subprocess
import sys

import measure
import pytest
from support.harness import count_compiles, no_fallback
from support.workload_runs import Run, mismatches
from workloads import WORKLOADS

COMPARED_STEPS = 3
# The CPU's float64 convolutions are slow.
HEAVY = {"resnet18", "dcgan", "resnet50_inference"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] if name in HEAVY else []) for name in WORKLOADS]
)
def test_matches_the_cpu_and_settles(name):
    with no_fallback():
        run = Run(name, "xla")
        assert mismatches(name, run, 1 if name.endswith("inference") else COMPARED_STEPS) == {}
        run.step()  # No gradients are copied from here on, which makes it another program.
        with count_compiles() as compiles:
            for _ in range(2):
                run.step().item()
    assert compiles.count == 0


def test_the_comparison_catches_a_gradient_and_an_update_that_are_slightly_off():
    run = Run("mnist", "cpu")
    run.models[0][4].weight.register_hook(lambda gradient: gradient * 1.03)

    def nudge(bias):
        bias.data += 1e-6

    run.models[0][-1].bias.register_post_accumulate_grad_hook(nudge)
    assert mismatches("mnist", run, 1).keys() == {(0, "gradient", "0.4.weight"), (0, "update", "0.11.bias")}


SMALL_WORKLOAD = """
import torch
from torch import nn
from workloads import classifier_step

def small(put, wrap):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)
    )
    images, labels = torch.randn(8, 1, 8, 8), torch.randint(10, (8,))
    return classifier_step(model, images, labels, put, wrap, torch.optim.Adam)

WORKLOADS = {"small": small}
"""


def test_resident_memory_is_flat_over_2000_steps(tmp_path):
    """In a process of its own, where no memory freed by earlier tests can absorb a leak."""
    (tmp_path / "small.py").write_text(SMALL_WORKLOAD)
    script = measure.__file__.replace("measure.py", "memory.py")
    command = [sys.executable, script, "small", "--workloads", tmp_path / "small.py"]
    rows = subprocess.check_output(command, text=True, timeout=300).splitlines()
    resident_mib = {int(row.split()[0]): float(row.split()[1]) for row in rows[1:]}
    # Free lists and the heap's gaps take about a MiB to fill, most of it in the first half.
    assert resident_mib[2000] - resident_mib[200] < 3, "\n".join(rows)
    assert resident_mib[2000] - resident_mib[1000] < 1, "\n".join(rows)
