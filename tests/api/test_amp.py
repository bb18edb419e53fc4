"""torch_xla.amp and torch_xla.utils.checkpoint."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_close, no_fallback
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla import amp
from torch_xla.utils.checkpoint import checkpoint

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    ("Adam", {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.1}),
]
OVERFLOWS = [True, False, False, True, False]


@pytest.mark.parametrize(
    "options, dtype",
    [({}, torch.bfloat16), ({"dtype": torch.float16}, torch.float16), ({"enabled": False}, torch.float32)],
)
def test_autocast(options, dtype):
    x = torch.randn(4, 4)
    with amp.autocast(torch_xla.device(), **options):
        product, on_cpu = x.to("xla") @ x.to("xla"), x @ x
    assert_close(product, x.to(dtype) @ x.to(dtype))
    assert on_cpu.dtype == (x.to("xla") @ x.to("xla")).dtype == torch.float32


def test_autocast_wants_an_xla_device():
    with pytest.raises(ValueError, match="expected an xla device"):
        amp.autocast("cpu")


def train_scaled(device, make_optimizer, scaler):
    weight = nn.Parameter(torch.linspace(-1, 2, 5).to(device))
    optimizer = make_optimizer([weight])
    for index, overflows in enumerate(OVERFLOWS):
        optimizer.zero_grad()
        batch = torch.full((5,), 1e38 if overflows else index + 1.0).to(device)
        scaler.scale((weight * weight * batch).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        torch_xla.sync()
    return weight, scaler


@pytest.mark.parametrize("family", [amp.syncfree, torch.optim], ids=["syncfree", "stock"])
@pytest.mark.parametrize("name, options", OPTIMIZERS)
def test_scaled_training_skips_the_steps_that_the_cpu_skips(family, name, options):
    expected, cpu_scaler = train_scaled(
        "cpu",
        lambda p: getattr(torch.optim, name)(p, **options),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    met.clear_metrics()
    with no_fallback():
        actual, scaler = train_scaled(
            "xla", lambda p: getattr(family, name)(p, **options), amp.GradScaler(growth_interval=2)
        )
    if family is amp.syncfree and "dampening" not in options:
        assert met.metric_data("TransferFromDeviceTime") is None
    assert_close(actual, expected)
    assert scaler.get_scale() == cpu_scaler.get_scale() == 2.0**15


@pytest.mark.parametrize("name, options", OPTIMIZERS)
def test_found_inf_by_hand_after_loading_a_stock_state(name, options):
    expected = nn.Parameter(torch.linspace(-1, 2, 5))
    expected.grad = torch.linspace(3, 1, 5)
    stock = getattr(torch.optim, name)([expected], **options)
    stock.step()
    actual = nn.Parameter(expected.detach().to("xla"))
    actual.grad = expected.grad.to("xla")
    optimizer, hook_calls = getattr(amp.syncfree, name)([actual], **options), []
    optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))

    assert optimizer.step(lambda: "the loss", found_inf=torch.tensor(2.0).to("xla")) == "the loss"
    optimizer.step()
    optimizer.step(found_inf=torch.tensor(0.0).to("xla"))
    stock.step()
    stock.step()
    assert_close(actual, expected)
    assert len(hook_calls) == 3
    with pytest.raises(ValueError, match="0-dim"):
        optimizer.step(found_inf=torch.zeros(2).to("xla"))


@pytest.mark.parametrize("options", [{}, {"use_reentrant": False}])
def test_checkpoint_recomputes_with_the_same_dropout_and_precision(options):
    layer, x, dtypes = nn.Linear(8, 8).to("xla"), torch.randn(4, 8).to("xla").requires_grad_(), []

    def block(x):
        hidden = layer(x)
        dtypes.append(hidden.dtype)
        return F.dropout(hidden, 0.5).tanh()

    def gradients(run):
        torch.manual_seed(1)
        x.grad = layer.weight.grad = None
        with amp.autocast("xla"):
            loss = run(x).sum()
        loss.backward()
        return [x.grad.cpu(), layer.weight.grad.cpu()]

    assert_close(gradients(lambda x: checkpoint(block, x, **options)), gradients(block), rtol=2e-2, atol=1e-2)
    assert dtypes == [torch.bfloat16] * 3
