"""Export a sentence encoder that takes any number of sentences, of any length, for embed_tokens.c."""

import argparse
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModel

from torch_xla.stablehlo import save_as_stablehlo


class Embedder(torch.nn.Module):
    """From padded tokens, and a mask of the real ones, to a unit vector for each sentence."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens, mask):
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


def export(encoder, folder):
    sizes = {0: Dim("batch", min=1), 1: Dim("length", min=1, max=encoder.config.max_position_embeddings - 1)}
    examples = torch.ones(2, 8, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    save_as_stablehlo(
        torch.export.export(Embedder(encoder).eval(), examples, dynamic_shapes=(sizes, sizes)), folder
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save the export")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    export(AutoModel.from_pretrained(args.model), args.folder)


if __name__ == "__main__":
    main()
