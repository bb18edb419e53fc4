"""Times pretrained models as exports, over their time in PyTorch on xla, and checks them on the CPU.

python bench/exports.py [MODEL ...] [--static] [--save FOLDER]
"""

import argparse
import copy
import functools
import statistics
import time
from pathlib import Path

import safetensors.torch
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from torch.export import Dim

from torch_xla.stablehlo import exported_program_to_stablehlo

BATCH, LENGTH = Dim("batch", min=1, max=256), Dim("length", min=1, max=511)


class Text(torch.nn.Module):
    def __init__(self, kind, name, **options):
        super().__init__()
        self.model, self.options = kind.from_pretrained(name), options

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask, **self.options)[0]


def sentences(batch, length):
    lengths = torch.randint((length + 1) // 2, length + 1, (batch, 1))
    return torch.randint(1000, 20000, (batch, length)), (torch.arange(length) < lengths).long()


def pictures(batch, height, width):
    return (torch.randn(batch, 3, height, width),)


def encoder():
    model = Text(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    return model, sentences, [{0: BATCH, 1: LENGTH}] * 2, [(8, 64), (1, 12), (32, 128)]


def decoder():
    model = Text(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", use_cache=False)
    return model, sentences, [{0: BATCH, 1: LENGTH}] * 2, [(2, 48), (1, 1), (4, 128)]


def resnet():
    model = torchvision.models.resnet18()
    safetensors.torch.load_model(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return model, pictures, [{0: BATCH, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}], [(4, 224, 224), (1, 97, 160)]


def perceptron():
    """So small that the call itself is most of its time."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    return model, lambda batch: (torch.randn(batch, 64),), [{0: BATCH}], [(8,)]


MODELS = {make.__name__: make for make in (encoder, decoder, resnet, perceptron)}


def run(function, inputs):
    return function(*(tensor.to("xla") for tensor in inputs)).cpu()


def median_times(functions, next_inputs, seconds, clock):
    """They take turns, so that noise meets both alike."""
    times, end = [[] for _ in functions], time.perf_counter() + seconds
    while len(times[0]) < 5 or time.perf_counter() < end:
        inputs = next_inputs()
        for function, own in list(zip(functions, times, strict=True))[:: 1 if len(times[0]) % 2 else -1]:
            start = clock()
            run(function, inputs)
            own.append(clock() - start)
    return map(statistics.median, times)


@torch.no_grad()
def compare(name, options):
    model, make_inputs, dims, sizes = MODELS[name]()
    on_device = copy.deepcopy(model.eval()).to("xla")
    traced = torch.export.export(
        model, make_inputs(*sizes[0]), dynamic_shapes=None if options.static else dims
    )
    module = exported_program_to_stablehlo(traced)
    if options.save:
        module.save(options.save / name)

    def report(label, next_inputs):
        inputs = next_inputs()
        torch.testing.assert_close(run(module, inputs), model(*inputs), rtol=1e-4, atol=1e-3)
        clock = time.process_time if options.cpu_time else time.perf_counter
        ours, plain = median_times((module, on_device), next_inputs, options.seconds, clock)
        print(f"{name:11}{label:16}{ours * 1e3:10.3f}{plain * 1e3:10.3f}{ours / plain:7.2f}", flush=True)

    for each in sizes[:1] if options.static else sizes:
        report(" x ".join(map(str, each)), functools.partial(make_inputs, *each))
    if not options.static and make_inputs is sentences:
        report("changing", lambda: sentences(*(int(torch.randint(1, most, ())) for most in (5, 100))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--static", action="store_true", help="export for fixed sizes")
    parser.add_argument("--save", type=Path, help="keep the exports in this folder")
    parser.add_argument("--seconds", type=float, default=3, help="for each line")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the processor's time, on a busy machine"
    )
    options = parser.parse_args()
    print(f"{'':11}{'sizes':16}{'export ms':>10}{'xla ms':>10}{'ratio':>7}")
    for name in options.models or MODELS:
        compare(name, options)


if __name__ == "__main__":
    main()
