"""The draws cannot equal the CPU's, so these test their distributions, from fixed seeds."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_same_error, count_compiles, no_fallback, randn
from torch import distributions
from torch.utils.checkpoint import checkpoint

import torch_xla

COUNT = 100_000


@pytest.fixture(autouse=True)
def _stays_on_the_device(request):
    torch_xla.sync()
    if "errors" in request.node.name:
        yield
    else:
        with no_fallback():
            yield


def empty(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype, device="xla")


def assert_distributed(samples, distribution):
    """Kolmogorov and Smirnov's test, which a right sampler fails once in 10,000 seeds."""
    quantiles = distribution.cdf(samples.cpu().double().flatten().sort().values)
    distance = (quantiles - torch.linspace(0, 1, len(quantiles))).abs().max()
    assert distance < 2.23 / math.sqrt(len(quantiles))


def assert_frequencies(samples, probabilities):
    """Each count is within 4.5 standard deviations, so an impossible value must not occur."""
    samples, p = samples.cpu().long().flatten(), torch.as_tensor(probabilities, dtype=torch.float64)
    counts = samples.bincount(minlength=len(p))
    assert ((counts - len(samples) * p).abs() <= 4.5 * (len(samples) * p * (1 - p)).sqrt()).all(), counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_continuous(dtype):
    pairs = [
        (empty(dtype).uniform_(-2, 5), distributions.Uniform(-2.0, 5.0)),
        (empty(dtype).normal_(1, 3), distributions.Normal(1.0, 3.0)),
        (empty(dtype).log_normal_(1, 0.5), distributions.LogNormal(1.0, 0.5)),
        (empty(dtype).exponential_(4), distributions.Exponential(4.0)),
        (empty(dtype).cauchy_(1, 2), distributions.Cauchy(1.0, 2.0)),
        (torch.normal(empty(dtype).fill_(2), 3), distributions.Normal(2.0, 3.0)),
        (torch.normal(2, empty(dtype).fill_(3)), distributions.Normal(2.0, 3.0)),
    ]
    for samples, distribution in pairs:
        assert samples.dtype == dtype
        assert_distributed(samples, distribution)


def test_gamma_and_beta():
    shapes = torch.tensor([0.2, 1.0, 3.5, 1e4])
    samples = distributions.Gamma(shapes.to("xla"), 1.0, validate_args=False).sample([COUNT])
    # Beta(a, 1) has the distribution function x^a.
    shares = torch._sample_dirichlet(torch.tensor([0.3, 1.0]).repeat(COUNT, 1).to("xla"))
    for column, shape in zip(samples.cpu().unbind(1), shapes.double(), strict=True):
        assert_distributed(column, distributions.Gamma(shape, 1.0))
    assert_distributed(shares.cpu()[:, 0] ** 0.3, distributions.Uniform(0.0, 1.0, validate_args=False))


def test_complex_parts_are_independent():
    parts = torch.view_as_real(empty(torch.complex64).normal_().cpu())
    assert_distributed(parts.sum(1), distributions.Normal(0.0, 1.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_never_reaches_the_upper_end(dtype):
    x = torch.rand(COUNT, dtype=dtype, device="xla").cpu()
    assert x.min() >= 0
    assert 0.99 < x.max() < 1
    assert abs(x.double().mean() - 0.5) < 0.006


def test_discrete():
    pairs = [
        (empty().bernoulli_(0.3), [0.7, 0.3]),
        (empty(torch.bool).bernoulli_(0), [1, 0]),
        (empty(torch.int32).bernoulli_(1), [0, 1]),
        (torch.bernoulli(empty().fill_(0.9)), [0.1, 0.9]),
        (empty(torch.bool).random_(), [0.5, 0.5]),
        (empty(torch.int8).random_(), [1 / 128] * 128),
        (empty().random_(3), [1 / 3] * 3),
        (torch.randint(-3, 4, (COUNT,), device="xla") + 3, [1 / 7] * 7),
        (empty(torch.int64).random_(-(2**63), None) < 0, [0.5, 0.5]),
        (empty().geometric_(0.5).clamp(max=4), [0, 0.5, 0.25, 0.125, 0.125]),
    ]
    for samples, probabilities in pairs:
        assert_frequencies(samples, probabilities)


def assert_counts(samples, distribution):
    """In up to 50 bins of about equal mass."""
    values = torch.arange(samples.max() + 1, dtype=torch.float64)
    masses = distribution.log_prob(values).exp()
    bins = (masses.cumsum(0) * 50).long().clamp(max=49)
    assert samples.min() >= 0 and torch.equal(samples, samples.floor())
    assert_frequencies(bins[samples.long()], bins.bincount(masses).clamp(max=1))


@pytest.mark.slow
def test_poisson_and_binomial():
    rates = torch.tensor([0, 0.3, 9.9, 10, 37.5, 1e5], dtype=torch.float64)
    trials = torch.tensor([0, 5, 7, 7, 19, 20, 1000, 1000, 1e6], dtype=torch.float64)
    chances = torch.tensor([0.5, 0.3, 1e-12, 1 - 1e-12, 0.5, 0.5, 0.005, 0.97, 0.4], dtype=torch.float64)
    arrivals = torch.poisson(rates.float().to("xla").expand(COUNT, -1))
    successes = torch.binomial(trials.to("xla").expand(COUNT, -1), chances.to("xla").expand(COUNT, -1))
    for column, rate in zip(arrivals.cpu().unbind(1), rates, strict=True):
        assert_counts(column, distributions.Poisson(rate))
    for column, n, p in zip(successes.cpu().unbind(1), trials, chances, strict=True):
        assert_counts(column, distributions.Binomial(n, p))


def test_randperm():
    order = torch.randperm(COUNT, device="xla").cpu()
    assert torch.equal(order.sort().values, torch.arange(COUNT))
    assert_frequencies(order[0::2] < order[1::2], [0.5, 0.5])
    assert torch.randperm(0, device="xla").shape == (0,)


def test_multinomial():
    p = torch.tensor([0.0, 0.5, 0.2, 0.0, 0.3])
    weights = (p * 7).to("xla")
    many = torch.stack([p, p.flip(0)]).to("xla").multinomial(COUNT, replacement=True)
    single, pairs = (weights.expand(COUNT, 5).multinomial(count) for count in (1, 2))
    assert_frequencies(many.cpu()[0], p)
    assert_frequencies(many.cpu()[1], p.flip(0))
    assert_frequencies(single, p)
    first, second = pairs.cpu().unbind(1)
    assert_frequencies(first, p)
    assert_frequencies(second[first == 1], [0, 0, 0.4, 0, 0.6])


def test_dropout():
    x = torch.ones(COUNT, device="xla", requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert_frequencies(y != 0, [0.2, 0.8])
    assert y.cpu().unique().tolist() == [0, 1.25]
    assert torch.equal(x.grad.cpu(), y.cpu())


def test_rrelu():
    x = torch.tensor([-1.0, 1.0]).repeat(COUNT, 1).to("xla").requires_grad_()
    y = F.rrelu(x, 0.1, 0.4, training=True)
    y.sum().backward()
    assert_distributed(x.grad.cpu()[:, 0], distributions.Uniform(0.1, 0.4, validate_args=False))
    assert (x.grad.cpu()[:, 1] == 1).all()
    assert torch.equal(y.cpu(), x.cpu() * x.grad.cpu())


def draws(after_each=lambda: None, **options):
    results = []
    for _ in range(3):
        results.append(torch.randn(COUNT, device="xla", **options))
        after_each()
    return torch.stack([result.cpu() for result in results])


def test_seeds_replay_wherever_steps_are_cut():
    torch.manual_seed(1)
    together = draws()
    torch.manual_seed(1)
    assert torch.equal(draws(torch_xla.sync), together)
    torch.manual_seed(2)
    streams = torch.cat([together, draws(), draws().roll(4, 1)])
    assert (streams.corrcoef() - torch.eye(9)).abs().max() < 4.5 / math.sqrt(COUNT)


def test_a_generator_has_its_own_state():
    generator = torch.Generator("xla").manual_seed(5)
    state, default_state = generator.get_state(), torch.xla.get_rng_state()
    first = draws(generator=generator)
    assert torch.equal(torch.xla.get_rng_state(), default_state)
    assert not torch.equal(draws(generator=generator), first)
    assert torch.equal(draws(generator=generator.set_state(state)), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(100, device="xla", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(F.dropout(x)), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.cpu())


def test_seeds_offsets_and_parameters_are_inputs():
    def draw(n):
        return (F.dropout(torch.randint(n, (9,), device="xla") + empty()[:9].normal_(n, n), 1 / n)).cpu()

    draw(2)
    with count_compiles() as compiles:
        for n in range(3, 6):
            draw(n)
            torch.manual_seed(n)
    assert compiles.count == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.uniform_(2, 1), "no range"),
        (lambda x: x.normal_(0, -1), "std must be"),
        (lambda x: x.exponential_(0), "lambda must be"),
        (lambda x: x.bernoulli_(1.5), "from 0 to 1"),
        (lambda x: x.random_(3, 3), "is empty"),
        (lambda x: x.multinomial(9), "cannot draw 9 of 4"),
        (lambda x: x.expand(2, 4).uniform_(), "memory location"),
    ],
)
def test_errors_leave_the_generator_alone(function, message):
    state = torch.xla.get_rng_state()
    assert message in str(assert_same_error(function, randn(4).abs()))
    assert torch.equal(torch.xla.get_rng_state(), state)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x + 1).bernoulli(), "from 0 to 1"),
        (lambda x: torch.normal(x, -x), "std must be"),
        (lambda x: (x * 0).multinomial(1), "all 0"),
        (lambda x: (x - x.mean()).multinomial(1), "negative"),
    ],
)
def test_errors_that_only_the_run_finds(function, message):
    assert message in str(assert_same_error(function, randn(4).abs()))
