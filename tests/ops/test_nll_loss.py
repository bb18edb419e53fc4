import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, rand, randint, randn
from torch import inf


def losses(with_weight):
    return [
        lambda x, target, weight, reduction=reduction: F.nll_loss(
            x, target, weight.detach() if with_weight else None, ignore_index=2, reduction=reduction
        )
        for reduction in ("none", "mean", "sum")
    ]


@pytest.mark.parametrize("shape", [(5,), (9, 5), (2, 5, 3), (2, 5, 3, 4), (0, 5)], ids=str)
def test_reductions_weights_and_ignored_targets(shape):
    target = randint(0, 5, *shape[:1], *shape[2:]) if len(shape) > 1 else torch.tensor(3)
    assert_each_matches_cpu(losses(False) + losses(True), randn(*shape), target, rand(5))


def test_every_target_ignored():
    assert_each_matches_cpu(losses(True), randn(3, 5), torch.full((3,), 2), rand(5))


def test_banned_classes_do_not_poison_the_loss():
    scores = randn(3, 6)
    scores[:, 0::3] = -inf
    assert_matches_cpu(F.cross_entropy, scores, torch.tensor([5, -100, 1]))


def test_label_smoothing():
    assert_matches_cpu(F.cross_entropy, randn(6, 4), torch.tensor([0, 3, -100, 1, 2, 2]), label_smoothing=0.1)


@pytest.mark.parametrize("target", [[0, 4], [-1, 0], [0, 2**32]])
def test_target_out_of_range(target):
    assert "nll_loss" in str(assert_same_error(F.nll_loss, randn(2, 4), torch.tensor(target)))


def test_errors():
    assert_same_error(F.nll_loss, randn(2, 4), randint(0, 4, 2, dtype=torch.int32))
    assert_same_error(F.nll_loss, randn(2, 4), randint(0, 4, 2), rand(3))
