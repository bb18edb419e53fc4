"""Matmuls read 16-bit and int8 weights where they lie."""

import re

import pytest
import torch
import torch.nn.functional as F

from lazuli import runtime

pytestmark = pytest.mark.backends("executor")

FORMS = {
    "linear": lambda x, w: F.linear(x, w.to(x.dtype)),
    "cast after the transpose": lambda x, w: x @ w.t().to(x.dtype),
    "stored by inputs": lambda x, w: x[:, :150] @ w.to(x.dtype),
    "sliced": lambda x, w: F.linear(x[:, 2:135], w[3:, 1:134].to(x.dtype)),
    "batched": lambda x, w: x.expand(3, -1, -1) @ w.view(3, 50, -1).to(x.dtype).mT,
    "weights first": lambda x, w: w.to(x.dtype) @ x[:8].t(),
}
DTYPES = [
    *((computed, torch.int8) for computed in (torch.float32, torch.bfloat16, torch.float16)),
    *(
        (computed, stored)
        for stored in (torch.bfloat16, torch.float16)
        for computed in (stored, torch.float32)
    ),
]


@pytest.mark.parametrize(("computed", "stored"), DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_weights_are_not_widened(form, computed, stored):
    """Sums of these whole numbers are exact in float32, so a result rounds once, whatever the order."""
    w = torch.randint(-128, 128, (150, 294)).to(stored)
    for rows in (1, 3, 9, 31):
        x = torch.randint(-8, 9, (rows, 294)).to(computed)
        x[1:2, 5], x[2:3, 70] = torch.nan, torch.inf
        actual = FORMS[form](x.to("xla"), w.to("xla"))
        temporaries = re.search(r"(\d+) bytes of temporaries", runtime.stablehlo([actual], tuned=True))
        assert int(temporaries[1]) < 2 * w.numel()
        expected = FORMS[form](x.double(), w).to(computed)
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16, torch.int8])
def test_a_cast_that_rounds_is_not_skipped(narrow):
    x, w = torch.randn(2, 96), 30 * torch.randn(80, 96).clamp(-4, 4)
    actual = F.linear(x.to("xla"), w.to("xla").to(narrow).float())
    torch.testing.assert_close(actual.cpu(), F.linear(x, w.to(narrow).float()), rtol=1e-5, atol=1e-3)


AFTER_CONVOLUTIONS = {
    "residual block": lambda conv, norm, x: (norm(conv(norm(conv(x)).relu_())) + x).relu(),
    "two branches": lambda conv, norm, x: (norm(conv(x)) + conv(x)).relu(),
    "read twice": lambda conv, norm, x: (y := conv(x)).relu() * 3 + norm(y),
    "two shifts": lambda conv, norm, x: norm(conv(x)) + conv.bias[:, None, None],
    "scaled, then shifted": lambda conv, norm, x: (
        conv(x) * conv.bias[:, None, None] + conv.bias[:, None, None]
    ),
    "widened": lambda conv, norm, x: (conv(x).float() + x.float()).relu(),
    "rectified first": lambda conv, norm, x: norm(conv(x).relu()),
}


@pytest.mark.parametrize(
    "options",
    [{"kernel_size": 1}, {"kernel_size": 3, "padding": 1}, {"kernel_size": 3, "padding": 1, "groups": 18}],
)
@pytest.mark.parametrize("block", AFTER_CONVOLUTIONS)
@torch.no_grad()
def test_a_convolution_of_bfloat16_rounds_as_separate_steps_do(block, options):
    conv, norm = torch.nn.Conv2d(18, 18, **options), torch.nn.BatchNorm2d(18).eval()
    for values in (norm.weight, norm.bias, norm.running_mean):
        values.normal_()
    conv, norm, x = (t.to("xla", torch.bfloat16) for t in (conv, norm, torch.randn(2, 18, 13, 12)))
    together = AFTER_CONVOLUTIONS[block](conv, norm, x)
    listing = runtime.stablehlo([together], tuned=True)
    assert listing.count("lazuli_conv(") == (2 if block in ("residual block", "two branches") else 1)
    if block == "residual block":
        assert not re.search(r"lazuli_fusion\(%\d+, .*\[2, ", listing), "images are only copied and cast"

    def apart(layer):
        return lambda given: layer(given.cpu().to("xla")).cpu().to("xla")

    by_itself = apart(conv)
    by_itself.bias = conv.bias
    assert torch.equal(together.cpu(), AFTER_CONVOLUTIONS[block](by_itself, apart(norm), x).cpu())
