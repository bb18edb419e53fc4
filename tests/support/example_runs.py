"""Running an example as its user does, on small files that are written here."""

import contextlib
import gzip
import io
import re
import struct
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torchvision.utils import save_image

import torch_xla.debug.metrics as met


def stripes(labels, colours=3, side=28):
    """Bytes of noisy images, whose stripes lie across for class 0 and upright for class 1."""
    across = (torch.arange(side) // 4 % 2).expand(side, side).T * 160
    noise = torch.randint(96, (len(labels), colours, side, side), generator=torch.Generator().manual_seed(0))
    return (torch.stack([across, across.T])[labels, None] + noise).byte()


def write_idx(folder, split, images, labels, zipped=False):
    suffix, encode = (".gz", gzip.compress) if zipped else ("", bytes)
    pixels = struct.pack(">4I", 0x803, len(labels), 28, 28) + images.numpy().tobytes()
    (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(encode(pixels))
    classes = struct.pack(">2I", 0x801, len(labels)) + bytes(labels)
    (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(encode(classes))


def write_class_folders(folder, count=16):
    labels = [index % 2 for index in range(count)]
    for split in "train", "val":
        for index, (image, label) in enumerate(zip(stripes(labels), labels, strict=True)):
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            save_image(image / 255, folder / split / str(label) / f"{index}.png")
    return folder


def run(example, *arguments):
    """What it prints. It runs in this process, which saves importing torch again."""
    met.clear_all()
    with (
        mock.patch.object(sys, "argv", [example.__file__, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        example.main()
    return output.getvalue()


@contextlib.contextmanager
def same_random_numbers():
    """Devices have their own streams, so these draws come from one on the host that no loader uses."""
    stream = torch.Generator().manual_seed(0)
    bernoulli_ = torch.Tensor.bernoulli_

    def uploaded(draw):
        return lambda *sizes, device=None, generator=stream: draw(*sizes, generator=generator).to(device)

    def flip_coins(tensor, p):
        return tensor.copy_(bernoulli_(torch.empty(tensor.shape), p, generator=stream))

    def dropout(tensor, p, training, inplace):
        return tensor * flip_coins(torch.empty_like(tensor), 1 - p) / (1 - p) if training else tensor

    with (
        mock.patch.multiple(torch, randn=uploaded(torch.randn), randperm=uploaded(torch.randperm)),
        mock.patch.object(torch.Tensor, "bernoulli_", flip_coins),
        mock.patch.object(F, "dropout", dropout),
    ):
        yield


def losses(output):
    """For each name, the loss at first and at the end."""
    found = re.findall(r"^(\w+): (\S+) at first, (\S+) at the end$", output, re.MULTILINE)
    assert found, output
    return {name: (float(first), float(last)) for name, first, last in found}


def accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])


def assert_stayed_on_the_device(output, most_compiles):
    assert int(re.search(r"Compiles: (\d+)", output)[1]) <= most_compiles, output
    assert "Fallbacks: none" in output, output
