"""Integers, float16, positions and subnormals in fusions, against PyTorch's CPU bit for bit."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.harness import no_fallback

import lazuli.runtime
import torch_xla

pytestmark = pytest.mark.backends("executor")

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32]
FLOATS = [torch.float16, torch.bfloat16, torch.float32]


def any_values(dtype, count=1100):
    """Of every magnitude that the dtype has."""
    if dtype == torch.bool:
        return torch.rand(count) < 0.5
    if dtype.is_floating_point:
        return (torch.randn(count, dtype=torch.float64) * 2.0 ** torch.randint(-30, 40, (count,))).to(dtype)
    return (torch.randint(-(2**62), 2**62, (count,)) >> torch.randint(0, 63, (count,))).to(dtype)


def assert_same(function, *operands, rtol=0.0, atol=0.0):
    with no_fallback():
        actual = function(*(operand.to("xla") for operand in operands))
    expected = function(*operands)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_after_each_operation(dtype):
    def results(a, b):
        shift = b % 40
        wide = [a + b, a - b, a * b, -a, a.abs(), a.sign(), ~a, a & b, a | b, a ^ b, a << shift, a >> shift]
        wide += [torch.maximum(a, b), torch.minimum(a, b), torch.where(a <= b, a, b + 1)]
        return [(x.float(), x > b, x == a, x) for x in wide]

    assert_same(results, any_values(dtype), any_values(dtype))


def test_bools_add_multiply_and_compare():
    def results(a, b):
        return a + b, a * b, a == b, a != b, a < b, a >= b, torch.maximum(a, b), torch.minimum(a, b)

    assert_same(results, any_values(torch.bool), any_values(torch.bool))


@pytest.mark.parametrize("source", [torch.bool, *INTEGERS, torch.uint16, torch.uint32, torch.int64])
def test_integers_convert_through_any_type(source):
    def results(x):
        between = [x.to(dtype) for dtype in (*INTEGERS, torch.uint16, torch.uint32, torch.int64)]
        return between, [y.to(dtype) for y, dtype in itertools.product(between, [*FLOATS, torch.int32])]

    assert_same(results, any_values(source))


@pytest.mark.parametrize("source", [*FLOATS, torch.float64])
def test_floats_convert_through_any_type(source):
    def results(x):
        between = [x.float().to(dtype) for dtype in (*FLOATS, torch.float64)]
        return between, [(y.float(), y.double(), y.clamp(-6e4, 6e4).int()) for y in between]

    assert_same(results, any_values(source))


def test_float16_rounds_after_each_operation():
    def results(a, b):
        return (
            a * b + a,
            a / b - b,
            (a - b).floor(),
            (a + b).round(),
            a.ceil(),
            a.view(11, 100).t().contiguous(),
        )

    assert_same(results, any_values(torch.float16), any_values(torch.float16))


def test_an_int64_of_any_size_compares_with_positions():
    def results(lengths):
        positions = torch.arange(37, device=lengths.device)
        flags = lengths > 3
        return (
            positions < lengths[:, None],
            lengths[:, None] == positions,
            flags.long() >= lengths,
            lengths.bool(),
        )

    edges = torch.tensor([2**31 - 1, 2**31, 2**32, 2**32 + 5, -(2**31), -(2**32), 5 - 2**32, 2**63 - 1])
    assert_same(results, torch.cat([any_values(torch.int64), edges]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[7::5],
        lambda x: x[9].expand(30),
        lambda x: x[9],
        lambda x: x.view(6, 4, 25).permute(2, 0, 1)[3:, ::2],
        lambda x: x[:50].expand(12, 50).t(),
        lambda x: x[:50].expand(12, 50).flatten()[30:],
        lambda x: x[:12, None].expand(12, 50).reshape(20, 30),
    ],
)
def test_any_view_of_positions(view, dtype):
    def results(one):
        positions = view(torch.arange(600, dtype=dtype, device=one.device))
        return positions.float() * one, positions.int() + one.int()

    assert_same(results, torch.ones(()))


def test_views_of_a_triangle_and_of_one_hot_rows():
    def results(x, classes):
        marks = F.one_hot(classes, 9)
        return x.tril(1), x.triu(-2).flatten()[5:] * 2, marks.t() * x, marks.flatten()[3:] * x.flatten()[3:]

    assert_same(results, torch.randn(9, 9), torch.randint(0, 9, (9,)))


@pytest.mark.parametrize("count", [5, 4000])
@pytest.mark.parametrize("failed", [False, True])
def test_one_bool_chooses_between_whole_arrays(count, failed):
    def results(flag, weight, moment):
        for _ in range(2):
            new_moment = 0.5 * moment + weight
            new_weight = weight - new_moment * moment
            moment.copy_(torch.where(flag, moment, new_moment))
            weight.copy_(torch.where(flag, weight, new_weight))
            if weight.is_xla:
                torch_xla.sync()
        return weight, moment

    assert_same(results, torch.tensor(failed), torch.randn(count), torch.randn(count))


def test_powers_that_are_floats_are_exact():
    assert_same(torch.pow, torch.arange(-7.0, 8.0)[:, None], torch.arange(9.0))
    assert_same(torch.pow, torch.tensor(2.0), torch.arange(-149.0, 129.0))


@pytest.mark.parametrize(
    "function",
    [
        *(torch.log, torch.sqrt, torch.rsqrt, torch.tanh, torch.expm1, torch.erf, torch.sin),
        *(torch.floor, torch.ceil, torch.sign, torch.sum, torch.amax, torch.reciprocal),
        lambda x: x.log1p() if x.is_xla else x,  # PyTorch's loses the last bit.
        lambda x: x.bfloat16(),
        lambda x: (x * 0.5 + x) / 3,
        lambda x: x[:, None] @ torch.ones_like(x)[None],
    ],
)
def test_subnormal_operands_are_kept(function):
    assert_same(function, torch.tensor([1e-38, 1e-45, -1e-45, 3e-42, -7e-40] * 7), rtol=4e-7)


@pytest.mark.parametrize(
    "function", [torch.exp, torch.sigmoid, lambda x: x.softmax(0), lambda x: x.div(-9.5).erfc()]
)
def test_subnormal_results_are_kept(function):
    x = torch.tensor([0, -87.5, -88, -95, -103, -104.5, -1e9, -torch.inf])
    assert_same(function, x, rtol=4e-7, atol=2**-149)


def positions(x):
    return torch.arange(x.shape[1], device=x.device)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x / 255, torch.uint8),
        (lambda x: (x * x + 1).floor().erfc() ** 1.5, torch.float16),
        (lambda x: x.triu(1) * 2, torch.float32),
        (lambda x: torch.where(positions(x) <= positions(x)[:, None], x, -1.0), torch.float32),
        (lambda x: (positions(x) < x[:, :1]).long(), torch.int64),
        (lambda x: (x == 0).float() + x.float(), torch.int32),
    ],
)
def test_common_patterns_are_one_fusion(function, dtype):
    listing = lazuli.runtime.stablehlo([function(torch.ones(8, 8, dtype=dtype).to("xla"))], tuned=True)
    work = [line for line in listing.splitlines() if " = " in line and " = input" not in line]
    assert len(work) == 1, listing
    assert "lazuli_fusion" in work[0]
