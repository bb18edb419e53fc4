"""How the tuned CPU path groups elementwise work, and what it rewrites around the products."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import no_fallback, randn
from torch import nn

import lazuli.runtime
import torch_xla

pytestmark = pytest.mark.backends("executor")

# Each rounds once, so any device gives the same bits.
STATEMENTS = [
    *("{t} = {a} + {b}", "{t} = {a} - {b}", "{t} = {a} * {b}", "{t} = {a} / ({b}.abs() + 1)", "{t} = -{a}"),
    *(
        "{t} = torch.maximum({a}, {b})",
        "{t} = {a}.clamp(-2, 1.5)",
        "{t} = {a}.sign()",
    ),
    *("{t} = torch.where(({a} > {b}) ^ ~({t} <= 0), {a}, {b})", "{t} = {a} * ({b} != {t})"),
    *("{t} = {a}.bfloat16().float()", "{t} = ({a}.bfloat16() * {b}.bfloat16()).float()"),
    *(
        "{t} = {a}.mT + {b}",
        "{t} = {a}.mT.contiguous()",
        "{t} = {a}.flip(0) - {b}",
        "{t} = {a}.floor() + {b}",
    ),
    *("{t} = {a}[1:2] * {b}", "{t} = {a}[..., :1] + {b}", "{t} = {a}[0, 1, 1] - {b}"),
    *("{t} = {a} - {b}.amax(1, keepdim=True)", "{t} = ({a}.flatten() * 0.5).view_as({a})"),
    *("{t}.mul_({a})", "{t}.add_({a})", "{t}.sub_({t}.mT.clone())", "{t}[0].mul_({t}[1])", "{t}.copy_({a})"),
    *("{t}[..., 1:].neg_(); {t} = {t}[..., :1] + {t}", "{t}.add_({t}[:1].clone())"),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSION_PROGRAMS", 40))))
def test_random_elementwise_programs_give_the_same_bits(seed):
    """For three steps, so that inputs are donated and written over."""
    rng = random.Random(seed)
    side = rng.choice([2, 7, 16, 45, 200])
    lines = [
        rng.choice(STATEMENTS).format(**{role: rng.choice("uvwxyz") for role in "tab"})
        for _ in range(rng.choice([3, 10, 30, 100]))
    ]
    expected = {name: randn(3, side, side) for name in "uvwxyz"}
    actual = {name: tensor.to("xla") for name, tensor in expected.items()}
    for _ in range(3):
        for tensors in (expected, actual):
            with no_fallback():
                exec("\n".join(lines), {"torch": torch}, tensors)
        torch_xla.sync()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False, msg=lambda m: f"{m}\n{lines}"
    )


def calls(kernel, tensors):
    return lazuli.runtime.stablehlo(tensors, tuned=True).count(f"lazuli_{kernel}(")


def test_an_optimizer_makes_one_pass_over_each_parameter():
    parameters = [nn.Parameter(randn(9, 5).to("xla")) for _ in range(7)]
    optimizer = torch.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = randn(9, 5).to("xla")
    optimizer.step()
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    for_one = calls("fusion", [parameters[0], *moments[:2]])
    assert calls("fusion", parameters + moments) == for_one + 6


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_weight_gets_its_gradient_from_one_product(kind):
    def gradients(device):
        torch.manual_seed(0)
        model = kind(48, 48).to(device)
        model(randn(5, 4, 48, seed=1).to(device))[0].square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    with no_fallback():
        actual = gradients("xla")
    assert calls("gemm", actual[:2]) == calls("gemm", actual[2:]) + 2
    torch.testing.assert_close(actual, gradients("cpu"), rtol=1e-4, atol=1e-5, check_device=False)


def exact_in_bfloat16(*shape):
    """Their sums of products are exact in float32, so a result rounds once, whatever the order."""
    return torch.randint(-8, 9, shape).bfloat16()


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a[0] @ b[0],
        lambda a, b: a.mT @ b.mT,
        lambda a, b: a[1].t() @ b.flatten(0, 1)[40:].t(),
        lambda a, b: a[1, 2:, 4:38] @ b[:, 6:, 3:],
        lambda a, b: a[:, :, 1:39] @ b[:, 1:39],
        lambda a, b: a[:, :, :37] @ b[:, :37],
        lambda a, b: a[:, :, ::2] @ b[:, ::2],
        lambda a, b: a[:, :, :1].expand_as(a) @ b,
        lambda a, b: a.view(2, 40, 2, 20).transpose(1, 2) @ b.view(2, 20, 2, 40).transpose(1, 2),
    ],
)
def test_bfloat16_products_of_any_view(product):
    a, b = exact_in_bfloat16(2, 40, 40), exact_in_bfloat16(2, 40, 40)
    a[1, 5, 6], b[0, 7, 9] = torch.nan, torch.inf
    expected = product(a.double(), b.double()).bfloat16()
    actual = product(a.to("xla"), b.to("xla")).cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((4, 6, 9, 7), (10, 6, 3, 2), {"stride": (2, 1), "padding": 1}),
        ((2, 34, 5, 5), (70, 34, 1, 1), {}),
        ((3, 3, 12, 12), (4, 3, 4, 4), {"stride": 2}),
        ((2, 2, 8, 8), (3, 2, 3, 3), {"dilation": 2}),
    ],
)
def test_bfloat16_convolutions_and_their_gradients(image, filters, options):
    operands = exact_in_bfloat16(*image), exact_in_bfloat16(*filters)
    upstream = exact_in_bfloat16(*F.conv2d(*operands, **options).shape)

    def results(*where):
        inputs = [operand.to(*where).requires_grad_() for operand in operands]
        y = F.conv2d(*inputs, **options)
        return [t.to("cpu", torch.bfloat16) for t in (y, *torch.autograd.grad(y, inputs, upstream.to(y)))]

    torch.testing.assert_close(results("xla"), results(torch.float64), rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "dims"), [((300, 211), (0, 1)), ((7, 1536), (1,))])
def test_a_long_sum_does_not_store_its_terms(shape, dims):
    x = randn(*shape)
    moved = x.to("xla")
    total = (moved * moved).sum(dims)
    text = lazuli.runtime.stablehlo([total], tuned=True)
    assert int(text.split("// ")[-1].split()[0]) < x.nbytes / 50
    torch.testing.assert_close(total.cpu().double(), x.double().square().sum(dims), rtol=1e-6, atol=0)


def test_terms_that_are_summed_and_also_kept():
    x = randn(40, 100)
    terms = x.to("xla").exp()
    total = terms.flatten().sum()
    torch_xla.sync()
    torch.testing.assert_close((terms.cpu(), total.cpu()), (x.exp(), x.exp().sum()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 7])
def test_a_rotary_embedding_is_one_fusion(length, dtype):
    def rotate(x, cos, sin):
        heads = x.unflatten(-1, (3, 40)).transpose(1, 2)
        low, high = heads.chunk(2, -1)
        return heads * torch.cat([cos, cos], -1) + torch.cat([-high, low], -1) * sin

    given = [randn(*shape, dtype=dtype) for shape in [(2, length, 120), (length, 20), (length, 40)]]
    result = rotate(*(x.to("xla") for x in given))
    text = lazuli.runtime.stablehlo([result], tuned=True)
    assert "concat" not in text
    assert text.count("lazuli_fusion") <= 2  # The other repeats the cosines.
    assert torch.equal(result.cpu(), rotate(*given))
