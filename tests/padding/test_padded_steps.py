"""Which steps are padded, how far, and what becomes of their arrays."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import offline
from support.harness import count_compiles, padding, randint, randn
from support.programs import run_python
from torch import nn

import lazuli.runtime
import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.experimental
from lazuli.offline import programs
from torch_xla import stablehlo

pytestmark = pytest.mark.backends("xla")


def count(name):
    return met.counter_value(name) or 0


def repads():
    return (met.metric_data("RepadTime") or [0])[0]


def padded_result(rows=7, width=3):
    """A tensor that lies padded on the device, and its values."""
    before = count("PaddedStep")
    for size in rows + 4, rows + 2, rows:
        host = randn(size, width)
        result = host.to("xla") * 2
        torch_xla.sync(wait=True)
    assert count("PaddedStep") > before
    return result, host * 2


def texts_of(job):
    """Of the programs that it compiles. None of them computes anything."""
    with offline.writing(run=programs.Run.NOTHING) as folder:
        job()
        return [program.path.read_text() for program in programs.read(folder)]


def train(batches, width=6):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, 3)).to("xla")
    optimizer = torch.optim.Adam(model.parameters())
    for shape in batches:
        x = torch.randn(*shape, width).to("xla").flatten(0, -2)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        torch_xla.sync()


# ---- Which steps ----


def walk_over_layers():
    for shape in (512, 256), (256, 1024), (1024, 512), (3001, 256), (512, 512):
        torch.zeros(shape).to("xla").norm().item()


def run_eagerly():
    with torch_xla.experimental.eager_mode_context(True):
        for width in 3, 5, 7, 9:
            randn(4, width).to("xla").relu()


@pytest.mark.parametrize("job", [lambda: train([[8], [8], [8], [5]] * 3), walk_over_layers, run_eagerly])
def test_a_job_of_fixed_shapes_gets_the_programs_that_it_would_without_padding(job):
    with padding("never"):
        exact = texts_of(job)
    assert texts_of(job) == exact


def test_a_short_last_batch_leaves_the_programs_of_the_full_ones_in_use():
    epoch = [[8, length] for length in range(20, 30)]
    assert len(texts_of(lambda: train([*epoch, [5, 21], *epoch]))) == len(texts_of(lambda: train(epoch))) + 1


def test_padding_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("LAZULI_PADDING", "0")
    source = """
import torch, torch_xla.debug.metrics as met
for size in range(3, 9):
    torch.ones(size).to("xla").sum().item()
print(met.metric_data("CompileTime")[0])
"""
    assert run_python(source).stdout.split() == ["6"]


def test_sizes_that_have_stopped_changing_get_an_exact_program():
    def step(rows):
        randn(rows, 3).to("xla").sin().sum().item()

    for rows in 5, 6, *[7] * 400:
        step(rows)
    with count_compiles() as compiles:
        for _ in range(200):
            step(7)
    padded_steps = count("PaddedStep")
    step(7)
    assert (compiles.count, count("PaddedStep")) == (1, padded_steps)


# ---- How far ----


def flops_of(text):
    """Of its matrix products."""
    total = 0
    for left, result in re.findall(
        r"dot_general.* : \(tensor<([\dx]+)xf32>, .*\) -> \(tensor<([\dx]+)xf32>", text
    ):
        total += math.prod(map(int, result.split("x"))) * int(left.split("x")[-1])
    return total


@pytest.mark.parametrize("lengths", [(33,), (97,), (129,), (513,), (700,), (1025,), (33, 49), (65, 130)])
def test_padding_adds_at_most_half_for_each_dimension(lengths):
    def job():
        weight = torch.empty(512, 512).to("xla")
        for extra in 7, 4, 0:
            _kept = (
                torch.empty(*[length + extra * (n + 1) for n, length in enumerate(lengths)], 512).to("xla")
                @ weight
            )
            torch_xla.sync()

    text = texts_of(job)[-1]
    exact = math.prod(lengths) * 512 * 512
    assert exact < flops_of(text) <= exact * 1.5 ** len(lengths)


def test_a_cheap_dimension_has_few_buckets():
    def job():
        weight = torch.empty(2048, 2048).to("xla")
        for length in range(10, 1000, 37):
            _kept = weight @ weight, torch.empty(length, 64).to("xla").sum(0)
            torch_xla.sync()

    assert len(texts_of(job)) == 4


def test_a_second_epoch_compiles_nothing_where_a_cheap_step_feeds_a_costly_one():
    def job(epochs):
        weight = torch.empty(1024, 1024).to("xla")
        for length in [90, 91, 92, 150, 250, 300] * epochs:
            rows = torch.empty(length, 1).to("xla").repeat(1, 1024)
            torch_xla.sync()
            _kept = rows @ weight
            torch_xla.sync()

    assert len(texts_of(lambda: job(2))) == len(texts_of(lambda: job(1)))


# ---- Arrays between steps ----


def test_a_padded_tensor_reads_as_any_other():
    result, want = padded_result()
    assert (result.shape, result.stride(), result.untyped_storage().nbytes()) == ((7, 3), (3, 1), 84)
    for view in (
        lambda x: x,
        torch.t,
        lambda x: x[-1],
        lambda x: x.flatten()[4:17],
        lambda x: x.view(torch.int32),
    ):
        assert torch.equal(view(result).cpu(), view(want))
    assert torch.equal(torch.linalg.svdvals(result).cpu(), torch.linalg.svdvals(want))


@pytest.mark.parametrize("width", [3, 20_000])
def test_a_step_of_fixed_shapes_takes_a_padded_tensor(width):
    result, want = padded_result(width=width)
    before = repads()
    for _ in range(3):
        torch.testing.assert_close(result.amax(0).cpu(), want.amax(0))
    assert repads() - before == (width == 3)


def test_the_executor_and_an_export_take_a_padded_tensor():
    result, want = padded_result()
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(nn.Tanh(), (want,)))
    torch.testing.assert_close(exported(result).cpu(), want.tanh())
    lazuli.runtime.set_cpu_backend("executor")
    torch.testing.assert_close(result.sum(0).cpu(), want.sum(0))


def test_activations_stay_on_the_device_from_forward_to_backward():
    model = nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(64, 8, 3)).to("xla")
    for turn, size in enumerate([101, 110, 119, 105, 114, 123]):
        images = randn(2, 3, size, 70).to("xla")
        before = repads()
        loss = model(images.tanh()).square().mean()
        loss.item()
        loss.backward()
        torch_xla.sync(wait=True)
        assert turn < 4 or repads() == before + 1


@pytest.mark.parametrize(
    "change", [lambda x: torch.cat([x, x[-1:] + 1]), lambda x: F.pad(x, (0, 0, 0, 3)), lambda x: x[1:] * 1]
)
def test_state_that_grows_or_shrinks_needs_one_program_for_each_bucket(change):
    want = randn(200, 400)
    state = want.to("xla")
    with count_compiles() as compiles:
        for _ in range(60):
            state, want = change(state), change(want)
            torch_xla.sync()
    assert torch.equal(state.cpu(), want) and compiles.count <= 4


# ---- Errors ----


def test_an_index_into_the_padding_is_out_of_range_and_its_step_is_undone():
    def step(rows, index):
        table = randn(rows, 3).to("xla")
        total.add_(table[torch.full((rows + 1,), index).to("xla")].sum(0))
        torch_xla.sync(wait=True)

    total = randn(3).to("xla")
    for rows in 5, 6, 7, 8:
        step(rows, rows - 1)
    before = total.cpu()
    with count_compiles() as compiles, pytest.raises(IndexError, match="index out of range"):
        step(9, 9)
    assert torch.equal(total.cpu(), before) and compiles.count == 0


def test_the_padding_of_an_index_fails_no_check():
    table = randn(4, 3)
    for size in range(3, 9):
        at = randint(0, 4, size)
        assert torch.equal(F.embedding(at.to("xla"), table.to("xla")).cpu(), table[at])


@pytest.mark.backends("xla")
def test_an_obstacle_is_not_blamed_on_a_later_step(monkeypatch, capfd):
    for length in (20, 21, 22, 23):
        torch.fft.fft(torch.ones(length).to("xla").exp().sin().cos()).cpu()
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    with padding("always"):
        assert (torch.ones(5).to("xla") + 1).tolist() == [2] * 5
    told = capfd.readouterr().err
    assert "padded to" in told and "cannot be padded" not in told
