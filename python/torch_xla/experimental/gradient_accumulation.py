"""Several microbatches for one step of the optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazuli import loops


def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[torch.Tensor],
    model: torch.nn.Module,
    *carried_tensors: torch.Tensor,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Calls `train_step(*rows, *carried)` for each row of the tensors, and adds the mean gradient to `.grad`.

    `train_step` gives the loss, or with carried tensors the loss and their next values. The result is the
    mean loss, followed by the last of those. Only the model's parameters get gradients. On XLA the rows
    share their programs.
    """
    if not iterable_tensors:
        raise ValueError("iterable_tensors cannot be empty")
    for index, tensor in enumerate(iterable_tensors):
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"Element {index} of iterable_tensors is not a tensor")
        if tensor.numel() == 0 or tensor.dim() == 0:
            raise ValueError(f"Element {index} of iterable_tensors is empty: it has no rows")
        if len(tensor) != len(iterable_tensors[0]):
            raise ValueError(
                f"Element {index} of iterable_tensors has inconsistent first dimension: {len(tensor)} rows, "
                f"not {len(iterable_tensors[0])}"
            )
    count = len(iterable_tensors[0])
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = torch.zeros((), dtype=torch.float32, device=iterable_tensors[0].device)
    for row in range(count):
        result = train_step(*(tensor[row] for tensor in iterable_tensors), *carried_tensors)
        loss, *carried = result if carried_tensors else (result,)
        if len(carried) != len(carried_tensors):
            raise ValueError(
                f"train_step was given {len(carried_tensors)} carried tensors, but gave {len(carried)}"
            )
        share = loss / count
        total = total + share.detach()
        carried_tensors = tuple(tensor.detach() for tensor in carried)
        loops.end_turn(share)
        share.backward(inputs=parameters)
    return (total, *carried_tensors) if carried_tensors else total
