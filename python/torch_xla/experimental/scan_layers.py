"""A loop over layers."""

from collections.abc import Iterable
from typing import Any

import torch

from lazuli import loops


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    """Applies the layers in turn. A tuple is a layer's arguments.

    On XLA, layers that are alike compile once. They may also differ, and need not be pure.
    """
    loops.end_turn(input_data)
    for layer in layers:
        input_data = layer(*input_data) if isinstance(input_data, tuple) else layer(input_data)
        loops.end_turn(input_data)
    return input_data
