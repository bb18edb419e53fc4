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


@pytest.mark.parametrize("shape", [(5,), (9, 5), (2, 5, 3), (2, 5, 3, 4), (2, 5, 1, 2, 3)], ids=str)
def test_labels_may_have_any_real_dtype_as_in_pytorch_xla(shape):
    def each_loss(x, target, weight):
        options = {"weight": weight.detach(), "ignore_index": 2}
        dtypes = torch.float32, torch.bfloat16, torch.int32, torch.uint8
        labels = [target if x.is_cpu else target.to(dtype) for dtype in dtypes]
        return [
            F.nll_loss(x, labels[0], reduction="none", **options),
            *(F.cross_entropy(x, label) for label in labels),
            *(F.cross_entropy(x, label, label_smoothing=0.1) for label in labels[::2]),
        ]

    target = randint(0, 5, *shape[:1], *shape[2:]) if len(shape) > 1 else torch.tensor(3)
    assert_matches_cpu(each_loss, randn(*shape), target, rand(5))


def test_floats_of_the_scores_shape_are_still_probabilities():
    assert_matches_cpu(F.cross_entropy, randn(3, 3), torch.eye(3).flip(0))
    assert_matches_cpu(F.cross_entropy, randn(3), torch.tensor([0.0, 1.0, 0.0]))


@pytest.mark.backends("executor", "xla")
@pytest.mark.parametrize("label", [0.5, -0.5, -100.5, torch.nan, inf, -1.0, 4.0, 1e30])
def test_a_float_that_names_no_class_raises(label):
    loss = F.nll_loss(randn(2, 4).to("xla"), torch.tensor([-100, label]).to("xla"))
    with pytest.raises((RuntimeError, IndexError), match=r"not a whole number|out of range"):
        loss.item()


def test_errors():
    assert_same_error(F.nll_loss, randn(2, 4), randn(2, dtype=torch.bool))
    assert_same_error(F.nll_loss, randn(2, 4), randint(0, 4, 2), rand(3))
