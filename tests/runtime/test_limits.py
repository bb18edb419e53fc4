"""The limits of docs/reference.md: the largest of each works, and one more is refused at its own line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, randn
from support.programs import environment_with

import torch_xla
import torch_xla.debug.metrics as met
from lazuli import runtime

RANK, ELEMENTS, BYTES = 16, 2**48, 2**52
TOO_DEEP = RuntimeError, "up to 16 dimensions, but a tensor has 17"
TOO_MANY = torch.OutOfMemoryError, r"too many elements: the xla device supports up to 2\^48"
TOO_LARGE = torch.OutOfMemoryError, r"bytes: the xla device supports up to 2\^52"

REFUSED = {
    "a new tensor's rank": (lambda x: x.new_empty([1] * (RANK + 1)), TOO_DEEP),
    "an upload's rank": (lambda x: torch.ones([1] * (RANK + 1)).to("xla"), TOO_DEEP),
    "an operand's rank": (lambda x: x.view([1] * (RANK + 1)) + 1, TOO_DEEP),
    "a resized rank": (lambda x: x.resize_([1] * (RANK + 1)), TOO_DEEP),
    "new elements": (lambda x: x.new_empty(ELEMENTS + 1, dtype=torch.int8), TOO_MANY),
    "resized elements": (lambda x: x.resize_(ELEMENTS + 1), TOO_MANY),
    "elements that are set": (lambda x: x.set_(x.new_ones(2).untyped_storage(), 0, [ELEMENTS + 1]), TOO_MANY),
    "an operand's elements": (lambda x: x.expand(ELEMENTS + 1).sum(), TOO_MANY),
    "joined elements": (lambda x: torch.cat([x.expand(ELEMENTS), x]), TOO_MANY),
    "sizes beside a zero": (lambda x: x.new_empty(0, 2**30, 2**30), TOO_MANY),
    "new sizes that overflow": (lambda x: x.new_empty(2**32, 2**32), TOO_MANY),
    "a broadcast that overflows": (lambda x: x.expand(2**32, 1) * x.expand(1, 2**32), TOO_MANY),
    "a product that overflows": (lambda x: x.expand(2**32, 1) @ x.expand(1, 2**32), TOO_MANY),
    "a repeat that overflows": (lambda x: x.expand(4, 4).repeat(2**31, 2**31), TOO_MANY),
    "a stride that overflows": (
        lambda x: F.conv_transpose1d(x.expand(1, 1, 5), x.expand(1, 1, 1), stride=2**62),
        (RuntimeError, "stride .* is too large"),
    ),
    "new bytes": (lambda x: x.new_empty_strided([2], [BYTES], dtype=torch.int8), TOO_LARGE),
    "resized bytes": (lambda x: x.untyped_storage().resize_(BYTES + 1), TOO_LARGE),
    "a device": (lambda x: x.to(f"xla:{runtime.device_count()}"), (RuntimeError, "there is no device xla:")),
}


@pytest.mark.parametrize(("call", "refusal"), REFUSED.values(), ids=REFUSED)
def test_is_refused_at_once_and_harms_no_pending_work(call, refusal):
    x = torch.tensor([2.0]).to("xla") + 1
    steps = runtime.step_count()
    with pytest.raises(refusal[0], match=refusal[1]):
        call(x)
    assert runtime.step_count() == steps and x.tolist() == [3]


def test_the_highest_rank_works():
    assert_matches_cpu(lambda x: (x.transpose(0, -1) * 2).sum(3), randn(2, 1, 2, 3, *[1] * (RANK - 5), 4))


def test_the_largest_tensor_can_be_named_and_read_in_part():
    largest = torch.full([ELEMENTS], 2j, dtype=torch.complex128, device="xla")
    assert largest.untyped_storage().nbytes() == BYTES and largest[-2:].tolist() == [2j, 2j]


def test_a_step_too_large_for_memory_fails_alone():
    bystander = torch.tensor([2.0]).to("xla")
    huge = bystander.expand(ELEMENTS) + 1  # More than any address space.
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync(wait=True)
    del huge
    assert (bystander + 1).tolist() == [3]


def test_pending_nodes_are_bounded_by_ending_the_step():
    """No chain is deep, and no operator repeats the one before, so only the count can end it."""
    x = torch.tensor([2.0]).to("xla")
    torch_xla.sync()
    kept, capped = x + 1, met.counter_value("CappedStep") or 0
    for size in range(2, 60_000):
        x.expand(size).neg()  # Two nodes.
        if size == 45_000:
            assert (met.counter_value("CappedStep") or 0) == capped
    assert met.counter_value("CappedStep") == capped + 1 and kept.tolist() == [3]


@pytest.mark.jobs
@pytest.mark.backends("executor", "xla")
def test_twenty_thousand_steps_leave_memory_descriptors_and_threads_flat():
    command = [sys.executable, Path(__file__).with_name("long_run.py")]
    # Freed blocks in a thread's cache count as in use, and their number wanders.
    environment = environment_with({"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"})
    gained = json.loads(subprocess.check_output(command, env=environment, timeout=900))
    print(gained)
    assert gained["loss"] < 0.1
    assert gained["compiles"] == gained["descriptors"] == gained["threads"] == 0
    # The smallest block that malloc gives, lost at each step, would be 576,000 bytes.
    assert gained["allocated_bytes"] < 200_000 and gained["python_objects"] < 1000
    assert gained["resident_bytes"] < 8 << 20
