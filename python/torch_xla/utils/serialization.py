"""Saving a model that the host has no room for."""

import os
from typing import Any

import torch

from torch_xla import _nests, _save


class TensorReference:
    """In a file of PyTorch/XLA's, stands for `tensor_<tid>.pt` in the folder `<path>.tensors`."""

    tid: int


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    """As `xm.save`, but the host holds only one storage at a time. The file is for `load`."""
    _save.write(data, path, master_only, global_master)


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` or PyTorch/XLA's wrote, with its tensors on the CPU. Like any pickle, it can run code."""
    return _nests.for_each_instance_rewrite(
        torch.load(path, map_location="cpu", weights_only=False),
        lambda item: isinstance(item, TensorReference),
        lambda item: torch.load(f"{os.fspath(path)}.tensors/tensor_{item.tid}.pt", weights_only=True),
    )
