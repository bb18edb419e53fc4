#!/usr/bin/env python3
"""Time a stack of linear layers for each way to quantize them, beside float32's time.

quantized.py [FORM ...] [--rows 1,8,64,512] [--width 2048] [--dtype bfloat16] [--device cpu]
"""

import argparse
import copy
import time

import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import torch_xla
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear

GROUP = 32


def with_torchao(config):
    def make(width, dtype):
        model = nn.Sequential(nn.Linear(width, width, bias=False, dtype=dtype))
        ao.quantize_(model, config)
        return model

    return make


def with_torch_xla(**options):
    def make(width, dtype):
        layer = XlaQuantizedLinear(width, width, is_symmetric=True, **options)
        layer.weight.random_(-127, 128)
        layer.weight_scaler.fill_(1 / 73 / width**0.5)
        return layer.to(dtype)

    return make


class Int4Tiles(nn.Module):
    def __init__(self, width, dtype):
        super().__init__()
        codes = torch.randint(256, (width, width // 2), dtype=torch.uint8)
        self.packed = nn.Buffer(torch._convert_weight_to_int4pack(codes.to("xla"), 8).cpu())
        self.factors = nn.Buffer(torch.randn(width // GROUP, width, 2, dtype=dtype) / 5 / width**0.5)

    def forward(self, x):
        return torch._weight_int4pack_mm(x, self.packed, GROUP, self.factors)


FORMS = {
    "int8": with_torchao(ao.Int8WeightOnlyConfig()),
    "int4_in_bytes": with_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP))),
    "int4_packed": with_torchao(PrototypeInt4WeightOnlyConfig(GROUP)),
    "int4_tiles": Int4Tiles,
    "int8_activations": with_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
    "xla_blocks": with_torch_xla(block_size=GROUP),
    "xla_activations": with_torch_xla(quantize_activation=True),
}


def best_ms(model, x, device):
    times = []
    while len(times) < 3 or sum(times) < 0.1:
        start = time.perf_counter()
        model(x.to(device)).cpu()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def time_form(layer, dtype, args):
    """For each count of rows. Many rows get fewer layers, and their time is scaled up."""
    layers = [copy.deepcopy(layer).to(args.device) for _ in range(args.layers)]
    torch_xla.sync(wait=True)
    times = []
    for rows in args.rows:
        count = max(1, min(args.layers, 64 * args.layers // rows))
        x = torch.randn(rows, args.width, dtype=dtype)
        times.append(best_ms(nn.Sequential(*layers[:count]), x, args.device) * args.layers / count)
    return times


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forms", nargs="*", metavar="FORM")
    parser.add_argument(
        "--rows", type=lambda text: [int(n) for n in text.split(",")], default=[1, 8, 64, 512]
    )
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--device", choices=("xla", "cpu"), default="xla")
    args = parser.parse_args()
    if unknown := [name for name in args.forms if name not in FORMS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(FORMS)}")
    if min(*args.rows, args.layers, args.width) < 1 or args.width % 128:
        parser.error("counts must be positive, and 128 must divide the width")
    dtype = getattr(torch, args.dtype)
    plain = time_form(nn.Linear(args.width, args.width, bias=False), torch.float32, args)
    print(f"{'rows':18}" + "".join(f"{rows:9}{'':10}" for rows in args.rows))
    print(f"{'float32':18}" + "".join(f"{ms:9.1f} ms{'':7}" for ms in plain))
    for name in args.forms or [name for name in FORMS if args.device == "xla" or name != "int4_tiles"]:
        times = time_form(FORMS[name](args.width, dtype), dtype, args)
        cells = (f"{ms:9.1f} ms {ms / base:5.2f} " for ms, base in zip(times, plain, strict=True))
        print(f"{name:18}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
