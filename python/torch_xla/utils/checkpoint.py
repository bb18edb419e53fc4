"""Activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint`, which replays the device's random numbers and autocast.

    The two are the same here: for XLA, a pass finds each recomputation and puts a barrier before it.
    """
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)
