import pytest
import torch
from elementwise import assert_each_matches_cpu, assert_one_program, special_pairs
from support.harness import assert_matches_cpu, assert_same_error, randn, special_values

RELATIONS = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]
EXTREMES = [torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.clamp_min, torch.clamp_max]
CLASSES = [torch.isnan, torch.isinf, torch.isfinite, torch.isposinf, torch.isneginf, torch.signbit]
CHOICES = [
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: torch.where(a > 0, 2, b),
    lambda a, b: a.masked_fill(b > 0, 3),
    lambda a, b: (a + b).masked_fill_(b > 0, a.detach().sum()),
    lambda a, _: a.clamp(-1, 1),
    lambda a, _: a.clamp(1, -1),
    lambda a, b: a.clamp(b, b + 1),
    lambda a, _: a.clamp(max=0),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_special_values(dtype):
    assert_each_matches_cpu(
        [*RELATIONS, *EXTREMES, *CHOICES, torch.heaviside], *special_pairs(dtype), grad=False
    )
    others = [torch.nan_to_num, lambda x: x.nan_to_num(1, 2, -3), lambda x: x.clamp(min=torch.nan)]
    assert_each_matches_cpu(CLASSES + others, special_values(dtype), grad=False)


def test_gradients():
    assert_each_matches_cpu(EXTREMES + CHOICES, randn(4, 1), randn(5))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_exact_dtypes(dtype):
    classes = [lambda a, _, f=f: f(a) for f in CLASSES]
    assert_each_matches_cpu(
        RELATIONS + EXTREMES[:4] + classes, randn(9, 1, dtype=dtype), randn(9, dtype=dtype)
    )


def test_complex():
    functions = [torch.isnan, torch.isinf, torch.nan_to_num, lambda z: z == 1, lambda z: z != z.conj()]
    assert_each_matches_cpu(functions, torch.complex(*special_pairs()), grad=False)


def test_numbers_are_compared_in_the_promoted_dtype():
    assert_each_matches_cpu([lambda x, f=f: f(x, 0.1) for f in RELATIONS], torch.tensor([0.1]).bfloat16())
    functions = [lambda x, f=f, n=n: f(x, n) for f in RELATIONS for n in (1.5, -1, 300)]
    assert_each_matches_cpu([*functions, lambda x: x.clamp(0.5, 2.5)], torch.tensor([1, 2, 44, 255]).byte())


def test_masked_fill_is_contiguous():
    assert_matches_cpu(torch.masked_fill, randn(3, 4).t(), randn(3, 4).t() > 0, 2)


def test_in_place_comparison_keeps_the_dtype():
    assert_matches_cpu(torch.Tensor.lt_, randn(5), randn(5), grad=False)


def test_numbers_are_inputs():
    assert_one_program(
        lambda n, x: [x.clamp(-n, n), x.masked_fill(x > n, n), x == n], [0.5, 0.0, 1.0, torch.inf], randn(6)
    )


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (torch.where, (randn(3), randn(3), randn(3)), "must be bool"),
        (torch.masked_fill, (randn(3), randn(3) > 0, randn(3)), "must be 0-dim"),
        (torch.masked_fill, (randn(3).half(), randn(3) > 0, -1e9), "overflow"),
        (torch.clamp, (randn(3),), "needs a min or a max"),
    ],
)
def test_errors(function, args, message):
    assert message in str(assert_same_error(function, *args))
