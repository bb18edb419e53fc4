"""Statistics and norms of awkward data are as near the exact result as the CPU's are."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import leaves_of, no_fallback, rand, randn

pytestmark = pytest.mark.backends("executor", "reference", "xla")

SHAPE = (6, 8, 250)
# Of a sum in float32, and of one result in bfloat16.
ROUNDINGS = {torch.float32: 2e-6, torch.bfloat16: 2**-7}


def awkward(dtype):
    noise, info = randn(*SHAPE, dtype=torch.float64), torch.finfo(dtype)
    data = {
        "ordinary": noise,
        "a large mean": 1.7e9 * (1 + 3 * info.eps * noise),
        "a large negative mean": -1234.5 * (1 + 100 * info.eps * noise),
        "constant": torch.full(SHAPE, 1234.567),
        "huge": noise * 1e30,
        "huge and close": 1e30 * (1 + 100 * info.eps * noise),
        "large": noise * 1e17,
        "tiny": noise * 1e-30,
        "sparse": (rand(*SHAPE) < 0.01) * 1e8 + noise,
    }
    return {name: values.to(dtype) for name, values in data.items()}


def batch_norm(x):
    mean, variance = x.new_zeros(8), x.new_zeros(8)
    return F.batch_norm(x, mean, variance, training=True, momentum=1), mean, variance


def of_complex(x):
    z = torch.complex(x, x.flip(0) / 3) if x.itemsize > 2 else x
    return z.var(-1), z.std()


STATISTICS = {
    "var": lambda x: (x.var(), x.var(-1), x.var(0, correction=0), x.var((0, 2), keepdim=True)),
    "std": lambda x: (x.std(), x.std(-1), x.std(0, correction=0), x.flatten(0, 1).std(0)),
    "with the mean": lambda x: (*torch.var_mean(x, -1), *torch.std_mean(x, (0, 2))),
    "complex": of_complex,
    "mean": lambda x: (x.abs().mean(), x.abs().nanmean(-1), x.abs().sum(0), x.abs().cumsum(-1)),
    "norm": lambda x: [
        torch.linalg.vector_norm(x, p, dim) for p in (1, 2, 3, torch.inf) for dim in (None, -1)
    ],
    "distances": lambda x: (torch.dist(x[0], x[1]), torch.hypot(x[0], x[1]), F.pairwise_distance(x[0], x[1])),
    "directions": lambda x: (F.normalize(x, dim=-1), F.cosine_similarity(x[0], x[0] + x[1])),
    "layer norm": lambda x: (F.layer_norm(x, SHAPE[2:]), F.layer_norm(x, SHAPE[1:])),
    "group norm": lambda x: F.group_norm(x, 2),
    "instance norm": F.instance_norm,
    "batch norm": batch_norm,
    "rms norm": lambda x: F.rms_norm(x, SHAPE[2:], eps=1e-6),
    "weight norm": lambda x: torch._weight_norm(x, x.new_ones(6, 1, 1)),
}


def error(result, exact):
    return (result.double() - exact).abs().nan_to_num(torch.inf, torch.inf).max()


@pytest.mark.parametrize("dtype", ROUNDINGS)
@pytest.mark.parametrize("name", STATISTICS)
def test_error_is_no_worse_than_the_cpus(name, dtype):
    statistic, failures = STATISTICS[name], []
    for kind, x in awkward(dtype).items():
        with no_fallback():
            results = [result.cpu() for result in leaves_of(statistic(x.to("xla")))]
        expected = zip(results, leaves_of(statistic(x)), leaves_of(statistic(x.double())), strict=True)
        for number, (got, cpus, exact) in enumerate(expected):
            # Below the smallest normal number, XLA gives zero.
            rounding = ROUNDINGS[dtype] * exact.abs().max() + torch.finfo(dtype).tiny
            if error(got, exact) > 2 * error(cpus, exact) + rounding:
                failures.append(
                    f"{kind}, result {number}: {error(got, exact):.3g}, not {error(cpus, exact):.3g}"
                )
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.complex64])
def test_equal_numbers_have_no_spread(dtype):
    x = (rand(7, 1) * 5000).to(dtype).expand(7, 1001).contiguous().to("xla")
    spread, mean = torch.std_mean(x, 1)
    assert spread.tolist() == [0] * 7 and torch.equal(mean, x[:, 0])


def test_float64_keeps_a_small_spread_and_does_not_overflow():
    steps = torch.tensor([0.0, 2.0, 4.0], dtype=torch.float64)
    rows = torch.stack([2.0**53 + steps, steps * 2.0**500, 2.0**1023 + steps])
    assert rows.to("xla").std(1).tolist() == [2, 2.0**501, 0]
