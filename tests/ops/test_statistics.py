import pytest
import torch
import torch.nn.functional as F
from elementwise import assert_each_matches_cpu, assert_one_program
from support.harness import assert_matches_cpu, assert_same_error, no_fallback, randn
from torch import inf

VARIANCES = [
    torch.var,
    lambda x: x.std((0, 2), correction=0, keepdim=True),
    lambda x: torch.var_mean(x, 1, correction=1.5),
    lambda x: torch.std_mean(x, -1),
]
ORDERS = (2, 1, 0, 3.5, -1, inf, -inf)
NORMS = [lambda x, order=order: torch.linalg.vector_norm(x, order, (0, -1)) for order in ORDERS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_values_and_gradients(dtype):
    assert_each_matches_cpu(
        [*VARIANCES, *NORMS, lambda x: F.normalize(x, dim=1)], randn(3, 4, 5, dtype=dtype)
    )


def test_bfloat16():
    functions = [*VARIANCES, *NORMS, lambda x: x.norm(2, dtype=torch.float32)]
    assert_each_matches_cpu(functions, randn(3, 4, 5, dtype=torch.bfloat16), grad=False)


def test_variance_survives_a_large_mean():
    assert_matches_cpu(torch.var, randn(100) + 1000, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_too_few_elements():
    functions = [
        lambda x: x.var(0),
        lambda x: x[:0].std(),
        lambda x: x.var(correction=9),
        lambda x: x[:0].norm(),
    ]
    assert_each_matches_cpu(functions, randn(1, 4), grad=False)


def test_renorm():
    assert_matches_cpu(torch.renorm, randn(2, 5, 3), 2, 1, 2.0)


def test_norm_of_each_tensor():
    assert_matches_cpu(torch._foreach_norm, [randn(3, 4), randn(5), randn()], grad=False)


def test_order_is_an_input():
    assert_one_program(lambda order, x: x.norm(order), [3, 1.5, 4], randn(7))


def test_errors():
    assert_same_error(torch.var, randn(3, dtype=torch.int64))
    assert_same_error(torch.linalg.vector_norm, randn(0), inf)


@pytest.mark.backends("executor", "xla")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8], ids=str)
def test_a_histogram_of_integers_is_that_of_their_floats(dtype):
    """Mixture-of-experts layers count so on any device but the CPU, which has no such kernel."""
    x = torch.tensor([[0, 1, 1, 3], [7, 7, 8, 4]], dtype=dtype)
    for values, *options in ((x, 8, 0, 7), (x, 4), (x, 2, 2, 6), (x[0, 1:3], 3), (x[:0], 2, 0, 1)):
        with no_fallback():
            counts = values.to("xla").histc(*options).cpu()
        assert counts.dtype == dtype and counts.tolist() == values.double().histc(*options).tolist()
    with pytest.raises(RuntimeError, match="larger than min"):
        x.to("xla").histc(2, 3, 1)
