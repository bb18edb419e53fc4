"""The host fallback. Most tests use operators of their own, which no row of the core will ever take."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, assert_matches_cpu, randn, record_fallbacks

import lazuli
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


def test_cpu_scalars_and_indices_may_be_mixed_in_and_nothing_else():
    scalar, indices = torch.tensor(2.0), [None, torch.tensor([1, 0])]
    assert_falls_back_right(lambda x: (describe(scalar, x), pick(x, indices)), randn(2, 2))
    x = randn(2).to("xla")
    for call in (lambda: describe(x, torch.ones(2)), lambda: bump_then_add_(scalar, x[0])):
        with pytest.raises(RuntimeError, match="same device"):
            call()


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
