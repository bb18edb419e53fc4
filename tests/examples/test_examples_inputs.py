"""How the examples share out their data, and what they say about data that is missing or bad."""

import shutil
import socket
from argparse import Namespace

import classify
import image_data
import loaders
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
import write_fashion_mnist
from support.example_runs import run, stripes, write_class_folders, write_idx
from torch import nn

import torch_xla.runtime as xr

pytestmark = pytest.mark.backends("executor")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda seconds: None)


def settings(**changes):
    usual = {"device": "xla", "batch_size": 4, "workers": 0, "steps": None, "epochs": 1, "quick": False}
    return Namespace(**usual | changes)


def test_ranks_take_as_many_full_batches_and_test_each_image_once(monkeypatch):
    monkeypatch.setattr(xr, "world_size", lambda: 3)
    trained, tested = [], []
    for rank in range(3):
        monkeypatch.setattr(xr, "global_ordinal", lambda rank=rank: rank)
        batches = [batch.tolist() for batch in loaders.for_training(range(26), settings(epochs=2))]
        assert [len(batch) for batch in batches] == [4] * 4
        trained += {index for batch in batches for index in batch}
        tested += torch.cat(list(loaders.for_testing(range(26), settings()))).tolist()
    assert sorted(trained) == sorted(tested) == list(range(26))
    with pytest.raises(SystemExit, match="2 training images are too few for 3 ranks"):
        loaders.for_training(range(2), settings())


def test_fashion_mnist_is_written_as_a_folder_that_the_examples_read(tmp_path):
    images = stripes([0, 1, 1], colours=1)
    for split in "train", "t10k":
        write_idx(tmp_path, split, images, [7, 3, 3])
    run(write_fashion_mnist, "out", "--source", tmp_path, "--most", 2)
    train_set, test_set = train_resnet18.load(tmp_path / "out", size=32)
    assert (train_set.classes, len(train_set), test_set[0][0].shape) == (["3", "7"], 2, (3, 32, 32))
    written = image_data.to_floats(image_data.read("out/val/7/0.png"))
    torch.testing.assert_close(written, images[0].expand(3, -1, -1) / 255)
    torch.testing.assert_close(train_dcgan.load(tmp_path, size=32), images / 255)


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (train_alexnet, ["absent"], "Cannot read absent/train-images"),
        (train_resnet18, ["absent"], "Cannot load CIFAR-10 from absent"),
        (train_resnet50, ["absent"], "absent must hold train/CLASS/IMAGE"),
        (train_efficientnet, ["."], "must hold train/CLASS/IMAGE"),
        (train_dcgan, ["."], "Found no images at"),
        (train_style, ["absent.png", "."], "Cannot read absent.png as an image"),
        (classify, ["absent.png"], "Found no images at absent.png"),
        (stylize, ["style.pt", "absent.png", "out.png"], "Cannot read absent.png as an image"),
    ],
)
def test_missing_data_is_named(example, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(example, *arguments)


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (train_alexnet, ["--size", 28], "at least 63"),
        (train_alexnet, ["--steps", 0], "0 is less than 1"),
        (train_alexnet, ["--save", "absent/model.pt"], "not a file in an existing folder"),
        (train_resnet50, ["--crop", 2], "2 is not between 0 and 1"),
        (train_resnet50, ["--ranks", 2, "--device", "cpu"], "--ranks needs the xla device"),
        (train_dcgan, ["--size", 28], "a power of two"),
        (train_dcgan, ["--output", "samples"], "must end in .png or .jpg"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(example, arguments, message, capsys):
    with pytest.raises(SystemExit):
        run(example, "absent", *arguments)
    assert message in capsys.readouterr().err


def test_a_class_that_only_one_set_has_is_named(tmp_path):
    """Otherwise the two sets would number their classes differently."""
    shutil.rmtree(write_class_folders(tmp_path) / "val" / "0")
    with pytest.raises(SystemExit, match="only one of train and val has these classes: 0"):
        run(train_resnet50, tmp_path)


@pytest.mark.parametrize(("workers", "failure"), [(0, SystemExit), (1, OSError)])
def test_a_cut_image_is_named_when_a_loader_reaches_it(workers, failure, tmp_path):
    file = write_class_folders(tmp_path) / "train" / "1" / "3.png"
    file.write_bytes(file.read_bytes()[:100])
    pictures = image_data.Pictures([tmp_path], image_data.to_floats)
    with pytest.raises(failure, match=r"Cannot read .*3\.png as an image"):
        list(loaders.for_testing(pictures, settings(workers=workers)))


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"some text, and no weights", {"other": torch.ones(1)}, [1]])
def test_bad_weights_are_named(name, content, tmp_path):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content:
        torch.save(content, name)
    with pytest.raises(SystemExit, match=f"Cannot load {name} into Linear"):
        weights.load(nn.Linear(2, 2), name)


def test_a_failed_download_says_what_to_do_instead(monkeypatch):
    def fail(*arguments):
        raise OSError("no network")

    monkeypatch.setattr(weights, "hf_hub_download", fail)
    with pytest.raises(SystemExit, match="no network\nName a file with --weights"):
        run(classify)
    monkeypatch.setattr(train_resnet18.CIFAR10, "download", fail)
    with pytest.raises(SystemExit, match="no network\nName a folder that holds cifar-10-batches-py"):
        run(train_resnet18)
