"""`torch_xla.compile`, eager mode and `torch.compile(backend="openxla")`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.harness import count_compiles, no_fallback, randn
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from lazuli import runtime
from torch_xla.experimental import eager_mode, eager_mode_context, is_eager_mode


@pytest.fixture(autouse=True)
def _start_afresh():
    torch_xla.sync(wait=True)
    met.clear_counters()
    yield
    eager_mode(False)


def steps_of(function, *arguments):
    before = runtime.step_count()
    function(*arguments)
    return runtime.step_count() - before


# ---- torch_xla.compile and eager mode ----


def test_compile_runs_its_python_and_one_step_on_every_call():
    weight, seen = nn.Parameter(torch.ones(3).to("xla")), []
    optimizer = torch.optim.SGD([weight], 0.25)

    @torch_xla.compile(full_graph=True, max_different_graphs=1)
    def train(scale):
        seen.append(scale)
        for _ in range(3):  # With no marker between them, an optimizer would end the step.
            optimizer.zero_grad()
            (weight * scale).sum().backward()
            optimizer.step()

    with count_compiles() as compiles:
        assert [steps_of(train, scale) for scale in (4.0, 8.0, -20.0)] == [1, 1, 1]
    assert (seen, compiles.count, weight.tolist(), train.__name__) == ([4, 8, -20], 1, [7] * 3, "train")


def test_compile_takes_modules_blocks_and_other_compiled_functions():
    x, relu = torch.tensor([-1.0, 2.0]).to("xla"), torch_xla.compile(nn.ReLU())
    before = runtime.step_count()
    with torch_xla.compile(full_graph=True):
        y = relu(relu(x * 2) - 1)
    assert runtime.step_count() == before + 1 and y.tolist() == [0, 3]


def test_full_graph_refuses_what_would_split_the_step():
    x = torch.ones(2).to("xla")
    assert torch_xla.compile(lambda: (x * 2).sum().item())() == 4
    assert torch_xla.compile(lambda: x.tolist(), full_graph=True)() == [1, 1]
    for split in (lambda: x.add_(1).tolist(), lambda: (x.add_(1), torch_xla.sync())):
        with pytest.raises(RuntimeError, match="full_graph=True"):
            torch_xla.compile(split, full_graph=True)()
    assert x.tolist() == [3, 3]


def test_max_different_graphs():
    total = torch_xla.compile(lambda x, dim: x.sum(dim), name="total", max_different_graphs=2)
    for rows in (2, 3, 2, 3):
        assert total(torch.ones(rows, 2, device="xla"), 0).tolist() == [rows] * 2
    for rows, dim in ((4, 0), (2, 1)):
        with pytest.raises(RuntimeError, match=r"total .* max_different_graphs=2"):
            total(torch.ones(rows, 2, device="xla"), dim)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"f": 3}, TypeError),
        ({"max_different_graphs": 0}, ValueError),
        ({"custom_compile_options": {"a": 1}}, NotImplementedError),
    ],
)
def test_compile_refuses_bad_arguments(options, error):
    with pytest.raises(error):
        torch_xla.compile(**options)


def test_eager_mode_runs_each_operator_except_inside_compile():
    x, modes = torch.ones(2).to("xla"), []

    def update():
        modes.append(is_eager_mode())
        x.add_(x * 2).sub_(1)

    with eager_mode_context(True) as before:
        assert [before, steps_of(update), steps_of(torch_xla.compile(update)), steps_of(update)] == [
            False,
            3,
            1,
            3,
        ]
    assert steps_of(update) == 0
    assert modes == [True, False, True, False] and x.tolist() == [41, 41]


# ---- openxla ----


def openxla(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="openxla", fullgraph=True, **options)


def replays():
    """How many graphs were replayed, and how many ran operator by operator."""
    return tuple(met.counter_value(name) or 0 for name in ("DynamoReplay", "DynamoRetrace"))


def assert_matches_cpu(function, calls, view=lambda *arguments: arguments, **options):
    """Compares results, with their strides, and the arguments afterwards. `view` makes views of those."""
    compiled = openxla(function, **options)
    for arguments in calls:
        moved = [value.to("xla") if isinstance(value, torch.Tensor) else value for value in arguments]
        actual, expected = compiled(*view(*moved)), function(*view(*arguments))
        torch.testing.assert_close(actual, expected, check_device=False, check_stride=True)
        torch.testing.assert_close(moved, list(arguments), check_device=False)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_training_is_replayed_into_one_step(memory_format):
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 5),
    ]
    expected = nn.Sequential(*layers).to(memory_format=memory_format)
    actual = copy.deepcopy(expected).to("xla")
    runs = [(expected, "cpu"), (openxla(actual), "xla")]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model, _ in runs]
    before = runtime.step_count()
    with count_compiles() as compiles, no_fallback():
        for _ in range(4):
            images, labels = randn(6, 3, 8, 8).to(memory_format=memory_format), torch.randint(5, (6,))
            for (model, device), optimizer in zip(runs, optimizers, strict=True):
                optimizer.zero_grad()
                F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
                optimizer.step()
            torch_xla.sync()
    assert (replays(), runtime.step_count() - before) == ((8, 0), 4)
    # As without compile: an updated channels-last weight is held in another shape than an uploaded one.
    assert compiles.count <= 1 + (memory_format == torch.channels_last)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), check_device=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_dispatches_no_operator_and_follows_the_weights(mode):
    expected = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4))
    actual, x = copy.deepcopy(expected).to("xla"), randn(2, 3)
    compiled = openxla(actual)
    with mode():
        moved = x.to("xla")
        compiled(moved)
        expected[0].weight.mul_(-2), actual[0].weight.mul_(-2)
        with torch.profiler.profile() as profile:
            result = compiled(moved)
        torch.testing.assert_close(result.cpu(), expected(x))
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]


def test_the_first_inputs_leave_nothing_in_the_recipe():
    compiled, x = openxla(lambda a, b: (a * b + a, b.clone())), randn(3)
    for a, b in [
        (torch.zeros(3, device="xla"), torch.full((3,), 2.0, device="xla")),
        (x.to("xla"), x.to("xla").sin()),
    ]:
        results = compiled(a, b)
        torch.testing.assert_close(results, (a * b + a, b))
        results[1].add_(1)
        torch.testing.assert_close(results[1], b + 1)
    assert replays() == (2, 0)


def test_mutated_inputs_and_views_of_them():
    def update(x, y):
        x[1:].mul_(y[:-1])
        y.t()[0].add_(1)
        return x.sum(0), x.t()[1:], y

    assert_matches_cpu(update, [(randn(3, 4), randn(3, 4)) for _ in range(2)])
    assert_matches_cpu(update, [(randn(5, 4), randn(3, 4)) for _ in range(2)], lambda x, y: (x[2:], y))
    assert replays() == (4, 0)
    assert_matches_cpu(update, [(randn(3, 8), randn(4, 3))], lambda x, y: (x[:, ::2], y.t()))
    assert_matches_cpu(
        lambda x, y: x.add_(1) * y, [(randn(6),) for _ in range(2)], lambda x: (x[1:4], x[2:5])
    )


def test_outputs_alias_as_they_would():
    def parts(x):
        y = x * 2
        return y, y, y[1], y.t(), (x + 1)[:, 1:], x[0]

    compiled = openxla(parts)
    for _ in range(2):
        source = randn(3, 2)
        moved = source.to("xla")
        actual, expected = compiled(moved), parts(source)
        for results in (actual, expected):
            results[2].add_(5), results[5].zero_()
        torch.testing.assert_close(
            (*actual, moved), (*expected, source), check_device=False, check_stride=True
        )
    assert actual[0] is actual[1] and replays() == (2, 0)


def test_a_graph_that_sees_strides_gets_the_real_ones():
    calls = [(randn(12), start) for start in (0, 2, 3)]
    assert_matches_cpu(
        lambda x: x.as_strided((2, 2), (1, 3), 4) + 1, calls, lambda x, start: (x[start : start + 9],)
    )


def test_overwriting_a_saved_result_is_noticed():
    y = openxla(lambda x: x.exp())(randn(3).to("xla").requires_grad_())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes_and_numbers(dynamic):
    def function(x, count, scale):
        return (x[:count] * scale + count).sum(0) / x.shape[0], x.shape[0] + count

    calls = [
        (randn(rows, 2), count, scale)
        for rows, count, scale in [(4, 2, 0.5), (5, 2, 0.5), (5, 3, 0.5), (6, 3, 1.5), (4, 2, 2.5)]
    ]
    assert_matches_cpu(function, calls, dynamic=dynamic)


def test_integers_and_shapes_get_a_recipe_each():
    calls = [(randn(rows, 2), count) for rows, count in [(4, 2), (5, 2), (5, 3), (4, 2), (5, 3)]]
    assert_matches_cpu(lambda x, count: x[:count] * count + x.shape[0], calls, dynamic=True)
    assert replays() == (5, 0)


def test_constants_survive_steps_that_could_overwrite_them():
    def function(x):
        return x + torch.tensor([1.0, 2.0], device=x.device), torch.tensor([3.0, 4.0]).to(x.device)

    compiled, x = openxla(function), torch.zeros(2).to("xla")
    for _ in range(3):
        x, constant = compiled(x)
        assert constant.mul_(2).tolist() == [6, 8]
    assert x.tolist() == [3, 6] and replays() == (3, 0)


def test_random_numbers_are_fresh_and_those_drawn_without_compile():
    def noisy(x):
        return F.dropout(x, 0.5) + torch.randn_like(x) * torch.rand(64, device=x.device)

    x, draws = torch.ones(64).to("xla"), []
    for function in (noisy, openxla(noisy)):
        torch.manual_seed(7)
        draws.append(torch.stack([function(x), torch.rand(64, device="xla"), function(x), function(x)]).cpu())
    torch.testing.assert_close(draws[1], draws[0])
    assert not torch.allclose(draws[1][2], draws[1][3]) and replays() == (3, 0)


def test_numbers_drawn_on_the_host_are_fresh():
    compiled, x = openxla(lambda x: x + torch.rand(8).to(x.device)), torch.zeros(8).to("xla")
    assert compiled(x).tolist() != compiled(x).tolist() and replays() == (0, 2)


def test_a_graph_with_a_fallback_runs_operator_by_operator():
    assert_matches_cpu(lambda x: torch.linalg.svdvals(x * 2) + 1, [(randn(3, 3),) for _ in range(2)])
    assert replays() == (0, 2) and len(met.executed_fallback_ops()) == 1


def test_a_replay_checks_indices():
    compiled, table = openxla(lambda table, rows: F.embedding(rows, table)), randn(3, 2).to("xla")
    assert torch.equal(compiled(table, torch.tensor([2]).to("xla")), table[2:])
    with pytest.raises(IndexError, match="embedding"):
        compiled(table, torch.tensor([3]).to("xla")).cpu()
    assert replays() == (2, 0)


def test_a_replay_is_one_step_in_eager_mode():
    compiled, x = openxla(lambda x: x.sin().cos() + 1), randn(3).to("xla")
    eager_mode(True)
    assert [steps_of(compiled, x) for _ in range(2)] == [1, 1]
