"""Keeps Dynamo out of code that talks to other threads and ranks."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

_P = ParamSpec("_P")
_R = TypeVar("_R")


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As `torch.compiler.disable`, which would import Dynamo, and that takes seconds."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        is_loaded = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if is_loaded else function)(*args, **kwargs)

    return call


def traced_as_constant(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo too."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
