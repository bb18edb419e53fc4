import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, randn

ORDERS = (0, 0.5, 1, 2, torch.inf)


def test_distances_also_between_equal_points():
    points = randn(2, 4, 3)
    points[0, 1] = points[0, 3]
    assert_each_matches_cpu([lambda a, b, p=p: torch.cdist(a, b, p) for p in ORDERS], points, points[0, 1:])
    assert_each_matches_cpu([lambda a, p=p: F.pdist(a, p) for p in ORDERS], points[0])


@pytest.mark.parametrize("shapes", [((0, 3), (2, 3)), ((2, 0), (3, 0))], ids=str)
def test_distances_of_nothing(shapes):
    assert_matches_cpu(torch.cdist, *(randn(*shape) for shape in shapes), p=torch.inf)
    assert_matches_cpu(F.pdist, randn(*shapes[0]), grad=False)


def test_cross():
    assert_matches_cpu(torch.linalg.cross, randn(2, 3, 1), randn(1, 3, 4), dim=1)
    assert "length 3" in str(assert_same_error(torch.linalg.cross, randn(2, 4), randn(2, 4)))
