import pytest
import torch
from support.harness import assert_close, assert_matches_cpu, count_compiles, no_fallback, randn
from torch import nn, optim

import torch_xla

SHAPES = [(3, 4), (5,)]
FUSED = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (optim.Adam, {"betas": (0.0, 0.9)}),
    (optim.AdamW, {"weight_decay": 0.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]
OTHERS = [
    optim.Adadelta,
    optim.Adafactor,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
]


def make_params(device):
    return [nn.Parameter(randn(*shape, seed=0).to(device)) for shape in SHAPES]


def take_step(optimizer, step):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = randn(*param.shape, seed=step + 1).to(param.device)
    optimizer.step()
    torch_xla.sync()


def assert_trains_as_on_cpu(make_optimizer):
    def train(device):
        params = make_params(device)
        optimizer = make_optimizer(params)
        for step in range(3):
            take_step(optimizer, step)
        return params, [list(state.values()) for state in optimizer.state.values()]

    with no_fallback():
        assert_close(train("xla"), train("cpu"), atol=1e-6)


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(("kind", "options"), FUSED)
def test_fusable(kind, options, form):
    assert_trains_as_on_cpu(lambda params: kind(params, lr=0.1, **options, **{form: True}))


def test_adam_of_parameters_whose_steps_differ():
    def train(device):
        params = make_params(device)
        optimizer = optim.AdamW(params, lr=0.1)
        for step in range(4):
            for param in params:
                param.grad = randn(*param.shape, seed=step).to(device)
            if step == 1:
                params[1].grad = None
            optimizer.step()
        return params, [list(state.values()) for state in optimizer.state.values()]

    assert_close(train("xla"), train("cpu"), atol=1e-6)


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize(("kind", "fused"), [(optim.Adam, None), (optim.Adam, True), (optim.SGD, True)])
def test_parameters_that_share_memory_get_both_updates(kind, fused, start):
    def train(device):
        memory = randn(6, seed=0).to(device)
        optimizer = kind([nn.Parameter(memory[:4]), nn.Parameter(memory[start:])], lr=0.1, fused=fused)
        for step in range(2):
            take_step(optimizer, step)
        return memory

    assert_close(train("xla"), train("cpu"), atol=1e-6)


def test_default_adam_keeps_its_step_counts_on_the_cpu():
    optimizer = optim.Adam(make_params("xla"))
    for step in range(3):
        take_step(optimizer, step)
    assert [(state["step"].is_cpu, state["step"].item()) for state in optimizer.state.values()] == [
        (True, 3)
    ] * 2


@pytest.mark.parametrize("kind", OTHERS)
def test_foreach(kind):
    assert_trains_as_on_cpu(lambda params: kind(params, lr=0.1, foreach=True))


def test_learning_rate_in_a_device_tensor():
    assert_trains_as_on_cpu(lambda ps: optim.AdamW(ps, lr=torch.tensor(0.1, device=ps[0].device), fused=True))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_schedule_never_compiles(kind, options):
    optimizer = kind(make_params("xla"), lr=0.3, weight_decay=0.01, **options)
    for step in range(2):
        take_step(optimizer, step)
    with count_compiles() as compiles:
        for step, rate in enumerate([0.0, 1.0, 1, 0.5, 2.0, 0.01, 1e-8]):
            optimizer.param_groups[0]["lr"] = rate
            take_step(optimizer, step)
    assert compiles.count == 0


@pytest.mark.parametrize("norm_type", [2, 1, torch.inf])
def test_gradient_clipping(norm_type):
    def clip(params):
        for param in params:
            param.grad = param * 3
        total = nn.utils.clip_grad_norm_(params, 1.0, norm_type, foreach=True)
        nn.utils.clip_grad_value_(params, 0.05, foreach=True)
        return total, [param.grad for param in params]

    assert_matches_cpu(clip, [randn(*shape) for shape in SHAPES], grad=False)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_overflows_and_grows(fused):
    def train(device):
        params = make_params(device)
        optimizer = optim.Adam(params, lr=0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2), []
        for factor in [1.0, torch.inf, 1.0, 1.0, torch.nan, 1.0]:
            optimizer.zero_grad()
            scaler.scale(params[0].square().sum() + params[1].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return params, scales

    with no_fallback():
        assert_close(train("xla"), train("cpu"))


def test_the_scale_stays_finite():
    state = torch.tensor(3e38), torch.tensor(0, dtype=torch.int32), torch.tensor(0.0)
    assert_matches_cpu(torch._amp_update_scale_, *state, 2.0, 0.5, 1, grad=False)


def test_lists_of_unequal_length():
    x = [torch.ones(2, device="xla")]
    with pytest.raises(RuntimeError, match="there are 2 parameters, but list 1 has 1"):
        torch._fused_adagrad_(x + x, x, x, x, lr=0.1, lr_decay=0, weight_decay=0, eps=0, maximize=False)
