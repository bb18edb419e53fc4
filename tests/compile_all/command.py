"""Compiles every operator in every dtype, the workloads, the collectives and a sharded step, with no device.

    python tests/compile_all                          # With XLA's CUDA plugin, for four H100s.
    python tests/compile_all --for v5e:2x2            # With libtpu.
    python tests/compile_all --for v5e:2x2 --mock     # With the tests' stand-in for libtpu.
    python tests/compile_all 'sort *' 'collective *'  # By pattern.
    python tests/compile_all --part 20 --seed 3       # A seeded choice, without attention and workloads.

Each task runs on the CPU, and another process compiles its programs. For a GPU, attention is compiled for
sm80, sm90 and sm100, and cuDNN builds its graphs. The status is 1 if a program is refused, if a task fails to
run, or if a full run leaves a row of the operator table uncalled.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import os
import random
import shutil
import tempfile
import warnings
from pathlib import Path

import mock_tpu
import torch
from opinfo import workers
from support import harness
from support.cudnn import CudnnCompiler
from torch.autograd import profiler_legacy

import lazuli.runtime
import torch_xla.runtime as xr
from compile_all import attention, convolutions, more_operators, operators, pairs, steps
from lazuli import _binding, _native
from lazuli.offline import programs
from lazuli.offline.compiler import Compiler, CompilerError

SECONDS_FOR_A_TASK = 1800
_CUDNN_CAPABILITIES = {f"sm{number}": number for number in (80, 90, 100)}
_ALWAYS_COMPILED = "attention ", "collective ", "convolutions ", "sharded ", "workload "


@dataclasses.dataclass
class Run:
    called: set
    error: str = ""
    used_spmd: bool = False
    fallbacks: tuple = ()


def _parser():
    parser = argparse.ArgumentParser(
        "python tests/compile_all", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", help="of the tasks' names")
    add("--for", dest="target", default="h100:4", help="default: %(default)s")
    add("--samples", type=int, default=2, help="at most so many of each OpInfo entry, 0 for all")
    add("--part", type=int, help="run only so many tasks")
    add("--seed", type=int, default=0, help="chooses the part")
    add(
        "--new-pairs",
        action="store_true",
        help="of the operators' programs, compile only those with a new pair of StableHLO op and dtypes",
    )
    add("--padded", action="store_true", help="pad every size from 2 up, as if it kept changing")
    add("--mock", action="store_true", help="load the tests' mock in place of libtpu")
    return parser


def _attention(is_for_gpu):
    suffixes = [f" {name}" for name in _CUDNN_CAPABILITIES] if is_for_gpu else [""]
    return {name + suffix: task for suffix in suffixes for name, task in attention.tasks().items()}


def _cudnn_capability(name):
    return _CUDNN_CAPABILITIES.get(name.split()[-1])


def _select(parser, options, is_for_gpu):
    tasks = more_operators.tasks() | operators.tasks(options.samples) | convolutions.tasks()
    tasks |= steps.across_devices(operators.DTYPES)
    if options.part is None:
        tasks |= _attention(is_for_gpu) | steps.models()
    if unmatched := [pattern for pattern in options.patterns if not fnmatch.filter(tasks, pattern)]:
        parser.error(f"no task matches {unmatched[0]}")
    names = [
        name for name in tasks if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns or "*")
    ]
    if options.part is not None:
        names = sorted(names, key=lambda name: random.Random(f"{options.seed} {name}").random())[
            : options.part
        ]
    return {name: tasks[name] for name in names}


def _lowered(events, fallbacks):
    """The operators that were called for the device, and that the host did not compute."""

    def is_on_host(event):
        return bool(event) and (
            event.name in {*fallbacks, operators.ON_THE_CPU} or is_on_host(event.cpu_parent)
        )

    return {event.name.removeprefix("aten::") for event in events if not is_on_host(event)}


def _run(task, folder, compute_capability, is_padded):
    folder.mkdir()
    programs.write_to(_native.core(), folder, compute_capability)
    xr.clear_computation_cache()
    lazuli.runtime.set_padding("always" if is_padded else "changing")
    torch.manual_seed(0)
    try:
        with profiler_legacy.profile() as calls, harness.record_fallbacks() as fallbacks:
            task()
    except Exception as error:
        return Run(set(), repr(error))
    return Run(
        _lowered(calls.function_events, fallbacks), used_spmd=xr.is_spmd(), fallbacks=tuple(sorted(fallbacks))
    )


def _compile(compiler, found):
    """The memory of the largest program, and the refusals."""
    largest, refusals = 0, []
    for program in found:
        try:
            largest = max(largest, compiler.compile(program.path).total)
        except CompilerError as error:
            refusals.append(str(error))
    return largest, refusals


def _uncalled_rows(called):
    names = {name.removeprefix("_foreach_").rstrip("_") for name in called}
    return sorted({row.name for row in _binding.rows() if row.name.rstrip("_") not in names})


def _check(compiler, cudnn_compiler, tasks, scratch, is_full, options):
    os.environ["CPU_NUM_DEVICES"] = str(compiler.device_count)
    folders = {name: scratch / str(number) for number, name in enumerate(tasks)}
    failed, called, program_count, seen = [], set(), 0, set()
    for name, run in workers.run(
        lambda name: _run(
            tasks[name], folders[name], _cudnn_capability(name) or compiler.compute_capability, options.padded
        ),
        tasks,
        jobs=1,
        timeout=SECONDS_FOR_A_TASK,
        spoils_worker=lambda run: run.error or run.used_spmd,
    ):
        run = Run(set(), run.cause) if isinstance(run, workers.Lost) else run
        found = programs.read(folders[name])
        printed = [pairs.pairs_in(program.path.read_text()) for program in found]
        may_skip = options.new_pairs and not name.startswith(_ALWAYS_COMPILED)
        chosen = [program for program, own in zip(found, printed, strict=True) if own - seen or not may_skip]
        capability = _cudnn_capability(name)
        largest, refusals = _compile(cudnn_compiler(capability) if capability else compiler, chosen)
        if not refusals:
            seen.update(*printed)
        shutil.rmtree(folders[name], ignore_errors=True)
        status = "compiles" if chosen else "no new pair" if found else "no program"
        status = "refused" if refusals else "did not run" if run.error else status
        print(f"{name:64} {status:12} {len(chosen):2} programs {largest / 2**20:9.1f} MiB", flush=True)
        if run.fallbacks:
            print(f"    in no program, since the host computed them: {', '.join(run.fallbacks)}")
        for problem in filter(None, [*refusals, run.error]):
            print(f"    {problem}")
        failed += [name] * bool(refusals or run.error)
        called |= run.called
        program_count += len(chosen)

    uncalled = _uncalled_rows(called) if is_full else []
    print(
        f"{len(tasks)} tasks, {program_count} programs, {len(failed)} failed: {', '.join(failed) or 'none'}"
    )
    print(f"Those that compile have {len(seen)} pairs of StableHLO op and dtypes.")
    if is_full:
        print(f"Rows of the operator table that nothing called: {', '.join(uncalled) or 'none'}")
    return int(bool(failed or uncalled))


def main():
    parser = _parser()
    options = parser.parse_args()
    torch.set_num_threads(1)  # A thread pool would not survive the fork.
    with tempfile.TemporaryDirectory(prefix="lazuli-") as scratch:
        if options.mock:
            os.environ.update(mock_tpu.compiler_variables(scratch))
        try:
            compiler = Compiler(options.target)
        except RuntimeError as error:
            parser.exit(2, f"{error}\n")
        with compiler, contextlib.ExitStack() as stack:
            cudnn_compiler = functools.cache(lambda number: stack.enter_context(CudnnCompiler(number)))
            tasks = _select(parser, options, is_for_gpu=bool(compiler.compute_capability))
            warnings.simplefilter("ignore")
            is_full = not options.patterns and options.part is None
            status = _check(compiler, cudnn_compiler, tasks, Path(scratch), is_full, options)
    if options.mock:
        print("This was the mock. libtpu compiled nothing.")
    return status
