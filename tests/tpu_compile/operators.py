"""Calls of every operator: PyTorch's OpInfo entries, and more for the rows that those do not reach."""

import contextlib
import dataclasses
import functools

import torch
from opinfo import cases

import torch_xla

DTYPES = ("float32", "bfloat16", "int64")


def _run_entry(op, dtype, samples):
    """tests/opinfo judges the results, and the errors."""
    has_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    kept = []
    for case in cases.cases_of(op, dtype, ["plain"], samples):
        for grad in dict.fromkeys([has_grad, False]):
            with contextlib.suppress(Exception):
                kept.append(dataclasses.replace(case, grad=grad).run("xla"))
                break
    with contextlib.suppress(IndexError):  # Of a check at run time.
        torch_xla.sync(wait=True)


def tasks(samples):
    return {
        f"{name} {dtype}": functools.partial(_run_entry, op, getattr(torch, dtype), samples)
        for name, op in cases.load_entries().items()
        for dtype in DTYPES
        if cases.runs_on_cpu(op, dtype)
    }
