"""Giving an optimizer the state that a checkpoint is loaded into."""

from typing import TypeVar

import torch

from lazuli import runtime
from lazuli.sharding import shard, sharding_of
from torch_xla.experimental.distributed_checkpoint._helpers import is_on_mesh

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def prime_optimizer(optimizer: _Optimizer) -> _Optimizer:
    """Makes the state of each weight that has none, split as the weight is. Call it only before a restore.

    It takes one step, with gradients and learning rates of zero. The state then counts that step.
    """
    groups = optimizer.param_groups
    gradients = {weight: weight.grad for group in groups for weight in group["params"]}
    rates = [(group, group["lr"]) for group in groups if group.get("lr") is not None]
    weights = [weight for weight in gradients if weight.requires_grad and not optimizer.state.get(weight)]
    shardings = {weight: sharding_of(weight) for weight in weights if is_on_mesh(weight)}
    try:
        for group, rate in rates:
            group["lr"] = rate * 0
        for weight in gradients:
            weight.grad = None
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
            if weight in shardings:
                shard(weight.grad, shardings[weight])
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate
        for weight, gradient in gradients.items():
            weight.grad = gradient
    for weight, sharding in shardings.items():
        for state in optimizer.state.get(weight, {}).values():
            if is_on_mesh(state) and state.shape == weight.shape:
                shard(state, sharding)
    if runtime.is_started():
        runtime.end_step()
    return optimizer
