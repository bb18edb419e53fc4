"""Keeping an activation in the host's memory until it is needed again."""

import torch

import lazuli.runtime
from torch_xla import _devices, _refusals

_refusals.refuse(globals(), "stablehlo_custom_call", _refusals.BUILDER)


def place_to_host(t: torch.Tensor | None) -> torch.Tensor | None:
    """A copy for `place_to_device`. An accelerator's is a CPU tensor, and making it ends the step."""
    if t is None:
        return None
    return t.clone() if lazuli.runtime.platform() == "cpu" else t.to("cpu", copy=True)


def place_to_device(t: torch.Tensor | None) -> torch.Tensor | None:
    if t is None:
        return None
    return t.clone() if _devices.is_xla_tensor(t) else t.to(_devices.device())
