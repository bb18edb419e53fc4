#!/usr/bin/env python3
"""Time the workloads on the xla device beside its peers, in one run.

    measure.py [WORKLOAD ...] [--peers eager,channels_last,inductor] [--torch-xla PYTHON]
    measure.py [WORKLOAD ...] --device cuda --rounds 1 --peers eager,channels_last,cuda_graphs

Every contender runs in a process of its own, in turns, so that a drifting
machine affects all alike, and starts from an empty compile cache. On the CPU each
step waits for its result. On a GPU, where the host runs ahead of the device, ten
steps are timed together and the last is waited for. `--torch-xla` names the
interpreter of an environment that holds upstream torch_xla, and adds it as a peer.
"""

import argparse
import importlib
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_STEPS = 4
MIN_SAMPLES = 8
MIN_SECONDS = 2.0
STEPS_TOGETHER = {"cpu": 1, "cuda": 10}
TOLERANCE = {"cpu": 5e-3, "cuda": 2e-2}  # a GPU uses TF32 and bfloat16
COMPILE_MODES = {"inductor": None, "cuda_graphs": "reduce-overhead"}


def load_workloads(file):
    sys.path.insert(0, str(Path(file).resolve().parent))
    return importlib.import_module(Path(file).stem).WORKLOADS


def make_timer(workloads_file, workload, contender, device):
    """A function that runs some steps and returns (seconds a step, seconds before its sync, result)."""
    import torch

    on_xla = contender in ("xla", "torch_xla")
    if on_xla:
        import torch_xla
    torch.backends.cudnn.benchmark = True

    def put(thing):
        if on_xla:
            return thing.to("xla")
        if contender == "channels_last" and (isinstance(thing, torch.nn.Module) or thing.dim() == 4):
            return thing.to(device, non_blocking=True, memory_format=torch.channels_last)
        return thing.to(device, non_blocking=True)

    def wrap(model):
        return torch.compile(model, mode=COMPILE_MODES[contender]) if contender in COMPILE_MODES else model

    torch.manual_seed(0)
    step = load_workloads(workloads_file)[workload](put, wrap)

    def timed(steps):
        start, tracing = time.perf_counter(), 0.0
        for index in range(steps):
            begun = time.perf_counter()
            if contender == "cuda_graphs":
                torch.compiler.cudagraph_mark_step_begin()
            result = step()
            tracing += time.perf_counter() - begun
            if on_xla:
                torch_xla.sync(wait=index == steps - 1)
        value = result.item()
        return (time.perf_counter() - start) / steps, tracing / steps, value

    return timed


def time_steady(timed, steps):
    steady = []
    while len(steady) < MIN_SAMPLES or steps * sum(s[0] for s in steady) < MIN_SECONDS:
        steady.append(timed(steps))
    return steady


def time_one(workloads_file, workload, contender, device):
    timed, steps = make_timer(workloads_file, workload, contender, device), STEPS_TOGETHER[device]
    warm = [timed(1) for _ in range(WARM_STEPS)]
    steady = time_steady(timed, steps)
    return {
        "warm_s": sum(s[0] for s in warm),
        "step_ms": 1e3 * statistics.median(s[0] for s in steady),
        "trace_ms": 1e3 * statistics.median(s[1] for s in steady),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "first_results": [s[2] for s in warm],
    }


def run_child(python, workloads_file, workload, contender, device):
    command = [
        python,
        __file__,
        workload,
        "--workloads",
        workloads_file,
        "--device",
        device,
        "--child",
        contender,
    ]
    with tempfile.TemporaryDirectory() as empty:
        env = dict(
            os.environ, PJRT_DEVICE=device.upper(), TPU_SKIP_MDS_QUERY="1", TORCHINDUCTOR_CACHE_DIR=empty
        )
        if contender == "xla":
            env["XLA_PERSISTENT_CACHE_PATH"] = empty
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{workload} failed on {contender}")
    return json.loads(done.stdout.splitlines()[-1])


def agree(ours, reference, tolerance):
    """The results start alike and move alike: one step changes a loss too little to show that it trained."""
    moved, expected = ours[-1] - ours[0], reference[-1] - reference[0]
    moves_alike = abs(moved - expected) <= 0.3 * abs(expected) + 0.1 * tolerance * abs(reference[0])
    return math.isclose(ours[0], reference[0], rel_tol=tolerance) and moves_alike


def compare(workloads_file, workload, contenders, rounds, device="cpu"):
    """Each contender's fastest round. The first is the subject; its results must match the second's."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, python in contenders.items():
            runs[name].append(run_child(python, workloads_file, workload, name, device))
    figures = {name: min(rs, key=lambda r: r["step_ms"]) for name, rs in runs.items()}
    ours, reference = (f["first_results"] for f in list(figures.values())[:2])
    if not agree(ours, reference, TOLERANCE[device]):
        sys.exit(f"{workload}: the first steps gave {ours}, and {reference} on the peer")
    return figures


def print_figures(workload, figures):
    subject = next(iter(figures.values()))["step_ms"]
    for name, f in figures.items():
        print(
            f"{workload:20}{name:15}step {f['step_ms']:8.1f} ms  "
            f"subject/this {subject / f['step_ms']:5.2f}  "
            f"before sync {f['trace_ms']:8.1f} ms  warm-up {f['warm_s']:5.1f} s  "
            f"host peak {f['peak_mib']:6.0f} MiB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--workloads", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--device", choices=STEPS_TOGETHER, default="cpu")
    parser.add_argument("--subject", default="xla")
    parser.add_argument("--peers", default="eager,channels_last")
    parser.add_argument("--torch-xla", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(time_one(args.workloads, args.names[0], args.child, args.device)))
        return
    contenders = dict.fromkeys([args.subject, *args.peers.split(",")], sys.executable)
    if args.torch_xla:
        contenders["torch_xla"] = args.torch_xla
    for workload in args.names or load_workloads(args.workloads):
        print_figures(workload, compare(args.workloads, workload, contenders, args.rounds, args.device))


if __name__ == "__main__":
    main()
