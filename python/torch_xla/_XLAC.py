"""The functions of PyTorch/XLA's extension module that scripts and libraries call."""

from collections.abc import Sequence

import torch

import lazuli.runtime
import lazuli.sharding
from torch_xla import _devices, _transfer, backends
from torch_xla.debug import metrics

_xla_metrics_report = metrics.metrics_report
_xla_counter_names, _xla_counter_value = metrics.counter_names, metrics.counter_value
_get_executed_fallback_ops = metrics.executed_fallback_ops
_xla_set_mat_mul_precision = backends.set_mat_mul_precision
_xla_get_mat_mul_precision = backends.get_mat_mul_precision
_xla_runtime_is_initialized = lazuli.runtime.is_started
_xla_optimization_barrier_ = lazuli.runtime.barrier
_init_xla_lazy_backend = lazuli.attach


def _check(tensor: torch.Tensor) -> None:
    if not _devices.is_xla_tensor(tensor):
        raise ValueError(f"expected an xla tensor, but got one on {tensor.device}")


def _get_git_revs() -> dict[str, str]:
    """Lazuli has a version, but no commit."""
    return {"xla": f"lazuli-{lazuli.__version__}", "torch": torch.version.git_version}


def _xla_set_use_full_mat_mul_precision(use_full_mat_mul_precision: bool = True) -> None:
    backends.set_mat_mul_precision(backends.HIGHEST if use_full_mat_mul_precision else backends.DEFAULT)


def _xla_get_devices() -> list[str]:
    return [str(device) for device in _devices.devices()]


def _xla_real_devices(devices: Sequence[_devices.Device] | None = None) -> list[str]:
    """The hardware behind some devices, by default all, such as "CPU:0"."""
    names = _devices.real_devices()
    return [names[_devices.resolve(device).index] for device in devices] if devices else names


def _xla_tensors_from_aten(tensors: Sequence[torch.Tensor], devices: Sequence[str]) -> list[torch.Tensor]:
    return [
        _transfer.to_device(tensor, _devices.resolve(name))
        for tensor, name in zip(tensors, devices, strict=True)
    ]


def _replace_xla_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    _check(tensor)
    _check(source)
    tensor.data = source.detach().clone()
    return tensor


def _get_xla_tensor_dimension_size(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    _check(tensor)
    return torch.tensor(tensor.size(dim), dtype=torch.int32, device=tensor.device)


def _get_xla_tensor_shape_type(tensor: torch.Tensor) -> str:
    """XLA's name for its dtype, such as "bf16"."""
    _check(tensor)
    name = str(tensor.dtype).removeprefix("torch.").replace("_", "")
    for long, short in (("bool", "pred"), ("float", "f"), ("complex", "c"), ("uint", "u"), ("int", "s")):
        name = name.replace(long, short)
    return name


def _get_xla_tensor_debug_info(tensor: torch.Tensor) -> str:
    if not _devices.is_xla_tensor(tensor):
        return "Not a XLATensor\n"
    return (
        f"TensorID: {_xla_get_tensor_id(tensor)}\nDevice: {tensor.device}\n"
        f"XLA Shape: {_get_xla_tensor_shape_type(tensor)}[{','.join(map(str, tensor.shape))}]\n"
        f"Program:\n{lazuli.runtime.stablehlo([tensor])}"
    )


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage, which is how savers find tied weights."""
    _check(tensor)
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
    _check(tensor)
    return str(lazuli.sharding.sharding_of(tensor)) if lazuli.sharding.is_spmd() else ""


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"torch_xla._XLAC.{name} is private to PyTorch/XLA, and Lazuli does not implement it"
    )
