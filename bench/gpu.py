"""Times all nine workloads on a GPU beside their peers, as `measure.py --device cuda` does, but in minutes.

Each contender has a process of its own and an empty compile cache. The processes of a group start and
compile together, which takes most of the time. They are then timed one by one, while the others wait.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import measure

EAGER = ("eager", "channels_last")
COMPILED = ("xla", "cuda_graphs")
FILES = [str(Path(__file__).with_name(name)) for name in ("workloads.py", "workloads_large.py")]


def peak_mib(contender):
    import torch

    if contender != "xla":
        return torch.cuda.max_memory_reserved() / 2**20
    import torch_xla.core.xla_model as xm

    return xm.get_memory_info()["peak_bytes_used"] / 2**20


def serve(file, workload, contender):
    """Answers the parent's two requests: to warm up, and to time."""
    import torch

    torch.optim.SGD([torch.zeros(1)])  # Its imports take seconds, which are better spent before our turn.
    input()
    timed, steps = measure.make_timer(file, workload, contender, "cuda"), measure.STEPS_TOGETHER["cuda"]
    warm = [timed(1) for _ in range(measure.WARM_STEPS)]
    if contender != "xla":  # Leaves out what cuDNN's search took.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    print(json.dumps({"first_results": [sample[2] for sample in warm]}), flush=True)
    input()
    steady = measure.time_steady(timed, steps)
    step_ms, trace_ms = (1e3 * statistics.median(sample[i] for sample in steady) for i in range(2))
    print(json.dumps({"step_ms": step_ms, "trace_ms": trace_ms, "peak_mib": peak_mib(contender)}), flush=True)


class Contender:
    def __init__(self, stack, file, workload, name):
        self.workload, self.name, self.figures = workload, name, {}
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "XLA_PERSISTENT_CACHE_PATH"), folder)
        self.log = Path(folder, "log")
        self.process = subprocess.Popen(
            [sys.executable, __file__, "--serve", file, workload, name],
            env=os.environ | caches | {"PJRT_DEVICE": "CUDA", "TORCHINDUCTOR_COMPILE_THREADS": "4"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self.log.open("w")),
            text=True,
        )
        stack.callback(self.process.kill)

    def ask(self):
        with contextlib.suppress(BrokenPipeError):  # `listen` says why.
            print(file=self.process.stdin, flush=True)

    def listen(self):
        answer = next((line for line in self.process.stdout if line.startswith("{")), None)
        if answer is None:
            sys.exit(f"{self.log.read_text()[-2000:]}\n{self.workload} failed on {self.name}")
        self.figures |= json.loads(answer)


def compare(workloads):
    """For each workload, each contender's figures."""
    with contextlib.ExitStack() as stack:
        compiled, eager = (
            [Contender(stack, file, workload, name) for file, workload in workloads for name in names]
            for names in (COMPILED, EAGER)
        )
        for request in (Contender.ask, Contender.listen):
            for contender in compiled:
                request(contender)
        for contender in compiled + eager:
            for _ in range(1 if contender in compiled else 2):
                contender.ask()
                contender.listen()
            contender.process.kill()
    return {w: {c.name: c.figures for c in compiled + eager if c.workload == w} for _, w in workloads}


def report(workload, figures):
    """Returns Lazuli's step time over that of CUDA graphs."""
    ours, reference = (figures[name]["first_results"] for name in ("xla", "eager"))
    if not measure.agree(ours, reference, measure.TOLERANCE["cuda"]):
        sys.exit(f"{workload}: the first steps gave {ours}, and {reference} on the peer")
    subject = figures["xla"]["step_ms"]
    for name, f in figures.items():
        print(
            f"{workload:20}{name:15}step {f['step_ms']:6.2f} ms  subject/this {subject / f['step_ms']:5.2f}  "
            f"before sync {f['trace_ms']:6.2f} ms  GPU peak {f['peak_mib']:6.0f} MiB",
            flush=True,
        )
    return subject / figures["cuda_graphs"]["step_ms"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--together", type=int, default=9, help="workloads in a group; all nine need 50 GiB")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(*args.serve)
        return
    files = {workload: file for file in FILES for workload in measure.load_workloads(file)}
    if unknown := set(args.names) - set(files):
        parser.error(f"there is no workload {unknown.pop()}; there are {', '.join(files)}")
    if args.together < 1:
        parser.error("--together must be at least 1")
    chosen, ratios = [(files[name], name) for name in args.names or files], []
    for start in range(0, len(chosen), args.together):
        ratios += [report(*found) for found in compare(chosen[start : start + args.together]).items()]
    print(f"geometric mean of subject/cuda_graphs: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
