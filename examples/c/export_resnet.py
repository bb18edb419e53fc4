"""Export a ResNet-18 that was trained on ImageNet, for run_resnet.c."""

import argparse
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torchvision.models import resnet18

from torch_xla.stablehlo import save_torch_model_as_stablehlo

REPOSITORY = "timm/resnet18.a1_in1k"  # Its tensors have the names that torchvision's have.


class Classifier(torch.nn.Module):
    """From a picture's bytes to a chance for each class, so that the C program has no arithmetic to do."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, pixels):
        picture = (pixels / 255 - self.mean) / self.deviation
        return self.network(picture.permute(2, 0, 1)[None])[0].softmax(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save the export")
    parser.add_argument("--weights", type=Path, help=f"a safetensors file to use in place of {REPOSITORY}")
    args = parser.parse_args()

    network = resnet18()
    try:
        safetensors.torch.load_model(
            network, args.weights or hf_hub_download(REPOSITORY, "model.safetensors")
        )
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        parser.exit(1, f"Cannot load {args.weights or REPOSITORY}: {str(error)[:300]}\n")
    pixels = torch.zeros(224, 224, 3, dtype=torch.uint8)
    save_torch_model_as_stablehlo(Classifier(network).eval(), (pixels,), args.folder)


if __name__ == "__main__":
    main()
