"""How `torch.xla`'s functions are told a device."""

import operator

import torch

from lazuli import runtime

Device = torch.device | str | int | None


def index_of(device: Device) -> int:
    if isinstance(device, str | torch.device):
        parsed = torch.device(device)
        if parsed.type != "xla":
            raise ValueError(f"expected an xla device, but got {parsed}")
        device = parsed.index
    return runtime.current_device() if device is None else operator.index(device)
