"""Compares seeded whole programs on Lazuli's CPU backends with PyTorch's CPU.

    python tests/random_programs --programs 20000 --jobs 2
    python tests/random_programs --seed 1234 --programs 1 --show    # One that failed, again.

Integers, bools, moved data and single roundings must be equal. oracle.py derives a bound for the rest.
No operator may fall back to the host. The status is 1 if a program differs, raises, crashes or hangs.
"""

import argparse
import importlib
import warnings

import torch
from opinfo import workers

import lazuli.runtime
from random_programs.check import Report, check_programs
from random_programs.writer import write_program

BACKENDS = ("executor", "reference", "xla")
SEEDS_PER_TASK = 50


def _parser():
    parser = argparse.ArgumentParser(
        "python tests/random_programs",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--programs", type=int, default=1000, help="how many")
    add("--seed", type=int, default=0, help="of the first program; the others follow it")
    add("--backends", nargs="+", choices=BACKENDS, default=BACKENDS[:2])
    add("--changing", action="store_true", help="give each program five sizes or more, so that XLA pads them")
    add("--padded", action="store_true", help="pad every dimension from 2 up, with NaN, -1 or True")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--show", action="store_true", help="print each program, not only those that fail")
    return parser


def _reports(seeds, options, per_task):
    tasks = [seeds[start : start + per_task] for start in range(0, len(seeds), per_task)]

    def check(task):
        lazuli.runtime.set_padding("always" if options.padded else "changing")
        return check_programs(task, options.backends, options.changing)

    for task, report in workers.run(check, tasks, options.jobs, 600):
        if not isinstance(report, workers.Lost):
            yield report
        elif len(task) == 1:
            yield Report([f"seed {task[0]} {report.cause}\n{write_program(task[0], options.changing)}"])
        else:
            alone = list(_reports(task, options, 1))
            yield from alone
            if not any(single.failures for single in alone):
                yield Report([f"seeds {task[0]} to {task[-1]} {report.cause}, though each passes alone"])


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.programs < 1 or options.jobs < 1:
        parser.error("--programs and --jobs must be at least 1")
    torch.set_num_threads(1)  # A thread pool would not survive the fork.
    importlib.import_module("torch._dynamo")  # Or each worker's first optimizer would.
    warnings.simplefilter("ignore")
    seeds, total = range(options.seed, options.seed + options.programs), Report()
    for seed in seeds if options.show else ():
        print(f"# seed {seed}\n{write_program(seed, options.changing)}\n", flush=True)
    for report in _reports(seeds, options, SEEDS_PER_TASK):
        total.add(report)
        for failure in report.failures:
            print(failure, end="\n\n", flush=True)
    counts = total.counts
    print(f"{options.programs} programs: {len(total.failures)} failed, {counts['ended_early']} ended early")
    print(f"{counts['padded']} runs had a padded step")
    print(
        "Reads:",
        ", ".join(f"{counts[kind]} {kind}" for kind in ("exact", "within 1e-4", "within 1e-2", "looser")),
    )
    share, seed = total.closest
    print(f"The largest error that passed took {share:.0%} of its bound, with seed {seed}")
    return int(bool(total.failures))
