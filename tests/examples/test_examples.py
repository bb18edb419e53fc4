"""The examples' quick modes, beside plain PyTorch. Only the tests marked slow download."""

import functools
import hashlib
import pickle
import re

import classify
import image_data
import pytest
import stylize
import torch
import train_alexnet
import train_dcgan
import train_efficientnet
import train_resnet18
import train_resnet50
import train_style
import weights
from safetensors.torch import save_file
from support.example_runs import (
    assert_stayed_on_the_device,
    losses,
    run,
    same_random_numbers,
    stripes,
    write_class_folders,
    write_idx,
)
from support.jobs import run_script
from torchvision.datasets import CIFAR10
from torchvision.models import EfficientNet, resnet18, resnet50
from torchvision.models.efficientnet import MBConvConfig
from torchvision.utils import save_image


@pytest.fixture(autouse=True)
def _write_under_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    return write_class_folders(tmp_path / "images")


def assert_trains_as_on_the_cpu(example, *arguments, most_compiles=3):
    """The first loss differs by rounding. Training magnifies that, so the last is given more room."""
    outputs = []
    for device in "cpu", "xla":
        with same_random_numbers():
            outputs.append(run(example, *arguments, "--quick", "--device", device))
    expected, actual = map(losses, outputs)
    for name, (first, last) in expected.items():
        assert actual[name][0] == pytest.approx(first, rel=2e-3), name
        assert actual[name][1] == pytest.approx(last, abs=max(abs(first - last) / 5, first / 20)), name
    assert_stayed_on_the_device(outputs[1], most_compiles)
    return outputs[1]


def read_pixels(path):
    return (image_data.to_floats(image_data.read(path)) * 255).round()


def assert_fell(output, name="Loss"):
    first, last = losses(output)[name]
    assert last < 0.9 * first, output


@pytest.mark.examples
def test_alexnet_on_one_device(tmp_path):
    for split in "train", "t10k":
        write_idx(tmp_path, split, stripes([0, 1] * 8, colours=1), [0, 1] * 8)
    assert_trains_as_on_the_cpu(train_alexnet, tmp_path, "--steps", 5, "--batch-size", 8)


@pytest.mark.examples
def test_alexnet_on_two_devices_learns_what_only_the_other_saw(tmp_path):
    """Each rank trains on one class and is tested on both, and the test set does not divide evenly."""
    for split, labels in ("train", [0, 1] * 16), ("t10k", [0, 0, 1, 1] * 3 + [0]):
        write_idx(tmp_path, split, stripes(labels, colours=1), labels)
    job = run_script(train_alexnet.__file__, tmp_path, "--quick", "--ranks", 2)
    assert job.returncode == 0, job.stderr[-6000:]
    assert job.stdout.count("Test accuracy: 100.00% of 13 images") == 1, job.stdout
    assert_stayed_on_the_device(job.stdout, most_compiles=8)


def write_cifar10(folder, monkeypatch):
    """Files in CIFAR-10's format, whose checksums torchvision is told to expect."""

    def write(name, content):
        data = pickle.dumps(content)
        (folder / CIFAR10.base_folder / name).write_bytes(data)
        return hashlib.md5(data).hexdigest()

    (folder / CIFAR10.base_folder).mkdir()
    labels = [0, 1] * 8
    batch = {"data": stripes(labels, side=32).flatten(1).numpy(), "labels": labels}
    for split in "train_list", "test_list":
        files = [[name, write(name, batch)] for name, _ in getattr(CIFAR10, split)]
        monkeypatch.setattr(CIFAR10, split, files)
    monkeypatch.setitem(CIFAR10.meta, "md5", write("batches.meta", {"label_names": ["across", "upright"]}))


@pytest.mark.examples
def test_resnet18_on_cifar10(tmp_path, monkeypatch):
    write_cifar10(tmp_path, monkeypatch)
    assert_fell(assert_trains_as_on_the_cpu(train_resnet18, tmp_path))


@pytest.mark.examples
def test_resnet50_on_a_folder(folder):
    assert_fell(assert_trains_as_on_the_cpu(train_resnet50, folder, "--size", 32, "--save", "trained.pt"))
    saved = weights.load(resnet50(num_classes=2), "trained.pt")
    assert saved.bn1.num_batches_tracked == 10 and saved.layer1[0].bn3.weight.any()


@pytest.mark.examples
@pytest.mark.backends("executor", "xla")
def test_efficientnet_with_a_new_cutmix_box_at_each_step(folder, monkeypatch, backend):
    """Three of B0's sixteen blocks, since compiling all of them is slow."""
    stages = [MBConvConfig(1, 3, 1, 32, 16, 1), MBConvConfig(6, 5, 2, 16, 24, 2)]
    monkeypatch.setattr(train_efficientnet, "efficientnet_b0", functools.partial(EfficientNet, stages, 0.2))
    arguments = folder, "--size", 32, "--crop", 1, "--steps", 40, "--lr", 0.003, "--workers", 1
    most = 4 if backend == "xla" else 41  # The executor prepares a program for each size of box.
    assert_fell(assert_trains_as_on_the_cpu(train_efficientnet, *arguments, most_compiles=most))


@pytest.mark.slow
@pytest.mark.backends("xla")
def test_all_of_efficientnet_b0(folder):
    assert_trains_as_on_the_cpu(train_efficientnet, folder, most_compiles=4)


@pytest.mark.examples
@pytest.mark.backends("executor", "xla")
def test_dcgan(folder):
    assert_fell(assert_trains_as_on_the_cpu(train_dcgan, folder), "Discriminator")
    grid = read_pixels("dcgan.png")
    assert grid.shape == (3, 4 * 34 + 2, 12 * 34 + 2)
    assert not torch.equal(grid[:, 2:34, 2:34], grid[:, 2:34, 36:68])


@pytest.mark.examples
@pytest.mark.backends("executor", "xla")
def test_style_transfer(folder):
    torch.save(resnet18().state_dict(), "judge.pt")
    save_image(torch.rand(3, 1, 1) * torch.rand(30, 41), "style.png")
    output = assert_trains_as_on_the_cpu(train_style, "style.png", folder, "--weights", "judge.pt")
    assert_fell(output, "Style")

    for device in "cpu", "xla":
        output = run(stylize, "style.pt", "style.png", f"{device}.png", "--quick", "--device", device)
    assert_stayed_on_the_device(output, most_compiles=1)
    painted = read_pixels("xla.png")
    assert painted.shape == (3, 32, 43) and painted.std() > 1
    torch.testing.assert_close(painted, read_pixels("cpu.png"), rtol=0, atol=1)


def assert_classifies_as_on_the_cpu(*arguments):
    expected, actual = (run(classify, *arguments, "--device", device) for device in ("cpu", "xla"))
    expected_guesses, guesses = (re.findall(r"[:,] ([^:,]+) ([\d.]+)%", out) for out in (expected, actual))
    assert len(guesses) == 6, actual
    for (name, chance), (expected_name, expected_chance) in zip(guesses, expected_guesses, strict=True):
        assert name == expected_name and float(chance) == pytest.approx(float(expected_chance), abs=0.15)
    assert_stayed_on_the_device(actual, most_compiles=1)
    return actual


@pytest.mark.examples
@pytest.mark.backends("executor", "xla")
def test_classify_with_weights_from_a_file(folder):
    model = resnet50(zero_init_residual=True)
    model.fc.weight.data *= 100  # Spreads the chances, so that rounding cannot reorder them.
    save_file(model.state_dict(), "model.safetensors")
    assert_classifies_as_on_the_cpu(folder, "--quick", "--weights", "model.safetensors")


@pytest.mark.slow
def test_classify_with_the_published_weights():
    assert "china.jpg: palace" in assert_classifies_as_on_the_cpu()
