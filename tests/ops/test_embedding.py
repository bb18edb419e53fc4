import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, randint, randn
from torch import nn


def test_lookups():
    functions = [
        F.embedding,
        lambda indices, table: F.embedding(indices.int(), table, padding_idx=2),
        lambda indices, table: F.embedding(indices, table, scale_grad_by_freq=True),
        lambda indices, table: F.embedding(indices[0, 0], table),
        lambda indices, table: F.embedding(indices[:0], table),
    ]
    assert_each_matches_cpu(functions, randint(0, 5, 3, 4), randn(7, 3))


def test_max_norm_rewrites_the_rows_that_are_used():
    assert_matches_cpu(nn.Embedding(6, 4, max_norm=1.5), torch.tensor([1, 4, 1, 0]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    functions = [
        lambda indices, table, offsets: F.embedding_bag(indices, table, offsets, mode=mode),
        lambda indices, table, offsets: F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2),
        lambda indices, table, offsets: F.embedding_bag(
            indices, table, offsets, mode=mode, include_last_offset=True
        ),
        lambda indices, table, offsets: F.embedding_bag(indices.view(2, 4).int(), table, mode=mode),
    ]
    indices, offsets = torch.tensor([1, 2, 4, 2, 2, 0, 4, 4]), torch.tensor([0, 0, 3, 5, 5, 8])
    assert_each_matches_cpu(functions, indices, randn(6, 3), offsets)


def test_per_sample_weights():
    bag = nn.EmbeddingBag(5, 3, mode="sum", padding_idx=1)
    assert_matches_cpu(bag, torch.tensor([1, 2, 4, 2, 0]), torch.tensor([0, 2]), randn(5))


@pytest.mark.parametrize("index", [5, -1])
def test_index_out_of_range(index):
    assert "embedding" in str(assert_same_error(F.embedding, torch.tensor([0, index]), randn(5, 2)))


def test_errors():
    assert_same_error(F.embedding, randn(2), randn(5, 2))
    assert_same_error(F.embedding_bag, torch.tensor([0, 1]), randn(5, 2), torch.tensor([1]))
    assert_same_error(F.embedding_bag, torch.tensor([0, 1]), randn(5, 2), torch.tensor([0, 3]))
