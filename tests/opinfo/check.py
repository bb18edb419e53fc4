"""Compares the cases of one entry and dtype, with as few compiles as possible."""

import dataclasses
import itertools

import torch
from support import harness

import torch_xla
from opinfo import cases

# So many cases are recorded before one sync, and so compile as one program.
BATCH = 24
# A result that misses the usual tolerance may differ by this many times the CPU's own rounding error.
ROUNDING_ALLOWANCE = 4
UNINITIALISED = ("resize_", "resize_as_")


@dataclasses.dataclass
class Verdict:
    entry: str
    dtype: str
    samples: int
    status: str = "match"
    case_count: int = 0
    shapes_only: bool = False
    fallbacks: list = dataclasses.field(default_factory=list)
    failures: list = dataclasses.field(default_factory=list)

    def add_failure(self, case, error):
        is_mismatch = isinstance(error, AssertionError)
        if self.status != "error":
            self.status = "mismatch" if is_mismatch else "error"
        self.failures.append(f"{case}: {error if is_mismatch else repr(error)}")


def _widen(tensor):
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))
    return wide.requires_grad_(tensor.requires_grad)


def _largest_finite(tensor):
    magnitudes = tensor.detach().abs().flatten()
    return max(magnitudes[magnitudes.isfinite()].tolist(), default=0.0)


def _is_within_rounding(case, actual, expected):
    """Whether the difference is of the size that cancellation causes, judged by the CPU's float64 result."""
    try:
        exact = case.with_tensors(_widen).run("cpu")
    except Exception:
        return False
    for part in ("result", "arguments", "gradients"):
        leaves = [harness.leaves_of(getattr(outcome, part)) for outcome in (actual, expected, exact)]
        if len({len(found) for found in leaves}) > 1:
            return False
        for got, want, truth in zip(*leaves, strict=True):
            atol = None
            if torch.is_tensor(want) and want.dtype in harness.TOLERANCES and want.shape == truth.shape:
                # The CPU can be exact by luck, so one rounding of the largest element is the least.
                eps, largest = torch.finfo(want.dtype).eps, _largest_finite(want)
                # What costs more than half the digits is no rounding error.
                error = min(_largest_finite(truth - want), eps**0.5 * max(largest, 1)) + eps * largest
                atol = harness.TOLERANCES[want.dtype][1] + ROUNDING_ALLOWANCE * error
            try:
                harness.assert_close(got, want, atol=atol, strides=part != "gradients")
            except AssertionError:
                return False
    return True


@dataclasses.dataclass
class _Trial:
    """A case that the CPU can run, and what it gave."""

    case: cases.Case
    expected: harness.Outcome
    has_values: bool

    def compare(self, actual):
        harness.assert_on_xla(actual)
        try:
            harness.assert_same_outcome(actual, self.expected, values=self.has_values)
        except AssertionError:
            if not (self.has_values and _is_within_rounding(self.case, actual, self.expected)):
                raise


def _run_together(trials, verdict):
    try:
        outcomes = [trial.case.run("xla") for trial in trials]
        torch_xla.sync(wait=True)
    except Exception as error:
        if len(trials) == 1:
            verdict.add_failure(trials[0].case, error)
            return
        outcomes = None
    if outcomes is None:  # Outside the handler, whose traceback would keep the failed work pending.
        failure_count = len(verdict.failures)
        _run_together(trials[: len(trials) // 2], verdict)
        _run_together(trials[len(trials) // 2 :], verdict)
        if len(verdict.failures) == failure_count:
            verdict.add_failure(trials[0].case, RuntimeError("fails only in one step with the next cases"))
        return
    for trial, actual in zip(trials, outcomes, strict=True):
        try:
            trial.compare(actual)
        except Exception as error:
            verdict.add_failure(trial.case, error)


def _trial(op, case):
    """None if the CPU raises."""
    random_state = torch.default_generator.get_state()
    try:
        expected = case.run("cpu")
    except Exception:
        return None
    is_random = not torch.equal(random_state, torch.default_generator.get_state())
    is_unspecified = op.name in UNINITIALISED or "empty" in op.name.split("_")
    is_unspecified |= getattr(op, "has_nondeterministic_output", False)  # An older torch lacks the mark.
    return _Trial(case, expected, not (is_random or is_unspecified))


def _check_error(case, verdict):
    if case.grad and harness.error_on("cpu", case.fn, case.args, case.kwargs)[0] is None:
        return  # Only the CPU's backward fails, so there is nothing to compare with.
    try:
        harness.assert_same_error(lambda args, kwargs: case.fn(*args, **kwargs), case.args, case.kwargs)
    except AssertionError as error:
        verdict.add_failure(case, error)


def check_entry(op, dtype_name, forms, limit):
    verdict, fallbacks = Verdict(op.full_name, dtype_name, limit), set()
    remaining = cases.cases_of(op, getattr(torch, dtype_name), forms, limit)
    while batch := list(itertools.islice(remaining, BATCH)):
        trials = []
        for case in batch:
            if trial := _trial(op, case):
                trials.append(trial)
            else:
                _check_error(case, verdict)
        with harness.record_fallbacks() as names:
            _run_together(trials, verdict)
        fallbacks |= names
        verdict.case_count += len(batch)
        verdict.shapes_only |= not all(trial.has_values for trial in trials)
    verdict.fallbacks = sorted(name.removeprefix("aten::") for name in fallbacks)
    if fallbacks and not verdict.failures:
        verdict.status = "fallback"
    return verdict
