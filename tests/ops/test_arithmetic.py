import functools

import pytest
import torch
from elementwise import assert_each_matches_cpu, assert_one_program, special_pairs
from support.harness import assert_matches_cpu, assert_same_error, rand, randint, randn, special_values

truncated = functools.partial(torch.div, rounding_mode="trunc")
floored = functools.partial(torch.div, rounding_mode="floor")

RING = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.div,
    torch.rsub,
    functools.partial(torch.add, alpha=3),
    functools.partial(torch.rsub, alpha=-2),
    functools.partial(torch.div, rounding_mode=None),
    lambda a, b: torch.addcmul(a, b, a, value=2),
    lambda a, b: 3 - a * 2 + b / 4,
]
ROUNDED = [truncated, floored, torch.fmod, torch.remainder]
INEXACT = [
    lambda a, b: torch.addcdiv(a, a, b, value=0.3),
    lambda a, b: torch.lerp(a, b, 0.2),
    lambda a, b: torch.lerp(a, b, 0.9),
    lambda a, b: torch.lerp(a, b, a),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_inexact(dtype):
    assert_each_matches_cpu(RING + INEXACT, randn(3, 1, 4, dtype=dtype), randn(5, 4, dtype=dtype))


def test_bfloat16():
    operands = rand(9, low=1, high=2, dtype=torch.bfloat16), rand(9, low=1, high=2, dtype=torch.bfloat16)
    assert_each_matches_cpu(RING + INEXACT, *operands, grad=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_integers(dtype):
    divisors = torch.tensor([-7, -2, -1, 1, 3, 8]).to(dtype)
    functions = RING if dtype.is_signed else RING[:6]
    assert_each_matches_cpu([*functions, *ROUNDED, torch.floor_divide], randn(20, 1, dtype=dtype), divisors)


def test_bools():
    assert_each_matches_cpu(
        [torch.add, torch.mul, torch.div], randn(8, 1, dtype=torch.bool), torch.arange(2) > 0
    )


def test_special_values():
    assert_each_matches_cpu([*RING[:5], *ROUNDED, torch.pow], *special_pairs(), grad=False)


def test_rounded_quotients():
    assert_each_matches_cpu(ROUNDED, randn(30, 1) * 10, randn(7))


def test_rounded_quotients_in_bfloat16():
    functions = [truncated, *[lambda a, _, f=f: f(a, 0.1) for f in ROUNDED]]
    operands = (randn(50, 1) * 30).bfloat16(), randn(9).bfloat16()
    assert_each_matches_cpu(functions, *operands, grad=False, rtol=0, atol=0)


def test_a_multiple_divides_exactly():
    multiples = torch.arange(1.0, 200.0)[:, None]
    functions = [lambda k, f=f, n=n: f(k * n, n) for f in ROUNDED for n in (41.0, 0.1, torch.tensor(55.0))]
    assert_each_matches_cpu([*functions, lambda k: (k * 41 / 41).long()], multiples, grad=False)


def test_powers():
    functions = [lambda x, e=e: x**e for e in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, 4)] + [lambda x: 2.5**x]
    assert_each_matches_cpu([*functions, lambda x: x**x], rand(9, low=0.2, high=3))
    assert_each_matches_cpu(functions, special_values(), grad=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_integer_powers_wrap(dtype):
    bases, exponents = (
        torch.arange(-3, 4, dtype=dtype),
        torch.tensor([-3, -2, 0, 1, 5, 63, 64, 127], dtype=dtype),
    )
    assert_each_matches_cpu([torch.pow, lambda a, _: a**5, lambda a, _: a**64], bases[:, None], exponents)


def test_lerp_is_exact_at_its_ends():
    ends = torch.tensor([1e8, 1.0]), torch.tensor([1.0, 1e8])
    assert_each_matches_cpu([lambda a, b, w=w: a.lerp(b, w) for w in (0.0, 1.0)], *ends, rtol=0, atol=0)


def test_promotion():
    functions = [
        lambda i, h: i + h,
        lambda i, _: i * 2.5,
        lambda i, _: i + torch.tensor(2.5, dtype=torch.float64),
        lambda _, h: torch.tensor(3.0) - h,
        lambda _, h: h * 1e-7 * 1e5,
        lambda i, _: i**0.5,
    ]
    assert_each_matches_cpu(
        functions, randint(1, 9, 4, dtype=torch.int32), randn(4, dtype=torch.float16), grad=False
    )


def test_numbers_are_inputs():
    def update(n, x, y):
        sums = [x.add(y, alpha=n), x.sub(y, alpha=n), x.addcmul(y, y, value=n), x.addcdiv(y, x, value=n)]
        return [*sums, x * n, x / (n + 1), n - x, x.lerp(y, n), *torch._foreach_lerp([x, y], [y, x], n)]

    assert_one_program(update, [0.3, 1.0, 0.0, 0.7, 2.0], randn(5), randn(5))


def test_foreach():
    def update(xs, ys):
        torch._foreach_addcdiv_(xs, ys, ys, [0.1, 0.2])
        torch._foreach_add_(xs, ys, alpha=-0.5)
        torch._foreach_lerp_(xs, ys, [0.2, 0.8])
        return torch._foreach_sub(xs, 2), torch._foreach_pow(2, xs), torch._foreach_mul(xs, ys[1].sum())

    assert_matches_cpu(update, [randn(2, 3), randn(4)], [randn(2, 3), randn(4)], grad=False)


INTEGERS, FLAGS = torch.arange(3), torch.ones(3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (functools.partial(torch.add, alpha=0.5), (INTEGERS, INTEGERS), "alpha must not be a floating"),
        (torch.sub, (INTEGERS, FLAGS), "subtract with a bool"),
        (torch.rsub, (FLAGS, 1), "subtract with a bool"),
        (torch.addcdiv, (randn(3), INTEGERS, INTEGERS), "one integer tensor by another"),
        (torch.pow, (INTEGERS, -1), "negative power"),
        (torch.remainder, (INTEGERS, 0), "ZeroDivisionError"),
        (floored, (INTEGERS, INTEGERS), "ZeroDivisionError"),
        (functools.partial(torch.div, rounding_mode="up"), (INTEGERS, 2), "rounding_mode"),
        (lambda a, b: torch.mul(a, b, out=a), (randn(3), randn(2, 3)), "into an operand"),
        (torch.lerp, (randn(3), randn(3).double(), 0.5), "float64"),
    ],
)
def test_errors(function, args, message):
    assert message in str(assert_same_error(function, *args))
