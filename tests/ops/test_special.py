import pytest
import torch
from elementwise import assert_each_matches_cpu, special_pairs
from support.harness import rand, special_values
from torch import special

UNARY = [
    special.erf,
    special.erfc,
    special.erfinv,
    special.gammaln,
    special.digamma,
    lambda x: special.polygamma(1, x.detach().abs()),
    special.sinc,
    special.entr,
    special.logit,
    lambda x: special.logit(x, eps=0.2),
    special.ndtr,
]
BINARY = [special.xlogy, special.xlog1py, lambda _, y: special.xlogy(2, y)]


def test_values_and_gradients():
    assert_each_matches_cpu(UNARY, rand(30, low=0.02, high=0.98))
    assert_each_matches_cpu(BINARY, rand(4, 1), rand(5))


def test_far_from_the_origin_and_at_poles():
    x = torch.cat([torch.arange(-9.0, 9.0, 0.25), torch.logspace(-20, 20, 41), special_values()])
    assert_each_matches_cpu(UNARY, x, grad=False)
    assert_each_matches_cpu(BINARY, *special_pairs(), grad=False)


SERIES = [special.i0, special.i1, special.i0e, special.i1e, special.erfcx, special.log_ndtr]


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.float64, 1e-13)], ids=str)
def test_series_keep_their_relative_precision(dtype, rtol):
    x = torch.cat([torch.arange(-25, 25, 0.125), torch.logspace(-15, 15, 31), special_values()]).to(dtype)
    assert_each_matches_cpu(SERIES, x, grad=False, rtol=rtol, atol=1e-30)


def test_higher_orders():
    x = torch.cat([torch.arange(-20, 20, 0.375), torch.logspace(-3, 20, 24), special_values()]).double()
    functions = [lambda x: x.polygamma(2), lambda x: x.polygamma(3), lambda x: (x.abs() + 1).mvlgamma(3)]
    assert_each_matches_cpu(functions, x, grad=False)
