"""The demo, and where it finds its data. Nothing here downloads."""

import socket
import subprocess
import sys

import mnist_data
import pytest
import torch
import torchvision.datasets
import train_mnist
from support.example_runs import accuracy, assert_stayed_on_the_device, run, stripes, write_idx


def assert_trained(output):
    assert accuracy(output) >= 85, output
    assert_stayed_on_the_device(output, most_compiles=6)


@pytest.mark.examples
@pytest.mark.skipif(not mnist_data.DEBIAN_FOLDER.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_one_epoch_of_fashion_mnist():
    """In a process of its own, so that no program is compiled already."""
    output = subprocess.check_output([sys.executable, train_mnist.__file__], text=True, timeout=600)
    assert str(mnist_data.DEBIAN_FOLDER) in output and "Compiles: 0" not in output
    assert_trained(output)


@pytest.fixture
def mock_download(monkeypatch, tmp_path):
    """Hides Debian's copy, and returns a function that sets what torchvision's download does."""
    monkeypatch.setattr(mnist_data, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda seconds: None)
    return lambda replacement: monkeypatch.setattr(torchvision.datasets, "FashionMNIST", replacement)


@pytest.mark.examples
@pytest.mark.backends("executor", "xla")
def test_trains_on_digits_when_the_download_fails(mock_download):
    def fail(root, download):
        raise RuntimeError("no network")

    mock_download(fail)
    output = run(train_mnist)
    assert "no network" in output and "scikit-learn's digits" in output
    assert_trained(output)


@pytest.mark.examples
@pytest.mark.backends("executor", "xla")
def test_quick_mode_trains_on_part_of_a_given_folder(tmp_path, capsys):
    for split, labels in ("train", [0, 1] * 3000), ("t10k", [0, 1] * 300):
        write_idx(tmp_path, split, stripes(labels, colours=1), labels)
    assert_trained(run(train_mnist, tmp_path, "--quick"))
    assert "40/40" in capsys.readouterr().err


def write_idx_files(folder):
    """Two white images for training, plain, and one for testing, gzipped."""
    white = torch.full((2, 28, 28), 255, dtype=torch.uint8)
    write_idx(folder, "train", white, [7, 7])
    write_idx(folder, "t10k", white[:1], [7], zipped=True)


@pytest.mark.parametrize("is_given", [True, False])
def test_reads_a_given_folder_or_the_download(is_given, mock_download, tmp_path):
    write_idx_files(tmp_path)
    mock_download(None if is_given else lambda root, download: type("Dataset", (), {"raw_folder": tmp_path}))
    train_set, test_set = mnist_data.load(tmp_path if is_given else None)
    image, label = test_set[0]
    assert (len(train_set), len(test_set), image.shape, image.min(), label) == (2, 1, (1, 28, 28), 1, 7)


@pytest.mark.parametrize("kept_bytes", [None, 0, 10, 30])
@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "t10k-images-idx3-ubyte.gz"])
def test_a_missing_or_cut_file_is_named(name, kept_bytes, tmp_path):
    write_idx_files(tmp_path)
    file = tmp_path / name
    file.unlink() if kept_bytes is None else file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(SystemExit, match=f"Cannot read .*{name}"):
        mnist_data.load(tmp_path)
