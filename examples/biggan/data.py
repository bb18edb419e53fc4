"""Labelled images in [-1, 1], in an order that depends only on the step, so that a run can resume."""

import itertools
import sys

import image_data
import mnist_data
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms


def fashion_mnist(folder, size):
    """The training set and its number of classes."""
    images, labels = mnist_data.load(folder)[0].tensors
    if images.shape[2:] != (size, size):
        sys.exit(f"The images are {images.shape[2]}x{images.shape[3]}, and must be {size}x{size}")
    return TensorDataset(images * 2 - 1, labels), int(labels.max()) + 1


def image_folder(folder, size):
    if folder is None:
        sys.exit("Give the folder of ImageNet's training set, or any other with a subfolder for each class")
    steps = transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()
    transform = transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)])
    try:
        dataset = image_data.LabelledPictures(folder, transform, loader=image_data.decode)
    except OSError as error:
        sys.exit(f"Cannot read {folder} as a folder with a subfolder of images for each class: {error}")
    return dataset, len(dataset.classes)


def loader(dataset, size, numbers, workers):
    """The batches with these numbers, from an endless series in which each epoch is shuffled anew."""
    per_epoch = len(dataset) // size
    if not per_epoch:
        sys.exit(f"A step needs {size} images, but there are only {len(dataset)}. Lower --batch.")

    def indices():
        for epoch, group in itertools.groupby(numbers, lambda number: number // per_epoch):
            order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(epoch))
            yield from (order[number % per_epoch * size :][:size].tolist() for number in group)

    return DataLoader(dataset, batch_sampler=indices(), num_workers=workers)
