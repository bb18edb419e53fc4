"""The settings that trade precision for speed."""

import subprocess
import sys

import pytest
import torch
from support.harness import randn

import lazuli.runtime
import torch_xla
import torch_xla.backends

NARROWED = """
import copy, os, sys, torch, torch_xla, lazuli.runtime
os.environ[sys.argv[1]] = "1"  # After the import, as accelerate sets it.
for dtype, stored in zip((torch.float32, torch.float64), (getattr(torch, name) for name in sys.argv[2:])):
    def rounded(x):
        return x.to(stored).to(dtype)

    def check(actual, expected):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)

    source = torch.randn(4, 6, dtype=dtype)
    x, expected = source.to("xla"), rounded(source)
    check(x, expected)
    check(source.t().to("xla")[1::2], expected.t()[1::2])
    check(torch.full((2,), 1.001, dtype=dtype, device="xla"), rounded(torch.full((2,), 1.001, dtype=dtype)))
    check(x.t() * x.t() * x.t(), rounded(rounded(expected * expected) * expected).t())
    x[1], x[:, 2] = 0.1, source[:, 0]
    expected[1], expected[:, 2] = 0.1, source[:, 0]
    check(x.clone(), rounded(expected))
    name = {torch.bfloat16: "bf16", torch.float32: "f32"}[stored]
    assert f"%v0: tensor<4x6x{name}>)" in lazuli.runtime.stablehlo([x.exp()])
assert torch.tensor([2**40 + 1]).to("xla").add(1).item() == 2**40 + 2

model = torch.nn.Linear(3, 1).to("xla")
optimizer = torch.optim.SGD(model.parameters(), 0.2)
inputs = torch.randn(64, 3, generator=torch.Generator().manual_seed(0)).to("xla")
for _ in range(40):
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    torch_xla.sync()
assert loss.dtype == torch.float32 and loss.item() < 2e-3

for name, option in [("AdamW", "fused"), ("Adam", "capturable"), ("Adagrad", "fused")]:
    weight = torch.nn.Parameter(torch.zeros(4, device="xla"))
    optimizer, weight.grad = getattr(torch.optim, name)([weight], **{option: True}), torch.ones_like(weight)
    optimizer.step()
    state = optimizer.state_dict()
    state["state"][0]["step"] = torch.tensor(1001.0)
    optimizer.load_state_dict(copy.deepcopy(state))
    for _ in range(2):
        optimizer.step()
    assert copy.deepcopy(optimizer.state[weight])["step"].item() == 1003
"""


@pytest.mark.parametrize(
    "setting",
    [("XLA_USE_BF16", "bfloat16", "bfloat16"), ("XLA_DOWNCAST_BF16", "bfloat16", "float32")],
    ids=str,
)
def test_floats_keep_their_dtype_but_are_stored_narrower(setting):
    done = subprocess.run([sys.executable, "-c", NARROWED, *setting], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def _restore_precision():
    torch_xla.sync()
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("_restore_precision")
@pytest.mark.parametrize("name, printed", [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")])
def test_matmul_precision_reaches_the_portable_program(name, printed):
    a = randn(5, 5)
    expected = a @ a
    torch.set_float32_matmul_precision(name)
    x = a.to("xla")
    product = x @ x
    assert f"precision {printed}>" in lazuli.runtime.stablehlo([product])
    assert "precision HIGHEST>" in lazuli.runtime.stablehlo([x.double() @ x.double()])
    assert torch_xla.backends.get_mat_mul_precision() == printed.lower()
    torch.testing.assert_close(product.cpu(), expected)


@pytest.mark.usefixtures("_restore_precision")
def test_a_step_takes_the_highest_precision_asked_for():
    x = randn(5, 5).to("xla")
    product = x @ x
    torch_xla.backends.set_mat_mul_precision("default")
    assert "precision DEFAULT>" not in lazuli.runtime.stablehlo([product @ x])
    with pytest.raises(ValueError, match="default, high, highest"):
        torch_xla.backends.set_mat_mul_precision("low")
