import pytest
import torch
from support.harness import assert_matches_cpu, assert_same_error, randn

NAN = torch.full((2, 3), torch.nan)

ROWS = {
    "mm of a transpose": (torch.mm, [randn(4, 2).t(), randn(4, 3)], {}),
    "mm over nothing": (torch.mm, [randn(2, 0), randn(0, 3)], {}),
    "mm of integers": (torch.mm, [randn(2, 4, dtype=torch.int64), randn(4, 3, dtype=torch.int64)], {}),
    "addmm": (torch.addmm, [randn(3), randn(2, 4), randn(4, 3)], {"beta": 0.5, "alpha": -2}),
    "addmm ignores self at beta 0": (torch.addmm, [NAN, randn(2, 4), randn(4, 3)], {"beta": 0}),
    "baddbmm": (torch.baddbmm, [randn(2, 1), randn(5, 2, 4), randn(5, 4, 3)], {"alpha": 0.25}),
    "addbmm": (torch.addbmm, [randn(3), randn(5, 2, 4), randn(5, 4, 3)], {"beta": 2}),
    "addmv": (torch.addmv, [randn(1), randn(2, 4), randn(4)], {}),
    "addr": (torch.addr, [randn(2, 3), randn(2), randn(3)], {"alpha": 3}),
    "vdot conjugates": (torch.vdot, [randn(4, dtype=torch.complex64), randn(4, dtype=torch.complex64)], {}),
    "dot sums in float32": (torch.dot, [torch.ones(1000, dtype=torch.bfloat16)] * 2, {}),
}


@pytest.mark.parametrize(("fn", "args", "kwargs"), ROWS.values(), ids=ROWS)
def test_matches_cpu(fn, args, kwargs):
    assert_matches_cpu(fn, *args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int32, torch.int16])
def test_long_products_in_every_order(dtype):
    """With few rows, few columns, and neither. Integers wrap."""

    def matrix(*shape):
        return randn(*shape, dtype=dtype) * (1 if dtype.is_floating_point else torch.iinfo(dtype).max // 11)

    def products(a, b, a_by_columns, b_by_columns):
        return [x @ y for x in (a, a_by_columns.t()) for y in (b, b_by_columns.t())]

    for rows, depth, cols in [(7, 2100, 70), (37, 300, 5), (40, 200, 45)]:
        matrices = matrix(rows, depth), matrix(depth, cols), matrix(depth, rows), matrix(cols, depth)
        assert_matches_cpu(products, *matrices, grad=False)


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (
            torch.addmm,
            [randn(10), randn(32, 64), randn(48, 10)],
            "addmm: cannot multiply [32, 64] by [48, 10]: inner sizes 64 and 48 differ",
        ),
        (torch.addmm, [randn(4), randn(2, 4), randn(4, 3)], "cannot add [4] to a product of shape [2, 3]"),
        (torch.bmm, [randn(2, 2, 4), randn(3, 4, 3)], "batch sizes 2 and 3 differ"),
        (torch.mv, [randn(2, 4), randn(4, 1)], "expected 2 and 1 dimensions"),
        (torch.mm, [randn(2, 2), randn(2, 2).double()], "float64"),
    ],
)
def test_errors(fn, args, message):
    assert message in str(assert_same_error(fn, *args))
