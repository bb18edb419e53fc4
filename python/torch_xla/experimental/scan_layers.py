"""A loop over layers."""

from collections.abc import Iterable
from typing import Any

import torch


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    """Applies the layers in turn. A tuple is a layer's arguments.

    The loop is unrolled, so the layers may differ and compiling is no shorter.
    """
    for layer in layers:
        input_data = layer(*input_data) if isinstance(input_data, tuple) else layer(input_data)
    return input_data
