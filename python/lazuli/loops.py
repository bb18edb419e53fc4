"""Has XLA compile a loop's body once.

Each turn is recorded by its own Python, and launched as a part of the step. Equal turns are then one program,
and so are their backward passes. A body may therefore do anything, and no weights are stacked.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable
from torch.utils._pytree import tree_leaves

from lazuli import _native, runtime, sharding

_COMPILING_BACKENDS = ("xla", "rehearsal")


def tensors_to_cut_at(tree: Any) -> list[torch.Tensor]:
    """The xla tensors of a nest. None where nothing compiles, or where a tracer unrolls the loop."""
    if torch.compiler.is_compiling():
        return []
    tensors = [leaf for leaf in tree_leaves(tree) if getattr(leaf, "is_xla", False)]
    return tensors if tensors and runtime.backend() in _COMPILING_BACKENDS else []


def _cut(devices: Iterable[int]) -> None:
    for index in devices:
        _native.call("end_turn", index)


class _BackwardPass:
    """One that crosses a loop. It also ends in a cut, so that the update is one program for any batch."""

    def __init__(self) -> None:
        self.devices: set[int] = set()
        self.awaited = sharding.split_weights()
        Variable._execution_engine.queue_callback(self.cut)

    def cut(self) -> None:
        # The update is in another program, so XLA would leave each gradient whole on every device.
        awaited, self.awaited = self.awaited, []
        for weight in awaited:
            if weight.grad is None:
                self.awaited.append(weight)
            else:
                sharding.shard(weight.grad, sharding.sharding_of(weight))
        _cut(self.devices)


# The engine holds each, through its callback, until the pass is over.
_backward_passes: weakref.WeakValueDictionary[int, _BackwardPass] = weakref.WeakValueDictionary()


def _cut_backward(devices: set[int], _gradient: object) -> None:
    task = torch._C._current_graph_task_id()
    if (current := _backward_passes.get(task)) is None:
        current = _backward_passes[task] = _BackwardPass()
    current.devices |= devices
    current.cut()


def end_turn(results: Any) -> None:
    """Cuts after the nest `results`, and again when a backward pass comes back to them."""
    tensors = tensors_to_cut_at(results)
    devices = {tensor.get_device() for tensor in tensors}
    _cut(devices)
    # Autograd runs later operators first, so by the first of these hooks it has finished the next turn.
    if computed := [tensor for tensor in tensors if tensor.grad_fn and torch.is_grad_enabled()]:
        torch.autograd.graph.register_multi_grad_hook(computed, partial(_cut_backward, devices), mode="any")


def keep_gradients_split(tensors: Any) -> None:
    """Under SPMD, gives each tensor's gradient the sharding that a cut has just given the tensor."""
    for tensor in tensors_to_cut_at(tensors):
        if tensor.requires_grad and sharding.is_spmd():
            hook = partial(sharding.shard, sharding=sharding.sharding_of(tensor))
            tensor.register_hook(hook)  # type: ignore[no-untyped-call]
