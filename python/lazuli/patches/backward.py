"""Runs the backward pass of xla tensors on the thread that asks for it.

Recording needs no autograd thread, which would cost each backward() a hand-over, hide the user's line and
Ctrl-C, and not exist if a backward() ran before the device started.
"""

from typing import Any

import torch
from torch.autograd import Variable

from lazuli import runtime
from lazuli.patches import registry


class _Engine(torch._C._ImperativeEngine):
    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # A root on the CPU may lead to xla tensors, and the CPU's own work is on this thread in any case.
        stays_here = runtime.is_started() and not any(getattr(root, "is_cuda", False) for root in tensors)
        if not stays_here:
            return super().run_backward(tensors, *args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(tensors, *args, **kwargs)


def install() -> None:
    registry.put(Variable, "_execution_engine", _Engine())
