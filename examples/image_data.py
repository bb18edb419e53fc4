"""Reads pictures: one, all those under a folder, or a folder for each class."""

import contextlib
import os
import sys

import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset, get_worker_info
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms import v2

EXTENSIONS = (*IMG_EXTENSIONS, ".avif", ".gif", ".jfif")

# ImageNet's, for each colour.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

to_floats = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
to_normalized = v2.Compose([to_floats, v2.Normalize(MEAN, STD)])


def centre(size):
    return v2.Compose([v2.Resize(size), v2.CenterCrop(size)])


def to_rgb(image):
    """With 8 bits a colour, and white where it is transparent."""
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
        raise ValueError("signed or 32-bit pixels have no fixed white. Save it with 8 or 16 unsigned bits")
    if image.mode.startswith("I"):  # Pillow scales 16-bit colour, but would clip 16-bit grey.
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode(path):
    """The picture upright and in RGB, or an OSError that names it."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
        with open(path, "rb") as file, Image.open(file) as image:
            image.load()
            # Bad EXIF data is no reason to lose good pixels. In place, they turn before it is rewritten.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise OSError(f"Cannot read {path} as an image: {error}") from None


def read(path):
    """As `decode`, but a bad picture ends the script."""
    try:
        return decode(path)
    except OSError as error:
        # A loader's worker that exits takes its message with it.
        failure = OSError if get_worker_info() else SystemExit
        raise failure(str(error)) from None


def is_hidden(name):
    return name.startswith(".") or name == "__MACOSX"


def is_picture(subpath):
    """Takes only what follows the dataset's folder, since that folder may itself be hidden."""
    return subpath.lower().endswith(EXTENSIONS) and not any(map(is_hidden, subpath.split(os.sep)))


class Pictures(Dataset):
    """The given files, and the pictures at any depth under the given folders. They have no labels."""

    def __init__(self, paths, transform):
        self.files, self.transform = [], transform
        for path in paths:
            under = (file for file in path.rglob("*") if is_picture(str(file.relative_to(path))))
            found = [path] if path.is_file() else sorted(file for file in under if not file.is_dir())
            if not found:
                sys.exit(f"Found no images at {path}")
            self.files += found

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(read(self.files[index]))


class LabelledPictures(ImageFolder):
    """A subfolder for each class, with hidden files and folders left out."""

    def __init__(self, folder, transform, loader=read):
        def is_valid_file(file):
            return is_picture(file.removeprefix(str(self.root)))

        super().__init__(folder, transform, loader=loader, is_valid_file=is_valid_file)

    def find_classes(self, directory):
        classes = [name for name in super().find_classes(directory)[0] if not is_hidden(name)]
        if not classes:
            raise FileNotFoundError(f"Found only hidden folders in {directory}")
        return classes, {name: index for index, name in enumerate(classes)}


def class_folders(folder, augment, resize):
    """The training set and the test set of a folder laid out as ImageNet is."""
    try:
        train_set = LabelledPictures(folder / "train", v2.Compose([augment, to_normalized]))
        test_set = LabelledPictures(folder / "val", v2.Compose([resize, to_normalized]))
    except OSError as error:
        sys.exit(f"{folder} must hold train/CLASS/IMAGE and val/CLASS/IMAGE: {error}")
    if odd := set(train_set.classes) ^ set(test_set.classes):
        sys.exit(f"In {folder}, only one of train and val has these classes: {', '.join(sorted(odd))}")
    return train_set, test_set


def like_imagenet(args):
    augment = v2.Compose([v2.RandomResizedCrop(args.size, scale=(args.crop, 1)), v2.RandomHorizontalFlip()])
    return class_folders(args.folder, augment, centre(args.size))
