"""accelerate takes every xla rank to hold the same weights and the same optimizer state."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lazuli import sharding
from lazuli.patches import registry
from lazuli.patches.imports import after_import
from lazuli.ranks import place
from torch_xla import _nests, _transfer
from torch_xla._collectives import IS_SHARD
from torch_xla._hugging_face import torch_fsdp
from torch_xla._save import save
from torch_xla.distributed.fsdp import _parts, _plain
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer


def _clip_grad_norm(
    clip: Callable[..., Any], self: Any, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    # With ACCELERATE_USE_FSDP it would call a method that the wrapper for SPMD lacks.
    if not any(hasattr(each, IS_SHARD) for each in parameters):
        return clip(self, parameters, max_norm, norm_type)
    clip(self, [], max_norm, norm_type)  # Averages the gradients of whole parameters, and unscales all.
    return _parts.clip_grad_norm_(parameters, max_norm, norm_type)


def _get_state_dict(get: Callable[..., Any], self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _plain.is_sharded(model):
        return get(self, model, *args, **kwargs)
    with _plain.whole(model) as plain:
        return _nests.map_tensors(get(self, plain, *args, **kwargs), _transfer.HostCopier())


class _OwnFile:
    """Stands for an optimizer whose state differs among the ranks. The common file only counts them."""

    def __init__(self, optimizer: Any, folder: str, index: int) -> None:
        self._optimizer, (rank, self._size) = optimizer, place.current()[:2]
        self._path = Path(folder, f"rank{rank}-of-{self._size}-optimizer{f'_{index}' if index else ''}.bin")

    def state_dict(self) -> dict[str, int]:
        save(self._optimizer.state_dict(), self._path, master_only=False)
        return {"sharded_over_ranks": self._size}

    def load_state_dict(self, common: dict[str, Any]) -> None:
        if (size := common.get("sharded_over_ranks")) != self._size:
            saved = f"sharded over {size} ranks" if size else "not sharded"
            raise ValueError(
                f"the optimizer's state in {self._path.parent} is {saved}, so it cannot be resumed "
                f"sharded over {self._size}. Load only the model's weights."
            )
        self._optimizer.load_state_dict(torch.load(self._path, map_location="cpu"))


def _with_own_files(optimizers: Sequence[Any], folder: str) -> list[Any]:
    def is_sharded(optimizer: Any) -> bool:
        return isinstance(getattr(optimizer, "optimizer", optimizer), ZeroRedundancyOptimizer) or any(
            _parts.is_part(parameter) for group in optimizer.param_groups for parameter in group["params"]
        )

    return [
        _OwnFile(each, folder, index) if is_sharded(each) else each for index, each in enumerate(optimizers)
    ]


def _save_state(
    save_state: Callable[..., Any], folder: str, weights: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    return save_state(folder, weights, _with_own_files(optimizers, folder), *args, **kwargs)


def _load_state(
    load_state: Callable[..., Any], folder: str, models: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        plain = [stack.enter_context(_plain.whole(model, keeps_changes=True)) for model in models]
        return load_state(folder, plain, _with_own_files(optimizers, folder), *args, **kwargs)


def _load_optimizer(load: Callable[..., None], self: Any, state_dict: Any) -> None:
    """Under SPMD a loaded state would be whole on every device."""
    load(self, state_dict)
    for parameter, state in self.state.items() if sharding.is_spmd() else ():
        for value in state.values() if getattr(parameter, "is_xla", False) else ():
            if getattr(value, "is_xla", False) and value.shape == parameter.shape:
                sharding.shard(value, sharding.sharding_of(parameter))


def _patch(module: Any) -> None:
    registry.around(module.Accelerator, "clip_grad_norm_")(_clip_grad_norm)
    registry.around(module.Accelerator, "get_state_dict")(_get_state_dict)
    registry.around(module, "save_accelerator_state")(_save_state)
    registry.around(module, "load_accelerator_state")(_load_state)
    registry.around(module.AcceleratedOptimizer, "load_state_dict")(_load_optimizer)
    torch_fsdp.patch_accelerate(module)


def install() -> None:
    after_import("accelerate.accelerator", _patch)
