"""Runs the program of a seed on the CPU and on backends, and compares what they read."""

import collections
import dataclasses
import itertools

import torch
from support.harness import no_fallback

import lazuli.runtime
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from random_programs.machine import Machine
from random_programs.oracle import Oracle, magnitude
from random_programs.writer import REJECTIONS, write_program


@dataclasses.dataclass
class Report:
    failures: list = dataclasses.field(default_factory=list)
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    closest: tuple = (0.0, None)  # The largest share of its bound that an error took, and the seed.

    def add(self, other):
        self.failures += other.failures
        self.counts += other.counts
        self.closest = max(self.closest, other.closest, key=lambda pair: pair[0])


def _run(machine, program, places, line_count=None):
    """Runs the first lines, and notes in `places` the step and line of each, with the reads made so far."""
    lines = itertools.product(enumerate(program.sizes), enumerate(program.body))
    for (step, size), (number, line) in itertools.islice(lines, line_count):
        if number == 0:
            machine.begin_step(size)
        places.append((len(machine.reads), f"line {number} of step {step}"))
        machine.run(line)
    places.append((len(machine.reads), "the end"))
    machine.finish()


def _run_oracle(program):
    """A later step may fail with its size, or come too near a jump. The program then ends there."""
    oracle, places = Oracle(program.optimizer), []
    try:
        _run(oracle, program, places)
        return oracle, None
    except REJECTIONS:
        oracle = Oracle(program.optimizer)
        _run(oracle, program, [], len(places) - 1)
        return oracle, len(places) - 1


def share_of_bound(got, want, bound):
    """Over 1 if they differ."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return torch.inf
    if torch.equal(got, want):
        return 0.0
    return float((got - want).abs().max().nan_to_num(torch.inf)) / bound if bound else torch.inf


def _describe(got, want, bound):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    wrong = (~((got - want).abs() <= bound) if bound else got != want).nonzero()
    first = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} elements of {want.dtype} {list(want.shape)} are off by more than {bound:.2g}; "
        f"at {list(first)} is {got[first].item()}, not {want[first].item()}"
    )


def _compare(program, oracle, line_count):
    """The largest share of its bound that an error takes. Raises if that is over 1."""
    machine, places, largest = Machine("xla", program.optimizer), [], 0.0
    try:
        with no_fallback():
            _run(machine, program, places, line_count)
    except Exception as error:
        raise AssertionError(f"by {places[-1][1]}: {error!r}") from error
    for index, read in enumerate(zip(machine.reads, oracle.reads, oracle.bounds, strict=True)):
        largest = max(largest, share_of_bound(*read))
        if largest > 1:
            place = next(place for earlier_reads, place in reversed(places) if earlier_reads <= index)
            raise AssertionError(f"at {place}: {_describe(*read)}")
    return largest


def _tightness(value, bound):
    relative = bound / max(magnitude(value), 1)
    return (
        "exact"
        if not bound
        else "within 1e-4"
        if relative <= 1e-4
        else "within 1e-2"
        if relative <= 1e-2
        else "looser"
    )


def _count(name):
    return met.counter_value(name) or 0


def check_program(seed, backends, is_changing=False):
    program = write_program(seed, is_changing)
    oracle, line_count = _run_oracle(program)
    report = Report(counts=collections.Counter(map(_tightness, oracle.reads, oracle.bounds)))
    report.counts.update(programs=1, ended_early=int(line_count is not None))
    for backend in backends:
        lazuli.runtime.set_cpu_backend(backend)
        xr.clear_computation_cache()  # What is padded depends on the steps seen before.
        padded_steps, failures = map(_count, ("PaddedStep", "PaddingFailure"))
        try:
            report.add(Report(closest=(_compare(program, oracle, line_count), seed)))
            assert _count("PaddingFailure") == failures, "a step could not be padded"
            report.counts.update(padded=int(_count("PaddedStep") > padded_steps))
        except AssertionError as error:
            report.failures.append(f"seed {seed} on {backend}, {error}")
    if report.failures:
        report.failures = ["\n".join([*report.failures, str(program)])]
    return report


def check_programs(seeds, backends, is_changing=False):
    report = Report()
    for seed in seeds:
        report.add(check_program(seed, backends, is_changing))
    return report
