import pytest
import torch
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, randn

# No two of these name the same element.
ROWS, COLUMNS = torch.tensor([[2], [-3]]), torch.tensor([3, -3, 0])
ALL = slice(None)


def keys(i, j):
    return [(i,), (i, j), (ALL, i, j), (i, ALL, j), (..., j.int()), (ALL, j, ALL, i), (i[:0],), (i, 1, j)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_reads(dtype):
    assert_matches_cpu(
        lambda x, i, j: [x[key] for key in keys(i, j)], randn(3, 4, 5, 4, dtype=dtype), ROWS, COLUMNS
    )


def test_writes():
    def write_each(x, source, i, j):
        copies = []
        for key in keys(i, j):
            copies.append(x.clone())
            copies[-1][key] = source[key]
        return copies

    assert_matches_cpu(write_each, randn(3, 4, 5, 4), randn(3, 4, 5, 4), ROWS, COLUMNS)


def test_indices_on_the_host():
    assert_each_matches_cpu([lambda x: x[ROWS, COLUMNS], lambda x: x[:, [0, 2]]], randn(3, 4))


def test_a_shuffled_batch_stays_channels_last():
    images = randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(lambda x, order: x[order], images, torch.randperm(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.complex64], ids=str)
def test_repeated_indices_accumulate(dtype):
    functions = [
        lambda x, i, values: x.index_put((i,), values, accumulate=True),
        lambda x, i, values: x.put(i, values[:, 0], accumulate=True),
        lambda x, i, values: x.take(i.view(2, 2)),
    ]
    assert_each_matches_cpu(
        functions, randn(3, 2, dtype=dtype), torch.tensor([1, -2, 0, 1]), randn(4, 2, dtype=dtype)
    )


def test_writes_through_a_mask_need_no_sync():
    def write(key, value):
        return lambda x, mask: x.__setitem__(key(mask), value(x))

    functions = [
        write(lambda mask: mask, lambda x: 2.5),
        write(lambda mask: mask, lambda x: x[0, 0] * 2),
        write(lambda mask: mask, lambda x: x[0] * 2),
        write(lambda mask: (ALL, mask[0]), lambda x: x[:, :2] * 2),
        lambda x, mask: x.index_put((mask,), x[1], accumulate=True),
    ]
    mask = torch.tensor([[True, False, True], [False, False, True]])
    assert_each_matches_cpu(functions, randn(2, 3, 4), mask, grad=False)


def test_reads_through_a_mask_fall_back():
    assert_matches_cpu(lambda x: x[x > 0], randn(3, 4), fallback=True)


def test_nonzero_static_cuts_and_fills():
    functions = [
        lambda x, size=size: torch.nonzero_static(x, size=size, fill_value=-7) for size in (0, 2, 30)
    ]
    assert_each_matches_cpu(functions, randn(2, 3, 4).relu(), grad=False)


def test_masked_scatter():
    assert_matches_cpu(torch.masked_scatter, randn(3, 4), torch.tensor([True, False, False, True]), randn(7))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i],
        lambda x, i: x[-i - 1],
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.take(i * 4),
        lambda x, i: x[i.float()],
        lambda x, i: x[i, i[:, None].repeat(1, 3)],
        lambda x, i: x.index_put((i > 0,), x[0]),
        lambda x, i: x.index_put((x == x,), x[0]),
        lambda x, i: x.index_put((i // 3,), x[0].double()),
        lambda x, i: x.masked_scatter(x == x, x[0]),
    ],
)
def test_errors(fn):
    assert_same_error(fn, randn(3, 4), torch.tensor([0, 3]))
