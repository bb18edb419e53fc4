"""`torch_xla_py.xla_model.XlaModel`. The `check_` function runs in a child with two devices."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from support.devices import run_checks
from support.harness import no_fallback, randn
from torch import nn
from workloads import small_convnet

import torch_xla_py.utils as xu
import torch_xla_py.xla_model as xm

pytestmark = pytest.mark.backends("executor")


def test_fitting_a_line():
    def count_close(output, target):
        return F.mse_loss(output, target), ((output - target).abs() <= 1e-4).sum()

    def batches(count):
        return xu.FnDataGenerator(lambda x: 3.11 * x + 4.09, 128, torch.randn, count=count)

    model = xm.XlaModel(nn.Linear(1, 1), [randn(128, 1)], randn(128, 1), F.mse_loss, devices=["TPU:0"])
    optimizer, lines = torch.optim.SGD(model.parameters_list(), lr=0.1, momentum=0.5), []
    assert model.test(batches(2), count_close, 128, log_fn=None) < 5
    assert model.train(batches(100), optimizer, 128, 33, xm.get_log_fn(custom_log_fn=lines.append)) < 1e-8
    assert model.test(batches(10), count_close, 128, log_fn=None) == 100
    assert [line.partition(":")[0] for line in lines] == [f"Train step {step}" for step in (0, 33, 66, 99)]


def test_outputs_and_gradients_are_the_cpus():
    expected, images = small_convnet(), randn(4, 1, 28, 28)
    model = xm.XlaModel(expected, [images])
    for _ in range(2):  # The second gradient overwrites the first.
        outputs = model(images)
        assert outputs[0].is_cpu and not outputs[0].requires_grad
        outputs[0].requires_grad_().square().sum().backward()
        model.backward(outputs)
    assert all(parameter.grad is None for parameter in expected.parameters())
    result = expected(images)
    result.square().sum().backward()
    gradients = [parameter.grad.to_tensor() for parameter in model.parameters()[0]]
    wanted = [parameter.grad for parameter in expected.parameters()]
    torch.testing.assert_close((outputs[0], gradients), (result, wanted), atol=1e-4, rtol=1e-4)


def assert_trains_the_convnet(cores):
    """Batch normalization sees each core's batch alone, so the CPU takes them one at a time too."""
    expected = small_convnet()
    batches = [(randn(size, 1, 28, 28), torch.randint(10, (size,))) for size in [8] * 5 + [3, 8]]
    model = xm.XlaModel(expected, batches[0][:1], batches[0][1], F.cross_entropy, cores)
    optimizers = [
        torch.optim.SGD(found, 1, 0.5) for found in (model.parameters_list(), expected.parameters())
    ]
    for optimizer in optimizers:
        xm.update_optimizer_state(optimizer, "lr", lambda lr: lr / 100)
    with no_fallback():
        model.train(batches, optimizers[0], 8, log_fn=None)
    for start in range(0, 6 - cores, cores):
        optimizers[1].zero_grad()
        for images, labels in batches[start : start + cores]:
            (F.cross_entropy(expected(images), labels) / cores).backward()
        optimizers[1].step()
    for replica in xm.convert_to_tensors(model.parameters()):
        torch.testing.assert_close(replica, tuple(expected.parameters()), atol=1e-4, rtol=1e-4)
    correct = [
        (expected(images).argmax(1) == labels).float() for images, labels in batches[: 5 // cores * cores]
    ]
    accuracy = model.test(batches, xm.category_eval_fn(F.cross_entropy), 8, log_fn=None)
    assert accuracy == pytest.approx(100 * torch.cat(correct).mean().item())


def test_training_on_one_core():
    assert_trains_the_convnet(1)


def check_two_cores():
    assert_trains_the_convnet(2)
    expected, inputs = nn.Linear(3, 2), [[randn(4, 3)], [randn(4, 3)]]
    model = xm.XlaModel(copy.deepcopy(expected), inputs[0], num_cores=2, devices=[":1", ":0"])
    outputs = model(*inputs)
    assert [output.device.index for (output,) in outputs] == [1, 0]
    torch.testing.assert_close(xm.convert_to_tensors(outputs), tuple((expected(x),) for (x,) in inputs))
    outputs[0][0].grad = torch.ones_like(outputs[0][0])
    model.backward(outputs)
    assert [bias.grad.tolist() for _, bias in model.parameters()] == [[2, 2]] * 2


def test_two_cores():
    assert run_checks(sys.modules[__name__], 2, ["check_two_cores"]) == {"check_two_cores": ""}


def test_misuse_is_named():
    model = xm.XlaModel(nn.Linear(1, 1), [])
    for call, error, message in [
        (lambda: xm.XlaModel(nn.Linear(1, 1), [], num_cores=8), ValueError, "CPU_NUM_DEVICES"),
        (lambda: model.backward([]), RuntimeError, "a call of the model"),
        (lambda: model.train([], None, 1), RuntimeError, "loss_fn"),
        (
            lambda: xm.XlaModel(nn.Linear(1, 1), [], None, F.mse_loss).test([], None, 4),
            ValueError,
            "fewer than",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
