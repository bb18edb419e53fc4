import pytest
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu
from support.harness import assert_same_error, randn


def test_gradients_of_views():
    functions = [
        lambda x: x[1] * 2,
        lambda x: x[:, -2] * 2,
        lambda x: x[-3:, 1:100:3] * 2,
        lambda x: x[3:1] * 2,
        lambda x: x.unfold(1, 3, 2) * 2,
        lambda x: x.unfold(0, 1, 3) * 2,
        lambda x: x[0, 0].unfold(0, 1, 1) * 2,
    ]
    assert_each_matches_cpu(functions, randn(4, 8))


@pytest.mark.parametrize("shape", [(2, 3, 7, 6), (3, 7, 6), (0, 3, 7, 6)], ids=str)
def test_columns_and_back(shape):
    window = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (2, 1), "stride": (2, 1)}
    functions = [lambda x: F.unfold(x, 2), lambda x: F.fold(F.unfold(x, **window).sin(), (7, 6), **window)]
    assert_each_matches_cpu(functions, randn(*shape))


def test_errors():
    assert_same_error(F.unfold, randn(1, 2, 3, 3), 4)
    assert_same_error(F.unfold, randn(1, 2, 3, 3), 2, stride=0)
    assert_same_error(F.fold, randn(1, 8, 5), (3, 3), 2)
