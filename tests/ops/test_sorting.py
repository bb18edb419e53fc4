import pytest
import torch
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, randn, special_values

SORTS = [
    lambda x: x.sort(stable=True),
    lambda x: x.sort(dim=0, descending=True, stable=True),
    lambda x: x.argsort(descending=True, stable=True),
]
MEDIANS = [torch.median, torch.nanmedian, lambda x: x.median(-1), lambda x: x.nanmedian(0, keepdim=True)]
RANKS = [lambda x: x.topk(1), lambda x: x.topk(1, 0, largest=False), lambda x: x.kthvalue(1, 0)]


@pytest.mark.parametrize("x", [randn(5, 6).t(), randn()])
def test_values_and_gradients(x):
    assert_each_matches_cpu([torch.sort, *SORTS, *MEDIANS, *RANKS], x)


def test_top_several():
    functions = [
        lambda x: x.topk(3),
        lambda x: x.topk(4, 0, False),
        lambda x: x.topk(0),
        lambda x: x.kthvalue(4),
    ]
    assert_each_matches_cpu(functions, randn(4, 9))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool], ids=str)
def test_ties_keep_their_order(dtype):
    assert_each_matches_cpu(SORTS + (MEDIANS if dtype != torch.bool else []), randn(4, 40, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_of_either_sign_is_largest_and_zeros_tie(dtype):
    x = torch.stack([special_values(dtype), -special_values(dtype)])
    assert_each_matches_cpu(
        [*SORTS, *MEDIANS, lambda x: x.topk(3), lambda x: x.topk(2, 1, False)], x, grad=False
    )


def test_searches():
    functions = [
        lambda rows, x: torch.searchsorted(rows, x),
        lambda rows, x: torch.searchsorted(rows[0], x, side="right", out_int32=True),
        lambda rows, x: torch.searchsorted(rows[1], 2),
        lambda rows, x: torch.searchsorted(rows[:, :0], x),
        lambda rows, x: torch.searchsorted(rows.flip(1), x, sorter=rows.flip(1).argsort()),
        lambda rows, x: torch.bucketize(x, rows[0], right=True),
        lambda rows, x: torch.isin(x, rows),
        lambda rows, x: torch.isin(x, 1, invert=True),
    ]
    rows = torch.tensor([[-3, -1, -1, 0, 1, 1, 4], [0, 1, 2, 2, 2, 3, 9]])
    assert_each_matches_cpu(functions, rows, special_values().repeat(2, 1), grad=False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.topk(4),
        lambda x: x.kthvalue(0),
        lambda x: x[:0].median(0),
        lambda x: torch.searchsorted(x, x[:1]),
        lambda x: torch.bucketize(x, x),
    ],
)
def test_errors(fn):
    assert_same_error(fn, randn(2, 3))


def test_mode_writes_out():
    out = torch.empty(0), torch.empty(0, dtype=torch.int64)
    assert_matches_cpu(torch.mode, randn(3, 9).round(), out=out, fallback=True)
