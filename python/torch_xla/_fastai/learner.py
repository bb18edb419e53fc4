"""Moves a Learner to the device."""

from typing import Any

import torch
from fastai.callback.core import Callback
from fastcore.basics import defaults
from fastcore.foundation import L

from lazuli.ranks import place
from torch_xla import _devices, _steps
from torch_xla._fastai import patches
from torch_xla._fastai.ranks import XlaRanksCallback


class XlaStepCallback(Callback):
    """Makes the work of the model and the optimizer on each batch a step."""

    order = 100  # After the callbacks that read the loss, so that their arithmetic joins the step.

    def before_batch(self) -> None:
        """Transforms leave tensors in reference cycles, so their program varies with garbage collection.

        Apart from the model's, it is quick to compile again.
        """
        _steps.sync()

    def after_batch(self) -> None:
        _steps.sync()


def own_callbacks(learn: Any) -> list[Any]:
    return [callback for callback in learn.cbs if isinstance(callback, (XlaStepCallback, XlaRanksCallback))]


def _move_optimizer(optimizer: Any, device: torch.device) -> None:
    """The state of earlier training, also inside OptimWrapper and Lookahead."""
    while optimizer is not None:
        fields = vars(optimizer)
        for state in fields.get("state", {}).values():
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and name != "step":  # torch counts steps on the CPU.
                    state[name] = value.to(device)
        if slow := fields.get("slow_weights"):
            optimizer.slow_weights = L(L(weight.to(device) for weight in group) for group in slow)
        optimizer = fields.get("opt")


def move(learn: Any, device: _devices.Device | None) -> Any:
    target = _devices.resolve(device)
    if defaults.use_cuda is False:
        raise RuntimeError(
            "to_xla: after default_device(False), fastai keeps every batch on the CPU. "
            "Call default_device(None) first."
        )
    for loader in learn.dls.loaders:
        if hasattr(loader, "to"):  # The Learner itself moves the batches of PyTorch's loaders.
            loader.to(target)
    learn.dls._device = target
    learn.model.to(target)
    _move_optimizer(learn.opt, target)
    learn.remove_cbs(own_callbacks(learn)).add_cb(XlaStepCallback())
    if place.current().size > 1:
        learn.add_cb(XlaRanksCallback())
        learn.xla_ranks.join()
    return learn


patches.install_for_moved_learners()
