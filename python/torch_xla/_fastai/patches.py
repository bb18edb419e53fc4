"""Every change to fastai, made when its modules are imported. See docs/contributing/patches.md."""

from collections.abc import Callable
from typing import Any

import torch

from lazuli.patches import registry
from lazuli.patches.imports import after_import
from lazuli.ranks import place
from torch_xla import _collectives
from torch_xla._devices import Device


def to_xla(self: Any, device: Device | None = None) -> Any:
    """Moves the learner and its loaders to an xla device, and returns it. In a job, every rank calls it."""
    from torch_xla._fastai import learner

    return learner.move(self, device)


def _export(export: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from torch_xla._fastai import learner

    # Unpickling these callbacks would need Lazuli. The tensors do not: load_learner maps them.
    with self.removed_cbs(learner.own_callbacks(self)):
        export(self, *args, **kwargs)


def _load(load: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    # In lr_find, only the first rank loads.
    if not hasattr(self, "xla_ranks") or hasattr(self, "lr_finder"):
        return load(self, *args, **kwargs)
    _collectives.rendezvous("Learner.load: the first rank has saved")
    result = load(self, *args, **kwargs)
    _collectives.rendezvous("Learner.load: the file may be replaced")
    return result


def _patch_learner(module: Any) -> None:
    for name in ("to_xla", "to_tpu_distributed"):
        if not hasattr(module.Learner, name):  # Scripts from before this package define their own.
            registry.put(module.Learner, name, to_xla)


def _start_mixed_precision(start: Callable[..., None], self: Any) -> None:
    from fastai.callback.fp16 import AMPMode
    from fastcore.foundation import L

    if not any(parameter.is_xla for parameter in self.learn.model.parameters()):
        return start(self)
    is_half = self.amp_mode == AMPMode.FP16
    self.autocast = torch.autocast("xla", torch.float16 if is_half else torch.bfloat16)
    self.learn.scaler = torch.amp.GradScaler("xla", **{**self.kwargs, "enabled": is_half})
    self.scales = L()


def _gather(gather: Callable[..., Any], x: torch.Tensor, axis: int = 0) -> Any:
    """fastai takes WORLD_SIZE, which `spawn` sets, to mean that `torch.distributed` has been set up."""
    return x if place.current().size > 1 and not torch.distributed.is_initialized() else gather(x, axis)


def _patch_core(module: Any) -> None:
    if hasattr(module, "maybe_gather"):  # fastai 1 has none.
        registry.around(module, "maybe_gather")(_gather)


def _axis(start: int, length: int, whole: int) -> tuple[float, float]:
    """The scale and shift that take [-1, 1] to the centres of a crop's first and last pixels."""
    span = max(whole - 1, 1)
    return (length - 1) / span, (2 * start + length - 1) / span - 1


def _patch_crop(augment: Any) -> None:
    @registry.around(augment.RandomResizedCropGPU, "_encode")
    def encode(slice_and_resize: Callable[..., Any], self: Any, x: Any, mode: str) -> Any:
        """With one shape. As a slice, each size of crop would compile a program."""
        if not (x.is_xla and isinstance(x, (augment.TensorImage, augment.TensorMask))):
            return slice_and_resize(self, x, mode)
        (tall, down), (wide, right) = map(_axis, self.tl, self.cp_size, x.shape[-2:])
        matrix = torch.tensor([[wide, 0, right], [0, tall, down]]).to(x.device)
        return x.affine_coord(mat=matrix.expand(len(x), 2, 3), sz=self.size, mode=mode)


def install() -> None:
    after_import("fastai.torch_core", _patch_core)
    after_import("fastai.learner", _patch_learner)


def install_for_moved_learners() -> None:
    """These wait for the first `to_xla`, so that other programs do not depend on fastai's internals."""
    from fastai.callback.fp16 import MixedPrecision
    from fastai.learner import Learner

    registry.around(MixedPrecision, "before_fit")(_start_mixed_precision)
    registry.around(Learner, "export")(_export)
    registry.around(Learner, "load")(_load)
    after_import("fastai.vision.augment", _patch_crop)
