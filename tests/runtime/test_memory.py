"""On the executor, memory and work follow the job."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazuli.runtime
import torch_xla
from torch_xla.debug import metrics

pytestmark = pytest.mark.backends("executor")

MIB = 2**20


def schedule(*tensors):
    return lazuli.runtime.stablehlo(tensors, tuned=True)


def temporaries(*tensors):
    return int(re.search(r"(\d+) bytes of temporaries", schedule(*tensors))[1])


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("xla")


def test_the_turns_of_a_loop_share_their_temporaries():
    x, total = ones(1024, 1024), ones(1024, 1024)
    for turn in range(20):
        total = total + (x * turn).cumsum(0).exp()
    assert temporaries(total) <= 3 * 4 * MIB


def test_a_chain_over_a_large_tensor_is_not_cut_at_every_link():
    x = ones(4096, 4096)
    torch_xla.sync()
    before = metrics.counter_value("CappedStep") or 0
    for _ in range(100):
        x = x + 1
    assert x[-1, -1].item() == 101
    assert metrics.counter_value("CappedStep") - before == 1


def test_checkpointing_lowers_the_peak():
    def peak(run):
        blocks = [nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).to("xla") for _ in range(12)]
        y = x = ones(1024, 8).requires_grad_()
        for block in blocks:
            y = y + run(block, y)
        y.sum().backward()
        return temporaries(x.grad, *(p.grad for block in blocks for p in block.parameters()))

    assert peak(lambda block, y: checkpoint(block, y, use_reentrant=False)) < peak(nn.Module.__call__) / 4


@pytest.mark.parametrize(
    "reduce", [torch.sum, torch.count_nonzero, lambda x: x.view(-1, 64).sum(1)[0], lambda x: (x > 0).sum()]
)
def test_a_sum_over_bytes_does_not_widen_them(reduce):
    x = ones(MIB, dtype=torch.uint8)
    assert temporaries(reduce(x)) <= 1.2 * MIB
    assert reduce(x).item() == reduce(torch.ones(MIB, dtype=torch.uint8))


@pytest.mark.parametrize(
    "row", [lambda x, i: x[i], lambda x, i: x[:, i % 3], lambda x, i: x.permute(0, 2, 3, 1).flatten(1)[i]]
)
def test_a_row_of_a_permuted_result_costs_only_the_row(row):
    expected = torch.arange(64 * 8 * 8 * 3.0).view(64, 8, 8, 3).permute(0, 3, 1, 2)
    images = expected.to("xla") + 0
    torch_xla.sync()
    for i in range(3):  # The offset becomes an input at the second.
        doubled = row(images, i) * 2
        assert temporaries(doubled) <= 2 * doubled.nbytes + 1024
        assert torch.equal(doubled.cpu(), row(expected, i) * 2)
        assert torch.equal(row(images, i).cpu(), row(expected, i))


@pytest.mark.parametrize("source", ["cpu", "xla"])
def test_a_buffer_that_is_filled_row_by_row_in_any_order(source):
    rows, order = torch.randn(9000, 2), torch.randperm(9000).tolist()
    buffer, given = torch.zeros(9000, 2, device="xla"), rows.to(source)
    for i in order:
        buffer[i] = given[i]
    assert torch.equal(buffer.cpu(), rows)


GROWTH = """
import torch, torch_xla

def mib(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024

def new_shapes(sizes):
    weight = torch.ones(16, 16).to("xla")
    for size in sizes:
        (torch.ones(size, 16).to("xla") @ weight).relu().softmax(0).sum().item()

new_shapes(range(1, 2000))
new_shapes([12000])
before = mib("VmRSS")
new_shapes(range(2000, 12000))
print(mib("VmRSS") - before)

batch, before = torch.ones(2**22), mib("VmHWM")
torch.stack([batch.to("xla").div_(2).sum() for _ in range(60)]).cpu()
print(mib("VmHWM") - before)
"""


def test_new_shapes_and_a_loop_with_no_marker_hold_little():
    done = subprocess.run([sys.executable, "-c", GROWTH], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    after_10_000_shapes, for_960_mib_of_batches = map(float, done.stdout.split())
    assert after_10_000_shapes < 10
    assert for_960_mib_of_batches < 250
