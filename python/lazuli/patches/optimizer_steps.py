"""Ends the step after an optimizer's update, in training loops where nothing else does."""

import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lazuli import _native, runtime

# How many steps had ended when each optimizer last finished. A cap or a collective ends no iteration.
_step_counts: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def _end_step_if_unmarked(optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
    """Never cuts at the first update: a marker may be about to follow, and would split the iteration."""
    if torch.compiler.is_compiling() or not runtime.is_started():
        return
    core = _native.core()
    if _step_counts.get(optimizer) == core.lz_runtime_uncapped_step_count() and not core.lz_thread_grouping():
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for index in {parameter.get_device() for parameter in parameters if parameter.is_xla}:
            runtime.end_step(index=index)
    _step_counts[optimizer] = core.lz_runtime_uncapped_step_count()


def install() -> None:
    register_optimizer_step_post_hook(_end_step_if_unmarked)
