"""Marking a region of a model, which PyTorch/XLA exports as one `stablehlo.composite`."""

from collections.abc import Mapping
from typing import Any

import torch


class StableHLOCompositeBuilder:
    """The marks change no value. An export has the region's operations inline, with no composite."""

    def __init__(self, name: str, attr: Mapping[str, int | float | str] | None = None) -> None:
        self.name, self.attr = name, attr

    def mark_inputs(self, *tensors: torch.Tensor) -> Any:
        """Gives back the one tensor, or a tuple of them."""
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                raise ValueError(f"{self.name} can mark only tensors, not a {type(tensor).__name__}")
        return tensors[0] if len(tensors) == 1 else tensors

    mark_outputs = mark_inputs
