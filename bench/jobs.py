#!/usr/bin/env python3
"""Time whole jobs whose shapes keep changing, as users' do, beside PyTorch eager in one run.

    jobs.py [JOB ...] [--dtype bfloat16] [--rounds 2]

measure.py times one step of one shape, after its compile. Here nothing is left out. A job runs twice in a
fresh process with an empty compile cache: `first` includes every compile, and `next` gets new inputs of
new lengths. Loading the model is not timed. The results must agree with eager's.
With LAZULI_CPU_KERNELS=0 the steps go through XLA, as on an accelerator, and the count of compiles matters.
"""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

TOLERANCE = {"float32": 2e-3, "bfloat16": 8e-2}


def load_jobs(file):
    sys.path.insert(0, str(Path(file).resolve().parent))
    return importlib.import_module(Path(file).stem).JOBS


def time_one(jobs_file, job, device, dtype):
    if device == "xla":
        import torch_xla.debug.metrics as met
    torch.manual_seed(0)
    run, figures = load_jobs(jobs_file)[job](device, getattr(torch, dtype)), {"results": []}
    for turn, name in enumerate(("first", "next")):
        start = time.perf_counter()
        figures["results"] += run(torch.Generator().manual_seed(turn), turn)
        figures[name] = time.perf_counter() - start
    figures["compiles"] = (met.metric_data("CompileTime") or [0])[0] if device == "xla" else 0
    return figures | {"peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def run_child(jobs_file, job, device, dtype):
    command = [sys.executable, __file__, job, "--jobs", jobs_file, "--dtype", dtype, "--child", device]
    with tempfile.TemporaryDirectory() as empty:
        done = subprocess.run(
            command, env=dict(os.environ, XLA_PERSISTENT_CACHE_PATH=empty), capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{job} failed on {device}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(jobs_file, job, dtype="float32", rounds=1):
    """Prints a row, and returns our best figures and eager's."""
    runs = [[run_child(jobs_file, job, device, dtype) for device in ("xla", "cpu")] for _ in range(rounds)]
    ours, eager = ({key: min(r[k][key] for r in runs) for key in runs[0][k]} for k in (0, 1))
    if not torch.allclose(
        torch.tensor(ours["results"]), torch.tensor(eager["results"]), rtol=TOLERANCE[dtype]
    ):
        sys.exit(f"{job}: the results are {ours['results']}, and eager's are {eager['results']}")
    times = "  ".join(
        f"{k} {ours[k]:6.2f} s / {eager[k]:5.2f} = {ours[k] / eager[k]:5.2f}" for k in ("first", "next")
    )
    print(
        f"{job:12}{dtype:10}{times}  {ours['compiles']:4} compiles  "
        f"peak {ours['peak_mib']:5.0f} / {eager['peak_mib']:5.0f} MiB",
        flush=True,
    )
    return ours, eager


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="JOB")
    parser.add_argument(
        "--jobs", default=str(Path(__file__).with_name("workloads_jobs.py")), help="a file with JOBS"
    )
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.child:
        print(json.dumps(time_one(args.jobs, args.names[0], args.child, args.dtype)))
        return
    jobs = load_jobs(args.jobs)
    if unknown := [name for name in args.names if name not in jobs]:
        parser.error(f"{unknown[0]} is not one of {', '.join(jobs)}")
    for job in args.names or jobs:
        compare(args.jobs, job, args.dtype, args.rounds)


if __name__ == "__main__":
    main()
