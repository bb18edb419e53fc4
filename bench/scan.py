"""What XLA takes to compile a decoder's first steps, by its depth, with `scan_layers` and unrolled.

python bench/scan.py [--layers 4 48] [--optimizers none sgd adamw] [--unrolled]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

STEPS, STEADY_STEPS = 3, 5


def measure(depth, optimizer_name, is_unrolled):
    import torch
    from torch import nn
    from workloads import DecoderBlock

    import torch_xla
    import torch_xla.debug.metrics as met
    from torch_xla.experimental.scan_layers import scan_layers

    embed, head = nn.Embedding(2048, 128), nn.Linear(128, 2048)
    layers = nn.Sequential(*(DecoderBlock(128, 4) for _ in range(depth)))
    model = nn.ModuleList([embed, layers, head]).to("xla")
    make = {"none": None, "sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer_name]
    optimizer = make and make(model.parameters(), lr=1e-4)
    tokens, times = torch.randint(2048, (4, 64)).to("xla"), []
    for _ in range(STEPS + STEADY_STEPS):
        start = time.perf_counter()
        model.zero_grad()
        hidden = layers(embed(tokens)) if is_unrolled else scan_layers(layers, embed(tokens))
        nn.functional.cross_entropy(head(hidden).flatten(0, 1), tokens.flatten()).backward()
        if optimizer:
            optimizer.step()
        torch_xla.sync(wait=True)
        times.append(time.perf_counter() - start)
    programs, nanoseconds, _ = met.metric_data("CompileTime")
    return {"programs": programs, "compile": nanoseconds / 1e9, "step": statistics.median(times[STEPS:])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 48])
    parser.add_argument("--optimizers", nargs="+", default=["none", "sgd", "adamw"])
    parser.add_argument("--unrolled", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.layers[0], args.optimizers[0], args.unrolled)))
        return
    environment = {**os.environ, "LAZULI_CPU_KERNELS": "0", "LAZULI_DISK_CACHE_MIB": "0"}
    print("optimizer  layers  programs  compile s  of the first  step ms")
    for optimizer in args.optimizers:
        first = None
        for depth in args.layers:
            command = [sys.executable, __file__, "--child", f"--layers={depth}", f"--optimizers={optimizer}"]
            row = json.loads(
                subprocess.check_output(command + ["--unrolled"] * args.unrolled, env=environment)
            )
            first = first or row["compile"]
            print(
                f"{optimizer:9}  {depth:6}  {row['programs']:8}  {row['compile']:9.2f}  "
                f"{row['compile'] / first:12.2f}  {row['step'] * 1e3:7.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
