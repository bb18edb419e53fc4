import pytest
import torch
from elementwise import assert_each_matches_cpu, special_pairs
from support.harness import assert_matches_cpu, rand, randn, special_values


def named(names):
    return [getattr(torch, name) for name in names.split()]


ROUNDING = named("neg abs sign sgn floor ceil round trunc")
ANALYTIC = named(
    "reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
UNARY = [*ROUNDING, *ANALYTIC, torch.frac, torch.angle]
BINARY = named("copysign logaddexp logaddexp2 hypot atan2")


def test_values_and_gradients_in_float64():
    assert_each_matches_cpu(UNARY, randn(20).double() * 2)
    assert_each_matches_cpu(BINARY, randn(5, 1).double(), randn(4).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_relative_error_at_every_magnitude(dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 61), torch.linspace(0.05, 88, 200)])
    x = torch.cat([sizes, -sizes, special_values()]).to(dtype)
    assert_each_matches_cpu(UNARY, x, grad=False, atol=1e-37)


def test_special_pairs():
    assert_each_matches_cpu(BINARY, *special_pairs(), grad=False)
    assert_matches_cpu(
        torch.hypot, torch.tensor([3e30, 3e-30]), torch.tensor([4e30, 4e-30]), grad=False, atol=0
    )
    assert_matches_cpu(torch.nextafter, rand(9), randn(9), grad=False, rtol=0, atol=0)


def test_integers():
    assert_each_matches_cpu([*ROUNDING, torch.sqrt, torch.angle], randn(9, dtype=torch.int32))
    assert_each_matches_cpu(ROUNDING, randn(9, dtype=torch.uint8))


def test_whole_powers_are_exact():
    functions = [torch.exp2, lambda n: n.exp2().log2(), lambda n: (10 ** (n.abs() % 10)).log10()]
    assert_each_matches_cpu(functions, torch.arange(-120.0, 120.0), grad=False, rtol=0, atol=0)


def test_rounding_ties_and_decimals():
    functions = [lambda x, d=d: x.round(decimals=d) for d in (0, 2, -1)]
    assert_each_matches_cpu([torch.round, *functions], torch.tensor([0.5, 1.5, -2.5, 3.14159, 25.0, -126.0]))


def test_the_sign_of_zero_chooses_the_side_of_a_branch_cut():
    parts = torch.tensor([-3.0, -0.5, -0.0, 0.0, 0.5, 3.0])
    z = torch.complex(parts[:, None], parts).flatten()
    functions = named("sqrt rsqrt log log1p asin acos atan asinh acosh atanh")
    assert_each_matches_cpu([*functions, lambda z: z**0.5], z[z != 0], grad=False)


def test_complex():
    functions = [
        *ANALYTIC,
        torch.neg,
        torch.abs,
        torch.sgn,
        torch.angle,
        torch.conj_physical,
        torch.conj_physical_,
    ]
    assert_each_matches_cpu(functions, randn(12, dtype=torch.complex64), grad=False)
    assert_each_matches_cpu([torch.complex, torch.polar], rand(3, 1), randn(4))
