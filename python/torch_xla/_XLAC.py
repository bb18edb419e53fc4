"""The few functions of PyTorch/XLA's extension module that scripts and libraries call."""

from collections.abc import Sequence

import torch

import lazuli.runtime
import lazuli.sharding
from torch_xla import _devices
from torch_xla.debug import metrics

_xla_metrics_report = metrics.metrics_report


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage, which is how savers find tied weights."""
    if not _devices.is_xla_tensor(tensor):
        raise ValueError(f"expected an xla tensor, but got one on {tensor.device}")
    return int(tensor.untyped_storage()._cdata)


def _xla_get_default_device() -> str:
    return str(_devices.device())


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str] = (),
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    """Also computes all else that is pending on the tensors' devices."""
    for index in {tensor.get_device() for tensor in tensors if _devices.is_xla_tensor(tensor)}:
        lazuli.runtime.end_step(wait=wait, index=index)


def _get_xla_tensors_hlo(tensors: Sequence[torch.Tensor]) -> str:
    """As StableHLO."""
    return lazuli.runtime.stablehlo(tensors)


_get_xla_tensors_text = _get_xla_tensors_hlo


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    """As XLA writes it, or empty without SPMD. May end the step."""
    if not _devices.is_xla_tensor(tensor):
        raise ValueError(f"expected an xla tensor, but got one on {tensor.device}")
    return str(lazuli.sharding.sharding_of(tensor)) if lazuli.sharding.is_spmd() else ""


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"torch_xla._XLAC.{name} is private to PyTorch/XLA, and Lazuli does not implement it"
    )
