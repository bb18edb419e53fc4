import pytest
import torch
from elementwise import assert_each_matches_cpu, assert_one_program
from support.harness import assert_matches_cpu, assert_same_error, randn


def reductions(method, names):
    return [
        lambda x, index, source, name=name, keeps=keeps: method(x, 1, index, source, name, include_self=keeps)
        for name in names
        for keeps in (True, False)
    ]


ELEMENTS = [
    lambda x, index, source: x.gather(1, index),
    lambda x, index, source: x.scatter(1, index, 1),
    lambda x, index, source: x.scatter(1, index[:, :2], source[:2, :2]),
    lambda x, index, source: x.scatter_add(1, index, source),
    lambda x, index, source: x.scatter_add(1, index[:0], source[:0]),
]
SLICES = [
    lambda x, index, source: x.index_select(1, index),
    lambda x, index, source: x.index_select(0, index[1].int()),
    lambda x, index, source: x.index_add(1, index, source),
    lambda x, index, source: x.index_copy(1, index[:2], source[:, :2]),
    lambda x, index, source: x.index_fill(1, -index, 1),
]
ELEMENT_INDEX, SLICE_INDEX = torch.tensor([[3, 0, 3], [1, 2, 1]]), torch.tensor([3, 1, 3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_elements_and_slices(dtype):
    x, source = randn(3, 5, dtype=dtype), randn(3, 3, dtype=dtype)
    assert_each_matches_cpu(ELEMENTS, x, ELEMENT_INDEX, source[:2], grad=dtype == torch.float32)
    assert_each_matches_cpu(SLICES, x, SLICE_INDEX, source, grad=dtype == torch.float32)


def test_fill_with_a_tensor():
    assert_matches_cpu(torch.index_fill, randn(3, 5), 1, SLICE_INDEX, randn(), grad=False)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_reductions(dtype):
    x, source, names = randn(2, 5, dtype=dtype), randn(2, 3, dtype=dtype), ["prod", "mean", "amax", "amin"]
    assert_each_matches_cpu(reductions(torch.scatter_reduce, ["sum", *names]), x, ELEMENT_INDEX, source)
    assert_each_matches_cpu(reductions(torch.index_reduce, names), x, SLICE_INDEX, source)


def test_a_larger_source_is_cropped():
    assert_matches_cpu(torch.scatter_add, randn(3, 5), 1, ELEMENT_INDEX, randn(4, 4), grad=False)


def test_zero_dim():
    functions = [
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_add(0, i, x),
    ]
    assert_each_matches_cpu(functions, randn(), torch.tensor(0))


def test_numbers_are_inputs():
    def write(number, x, index):
        return x.index_add(1, index, x[:, :3], alpha=number).index_fill(0, index[1], number)

    assert_one_program(write, [2.0, 1.0, -0.5], randn(3, 5), SLICE_INDEX)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.gather(0, i),
        lambda x, i: x.gather(1, -i),
        lambda x, i: x.scatter(0, i, 1),
        lambda x, i: x.index_select(0, i[0]),
        lambda x, i: x.index_add(0, i[0], x),
        lambda x, i: torch.gather(i, 0, i * 0, out=i),
        lambda x, i: x.gather(1, i[0]),
        lambda x, i: x.gather(1, i.float()),
        lambda x, i: x.scatter(1, i, x[:1]),
        lambda x, i: x.scatter(1, i, x.double()),
        lambda x, i: x.index_add(1, i[0], x),
    ],
)
def test_errors(fn):
    assert_same_error(fn, randn(3, 5), ELEMENT_INDEX)
