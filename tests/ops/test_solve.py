import pytest
import torch
from support.harness import assert_matches_cpu, assert_same_error, randn


def dominant(*shape, dtype=torch.float64):
    """Well conditioned in either triangle, with numbers in the other that must be ignored."""
    return randn(*shape, dtype=dtype) + 6 * torch.eye(shape[-1])


def positive_definite(*shape, dtype=torch.float64):
    x = dominant(*shape, dtype=dtype)
    return x @ x.mH


B = randn(3, 2, dtype=torch.float64)

ROWS = {
    "solve_triangular": (torch.linalg.solve_triangular, [dominant(2, 3, 3), B], {"upper": True}),
    "solve_triangular on the right": (
        torch.linalg.solve_triangular,
        [dominant(2, 2), B],
        {"upper": False, "left": False, "unitriangular": True},
    ),
    "triangular_solve": (torch.triangular_solve, [B, dominant(3, 3)], {"transpose": True}),
    "cholesky": (
        torch.linalg.cholesky,
        [positive_definite(2, 2, 2, dtype=torch.complex128)],
        {"upper": True},
    ),
    "cholesky_solve": (torch.cholesky_solve, [B, dominant(3, 3).tril()], {}),
    "cholesky_inverse": (torch.cholesky_inverse, [dominant(3, 3).triu()], {"upper": True}),
    "solve": (torch.linalg.solve, [randn(2, 3, 3, dtype=torch.float64), B], {}),
    "solve on the right": (torch.linalg.solve, [dominant(2, 2).flip(0), B], {"left": False}),
    "solve for vectors": (torch.linalg.solve, [dominant(2, 3, 3).roll(1, -1), B.T], {}),
    "inv": (torch.linalg.inv, [dominant(2, 4, 4).roll(1, -1)], {}),
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize(("fn", "args", "kwargs"), ROWS.values(), ids=ROWS)
def test_matches_cpu(fn, args, kwargs):
    assert_matches_cpu(fn, *args, **kwargs)


def test_info_names_the_first_minor_that_is_not_positive():
    matrices = positive_definite(7, 5, 5)
    for i in range(5):
        matrices[i, i, i] = 1e-3 if i else -1
    matrices[5, 4], matrices[5, :, 4] = 0, 0
    assert_matches_cpu(lambda a: torch.linalg.cholesky_ex(a).info, matrices, grad=False)


def test_lu_has_the_cpus_pivots_and_names_the_first_zero():
    matrices = randn(3, 5, 5, dtype=torch.float64)
    matrices[1, :, 2] = matrices[2] = 0
    assert_matches_cpu(lambda a: tuple(torch.linalg.lu_factor_ex(a)), matrices, grad=False)


def test_errors():
    assert "singular" in str(assert_same_error(torch.linalg.solve, torch.ones(2, 2), torch.ones(2)))
    assert_same_error(torch.linalg.lu_solve, torch.eye(2), torch.tensor([1, 3]).int(), torch.ones(2, 1))
    assert "not positive-definite" in str(assert_same_error(torch.linalg.cholesky, -torch.ones(1, 1)))
    error = assert_same_error(torch.linalg.solve_triangular, randn(2, 2), randn(3, 2), upper=True)
    assert "cannot solve A X = B with A of [2, 2] and B of [3, 2]" in str(error)
