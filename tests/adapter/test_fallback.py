"""The host fallback. Most tests use operators of their own, which no row of the core will ever take."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, assert_matches_cpu, randn, record_fallbacks

import lazuli
import lazuli.runtime
import torch_xla.debug.metrics as met
from lazuli import metrics

library = torch.library.Library("host_only", "DEF")


def cpu_operator(schema, tags=()):
    def register(kernel):
        library.impl(library.define(kernel.__name__ + schema, tags=tags), kernel, "CPU")
        return getattr(torch.ops.host_only, kernel.__name__)

    return register


def assert_falls_back_right(operator, *args, **kwargs):
    with record_fallbacks() as names:
        assert_matches_cpu(operator, *args, grad=False, fallback=True, **kwargs)
    assert names == set()  # Only the operator itself ran on the host, and it is not ATen's.


@cpu_operator("(Tensor x, Tensor? y=None) -> (Tensor, Tensor[], int[])")
def describe(x, y=None):
    total = x if y is None else x + y
    return total * 2, [total.neg(), x.new_empty(0)], [*x.stride(), x.storage_offset(), x.is_conj()]


@cpu_operator("(Tensor(a!) x, Tensor y) -> Tensor(a!)")
def bump_then_add_(x, y):
    return x.add_(1).add_(y.clone())


@cpu_operator("(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
def double_into(x, *, out):
    return torch.mul(x, 2, out=out)


@cpu_operator("(Tensor(a) x) -> Tensor(a)")
def odd_entries(x):
    return x[1::2]


@cpu_operator("(Tensor(a!)[] tensors) -> ()")
def negate_all_(tensors):
    for tensor in tensors:
        tensor.neg_()


@cpu_operator("(Tensor x, Tensor count) -> Tensor")
def count_secretly(x, count):
    count.add_(1)
    return x + count


@cpu_operator("(Tensor x, Tensor?[] indices) -> Tensor")
def pick(x, indices):
    return torch.ops.aten.index(x, indices)


@cpu_operator("(Tensor x, Generator? generator=None) -> Tensor")
def noise(x, generator=None):
    return torch.rand(x.shape, generator=generator)


@cpu_operator("(Tensor x) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
def noise_without_generator(x):
    return torch.rand(x.shape)


@cpu_operator("(Tensor(a!) x) -> ()")
def write_then_fail_(x):
    x.zero_()
    raise ValueError("planned failure")


@cpu_operator("(Tensor x) -> Tensor")
def announced(x):
    return x.clone()


@pytest.mark.parametrize(
    "x",
    [randn(3, 4).t(), randn(4, 4)[1:, ::2], randn(3).expand(2, 3), randn(2, dtype=torch.cfloat), randn(0, 2)],
)
def test_the_kernel_sees_the_same_layout_and_its_results_keep_theirs(x):
    assert_falls_back_right(describe, x)


def test_cpu_tensors_may_be_mixed_in():
    scalar, indices = torch.tensor(2.0), [None, torch.tensor([1, 0])]
    assert_falls_back_right(lambda x: (describe(scalar, x), pick(x, indices)), randn(2, 2))
    assert_falls_back_right(lambda x: describe(x, torch.ones(2)), randn(2))


def test_a_device_argument_places_the_result():
    assert_matches_cpu(torch.tril_indices, 3, 3, device=DEVICE, fallback=True)


def test_arguments_alias_as_they_do_on_the_device():
    x = randn(6)
    assert_falls_back_right(bump_then_add_, x, x)
    assert_falls_back_right(bump_then_add_, x[1:5], x[2:])
    assert_falls_back_right(bump_then_add_, x[::2], x[:1].expand(3))


def test_a_returned_view_shares_the_arguments_storage():
    assert_falls_back_right(lambda x: odd_entries(x).zero_(), randn(6)[1:])


def test_a_written_argument_is_itself_returned():
    x = randn(2).to("xla")
    assert bump_then_add_(x, x).is_set_to(x)


@pytest.mark.parametrize("out", [torch.empty(0), torch.zeros(4, 6)[:, ::2]])
def test_out_is_resized_or_written_through(out):
    assert_falls_back_right(lambda x, out, _base: double_into(x, out=out), randn(3, 4).t(), out, out._base)


def test_lists_are_written_and_their_versions_counted():
    assert_falls_back_right(negate_all_, [randn(2), randn(3)])
    x = randn(2).to("xla")
    before = x._version
    negate_all_([x])
    assert x._version > before


def test_a_write_that_the_schema_hides_reaches_the_device():
    assert_falls_back_right(count_secretly, randn(2), torch.zeros(4)[::2])


def test_a_failure_changes_and_counts_nothing():
    x = torch.ones(2).to("xla")
    with pytest.raises(ValueError, match="planned failure"):
        write_then_fail_(x)
    assert x.tolist() == [1, 1]
    assert "host_only::write_then_fail_" not in metrics.counters()


@pytest.mark.parametrize("operator", [noise, noise_without_generator])
def test_randomness_comes_from_the_device_stream(operator):
    x = randn(8).to("xla")
    state, cpu_state = torch.xla.get_rng_state(), torch.get_rng_state()
    first, second = operator(x).tolist(), operator(x).tolist()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.default_generator.manual_seed(123)
    torch.xla.set_rng_state(state)
    assert operator(x).tolist() == first != second


def test_a_given_generator_is_used():
    x = randn(8).to("xla")
    draws = [noise(x, torch.Generator("xla").manual_seed(seed)).tolist() for seed in (1, 1, 1 + 2**32)]
    assert draws[0] == draws[1] != draws[2]


def test_a_cpu_generator_gives_the_cpus_numbers():
    def draw(device):
        return torch.randn(5, device=device, generator=torch.Generator().manual_seed(3))

    assert_matches_cpu(draw, DEVICE, fallback=True, rtol=0, atol=0)


def test_each_call_is_counted_and_the_first_warns_at_the_users_line():
    x = randn(2).to("xla")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        line = inspect.currentframe().f_lineno + 1
        announced(announced(x))
    [warning] = caught
    assert (warning.category, warning.filename, warning.lineno) == (lazuli.FallbackWarning, __file__, line)
    assert f"host_only::announced ran on the host, called from {__file__}:{line}" in str(warning.message)
    assert metrics.counters()["host_only::announced"] == 2


def test_an_aten_operator_is_counted_without_its_overload():
    with record_fallbacks() as names:
        assert_matches_cpu(torch.histogram, randn(9), 3, fallback=True, grad=False)
    assert names == {"aten::histogram"}


def test_a_composite_is_not_a_fallback():
    assert_matches_cpu(torch.diag_embed, randn(3))


def test_a_declined_call_gets_the_cpus_answer_or_error():
    assert_matches_cpu(lambda x: x * 2**63, randn(2), fallback=True)
    integers = randn(1, 1, 3, 3, dtype=torch.int64), randn(1, 1, 2, 2, dtype=torch.int64)
    assert_matches_cpu(F.conv2d, *integers, fallback=True)
    with pytest.raises(RuntimeError, match="not implemented for"):
        F.gelu(integers[0].to("xla"))


def test_an_operator_with_no_cpu_kernel_says_so():
    library.define("nowhere(Tensor x) -> Tensor")
    with pytest.raises(NotImplementedError, match="host_only::nowhere has no kernel for the xla device"):
        torch.ops.host_only.nowhere(randn(1).to("xla"))


# ---- Large tensors, which share memory with the host where it is the device's ----

LARGE = 40_000
kept_results = []


@cpu_operator("(Tensor x) -> Tensor")
def keeps_its_result(x):
    kept_results.append(x * 2)
    return kept_results[-1]


def uploads():
    return (met.metric_data("TransferToDeviceTime") or [0])[0]


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[1:, ::2], lambda x: x.t(), lambda x: x.t() + 1, lambda x: x.view(torch.int32)],
)
def test_a_large_argument_is_read_in_any_layout(view):
    assert_matches_cpu(lambda x: view(x.neg()).unique(dim=1), randn(3, LARGE), fallback=True, grad=False)


def test_a_large_argument_is_read_from_one_patch_or_across_several():
    def read(x, part):
        x[LARGE:] = part.neg()
        return x[LARGE + 5 :].unique(), x[5:].unique()

    assert_matches_cpu(read, randn(2 * LARGE), randn(LARGE), fallback=True, grad=False)


def test_a_large_result_is_not_copied_and_can_be_updated():
    x = randn(LARGE)
    on_device = x.to("xla")
    before = uploads()
    result = on_device.unique()
    assert uploads() - before == (lazuli.runtime.platform() != "cpu")
    assert torch.equal(result.clone().add_(1).cpu(), x.unique() + 1)
    assert torch.equal(result.mul_(2).cpu(), x.unique() * 2)


def test_no_kernel_writes_memory_that_another_tensor_shares():
    def write(x):
        hidden, declared = x.clone(), x.clone()
        count_secretly(x, hidden)
        declared.mul_(2**63)
        return hidden, declared

    assert_matches_cpu(write, randn(LARGE), fallback=True, grad=False)


def test_a_result_that_its_kernel_keeps_is_copied():
    result = keeps_its_result(torch.ones(LARGE).to("xla"))
    kept_results.pop().zero_()
    assert result.min().item() == 2


def test_batch_norms_hidden_write_is_seen():
    def update(x, mean, variance):
        before = mean.clone()
        return torch.batch_norm_update_stats(x, mean, variance, 0.5), before

    assert_matches_cpu(update, randn(2, LARGE), randn(LARGE), torch.ones(LARGE), fallback=True, grad=False)


def test_a_tensor_that_is_only_filled_is_not_computed_first():
    x, generator = randn(4).to("xla").exp(), torch.Generator().manual_seed(1)
    steps = lazuli.runtime.step_count()
    x.normal_(generator=generator)
    assert lazuli.runtime.step_count() == steps
    assert torch.equal(x.cpu(), torch.randn(4, generator=generator.manual_seed(1)))


def test_a_filled_tensor_is_read_if_it_is_also_an_operand():
    def draw(x):
        return x.bernoulli_(x, generator=torch.Generator().manual_seed(1))

    assert_matches_cpu(draw, torch.tensor([0.0, 1, 1, 0]), fallback=True, grad=False)
