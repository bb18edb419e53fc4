"""What makes a step compile, what a step may overwrite, and what a failed one costs."""

import resource

import pytest
import torch
import torch.nn.functional as F
from support.harness import count_compiles, no_fallback, randn
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met


@pytest.fixture(autouse=True)
def _start_with_nothing_pending():
    torch_xla.sync(wait=True)


def runs():
    data = met.metric_data("ExecuteTime")
    return data[0] if data else 0


def test_no_number_causes_a_compile():
    def update(x, a, b):
        x.mul_(a).add_(x.clamp(min=b), alpha=b).add_(torch.full_like(x, a)).sub_(torch.tensor(b))

    expected = randn(3, 7)
    x = expected.to("xla")
    with count_compiles() as compiles:
        for a, b in [(0.5, 0.5), (1.0, 0.0), (0.0, 1.0), (-2.0, 0.25), (0.1, -1.0)]:
            update(x, a, b), update(expected, a, b)
            torch_xla.sync()
    assert compiles.count == 1
    torch.testing.assert_close(x.cpu(), expected)


@pytest.mark.parametrize("foreach", [True, False])
def test_a_schedule_causes_no_compile(foreach):
    model = nn.Linear(5, 3 + foreach).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    with count_compiles() as compiles, no_fallback():
        for _ in range(12):
            optimizer.zero_grad()
            model(randn(4, 5).to("xla")).square().sum().backward()
            optimizer.step(), schedule.step()
            torch_xla.sync()
    assert compiles.count == 2  # The first step also makes the optimizer's state.


def test_more_numbers_than_the_device_keeps_buffers_for():
    x = torch.zeros(2, dtype=torch.float64).to("xla")
    for number in range(3000):
        x += float(number)
        if number % 50 == 49:
            torch_xla.sync()
    assert x.tolist() == [sum(range(3000))] * 2


def test_a_read_settles_everything_once():
    x = randn(11).to("xla")
    before = runs()
    a, b = x.exp(), x.tanh()
    a.cpu(), b.cpu(), b[3].item(), a[::2].cpu()
    assert runs() == before + 1


def test_moving_filling_and_copying_run_nothing():
    source = randn(2, 3, 4, 5)
    before = runs()
    x = source.to("xla", memory_format=torch.channels_last)
    filled, flat = torch.full((4, 2), 2.5, device="xla"), torch.zeros(6, device="xla")
    flat[2:4] = torch.tensor([1.0, 2.0])
    copy = source.to("xla").clone()
    torch_xla.sync(wait=True)
    assert torch.equal(x[1, :, 1::2].cpu(), source[1, :, 1::2]) and torch.equal(copy.cpu(), source)
    assert filled.t().tolist() == [[2.5] * 4] * 2 and flat.tolist() == [0, 0, 1, 2, 0, 0]
    assert runs() == before


def test_a_buffer_that_another_tensor_shares_is_not_overwritten():
    x = torch.arange(4.0).to("xla")
    for step in range(1, 4):
        kept = x.clone()
        x.add_(1)
        torch_xla.sync()
        assert kept.tolist() == [n + step - 1 for n in range(4)]
    assert x.tolist() == [3, 4, 5, 6]


def test_tensors_in_one_flat_buffer_make_the_program_of_separate_ones():
    def update(tensors):
        for tensor in tensors:
            tensor.copy_(torch.ones(2, 3))
        with count_compiles() as compiles:
            torch._foreach_mul_(tensors, 3.0)
            torch_xla.sync()
        return compiles.count

    flat = torch.empty(200 * 6, device="xla")
    assert update([torch.empty(2, 3, device="xla") for _ in range(200)]) == 1
    assert update([part.view(2, 3) for part in flat.split(6)]) == 0
    assert flat.sum().item() == 3 * 200 * 6


def test_foreach_sees_the_writes_of_earlier_entries():
    x = torch.ones(3).to("xla")
    torch._foreach_add_([x, x[1:], x], 1.0)
    assert x.tolist() == [3, 4, 4]


def test_uploads_that_only_pending_work_needs_end_the_step(backend):
    """A batch is a quarter of the cap, which is lower where a cut costs no compile."""
    mib = 256 if backend == "xla" else 8
    batch, total = torch.ones(mib * 2**18), torch.zeros((), device="xla")
    capped = met.counter_value("CappedStep") or 0
    for _ in range(6):
        total += batch.to("xla")[0]
    assert met.counter_value("CappedStep") == capped + 1
    assert total.item() == 6


def test_an_index_out_of_range_is_raised_once_at_the_next_read():
    scores = randn(2, 3).to("xla")
    loss = F.nll_loss(scores, torch.tensor([0, 3]).to("xla"))
    with pytest.raises(IndexError, match="nll_loss"):
        loss.item()
    assert (scores - scores).sum().item() == 0


def test_an_impossible_allocation_spoils_only_its_step():
    safe = torch.arange(3.0).to("xla")
    huge = safe[0].expand(2**23, 2**23).exp()
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError, match="a step failed"):
        huge[0, 0] + 1
    assert (safe * 2).tolist() == [0, 2, 4]


@pytest.mark.backends("executor")
def test_a_steady_step_touches_no_new_pages():
    conv = nn.Conv2d(16, 16, 3, padding=1).to("xla")
    images = randn(64, 16, 96, 96).to("xla")  # Past any size that malloc keeps for reuse: 9,216 pages.
    faults = []
    for _ in range(10):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        conv.zero_grad()
        conv(conv(images).relu()).mean().backward()
        torch_xla.sync(wait=True)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert sorted(faults[3:])[3] < 10, faults


@pytest.mark.backends("xla")
def test_debug_output_names_the_line_where_a_step_departs(monkeypatch, capfd):
    def step(x, extra):
        y = x.sin().cos()
        if extra:
            y = y.tan()
        torch_xla.sync()

    step(randn(13).to("xla"), False)
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    step(randn(13).to("xla"), True)
    assert f"where: {__file__}:{step.__code__.co_firstlineno + 3}" in capfd.readouterr().err
    step(randn(14).to("xla"), True)
    assert "reads float32[14], which was float32[13]" in capfd.readouterr().err
