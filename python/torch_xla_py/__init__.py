"""PyTorch/XLA's API of 2018, as a layer over today's. Importing it gives tensors the method `to_tensor`."""

import torch

import torch_xla  # noqa: F401
from lazuli.patches import registry


def _to_tensor(self: torch.Tensor) -> torch.Tensor:
    return self.detach().to("cpu", copy=True)


registry.put(torch.Tensor, "to_tensor", _to_tensor)
