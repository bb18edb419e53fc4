"""Train on each batch's harder images, slowly or with --mended, to see both under `lazuli profile`."""

import argparse
from pathlib import Path

import mnist_data
import options
import torch
import torch.nn.functional as F
from train_mnist import make_model

import torch_xla

BATCH_SIZE = 128


def mean_by_selecting(losses, is_hard):
    return losses[is_hard].mean()  # Its size depends on the values.


def mean_by_masking(losses, is_hard):
    return losses.where(is_hard, 0).sum() / is_hard.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds the four IDX files, gzipped or not")
    parser.add_argument("--steps", type=options.positive, default=200, help="default: %(default)s")
    parser.add_argument("--mended", action="store_true", help="select on the device, and read once")
    args = parser.parse_args()
    train_set, _ = mnist_data.load(args.folder)

    torch.manual_seed(0)
    model = make_model().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    mean_of_hard = mean_by_masking if args.mended else mean_by_selecting
    total = torch.tensor(0.0).to("xla") if args.mended else 0.0
    for rows in torch.randint(len(train_set), (args.steps, BATCH_SIZE)):
        images, labels = (part.to("xla") for part in train_set[rows])
        optimizer.zero_grad()
        losses = F.cross_entropy(model(images), labels, reduction="none")
        loss = mean_of_hard(losses, losses >= losses.mean())
        loss.backward()
        optimizer.step()
        total += loss.detach() if args.mended else loss.item()
        torch_xla.sync()
    print(f"Mean loss: {float(total) / args.steps:.4f}")


if __name__ == "__main__":
    main()
