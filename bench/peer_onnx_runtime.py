#!/usr/bin/env python3
"""Time inference beside ONNX Runtime, which runs an export of the same module on as many threads.

    peer_onnx_runtime.py [resnet50] [minilm] [--only lazuli] [--compile]

A call takes its inputs from the host and leaves its result there. Each side's result must be eager's.
Needs the `bench` group, unless Lazuli runs alone.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

# ONNX Runtime reads its variable as it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from torch import nn

TARGET = 0.9
WARM_UP_CALLS = 3


def resnet50(args):
    from torchvision.models import resnet50

    return resnet50(), (torch.randn(args.batch, 3, 224, 224),)


class Encoder(nn.Module):
    def __init__(self, name):
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


def minilm(args):
    lengths = torch.linspace(args.length, (args.length + 1) // 2, args.batch).long()
    mask = (torch.arange(args.length) < lengths[:, None]).long()
    tokens = torch.randint(1000, 20000, mask.shape) * mask
    return Encoder("sentence-transformers/all-MiniLM-L6-v2"), (tokens, mask)


MODELS = {f.__name__: f for f in (resnet50, minilm)}


def on_onnx_runtime(model, inputs, args):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, inputs, path, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def on_lazuli(model, inputs, args):
    import torch_xla  # noqa: F401

    forward = torch.compile(model.to("xla")) if args.compile else model.to("xla")
    return lambda: forward(*(x.to("xla") for x in inputs)).cpu()


# Lazuli is last, since it moves the module.
SIDES = {"onnxruntime": on_onnx_runtime, "lazuli": on_lazuli}


def median_ms(call, count):
    times = []
    for _ in range(WARM_UP_CALLS + count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UP_CALLS:])


@torch.no_grad()
def compare(name, args):
    torch.manual_seed(0)
    model, inputs = MODELS[name](args)
    expected, times = model.eval()(*inputs), {}
    for side in [args.only] if args.only else SIDES:
        call = SIDES[side](model, inputs, args)
        if not (error := (call() - expected).norm() / expected.norm()) < 1e-4:
            sys.exit(f"{name}: the result of {side} differs from eager's by {error:.1e} of its norm")
        times[side] = median_ms(call, args.calls)
        del call  # A session's threads spin for a while after it has run.
    row = "  ".join(f"{side} {ms:7.2f} ms" for side, ms in reversed(times.items()))
    ratio = "" if args.only else f"  ratio {times['lazuli'] / times['onnxruntime']:.2f} (target {TARGET})"
    print(f"{name:10}{row}{ratio}", flush=True)


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--only", choices=SIDES)
    parser.add_argument("--compile", action="store_true", help="run Lazuli under torch.compile")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="tokens in the longest text")
    parser.add_argument("--calls", type=int, default=10)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args(words)
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(MODELS)}")
    if min(args.batch, args.length, args.calls, args.threads) < 1:
        parser.error("counts must be positive")
    return args


def main():
    args = parse_arguments()
    os.environ["PJRT_NPROC"] = str(args.threads)
    for name in args.names or MODELS:
        compare(name, args)


if __name__ == "__main__":
    main()
