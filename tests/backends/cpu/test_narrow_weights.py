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
