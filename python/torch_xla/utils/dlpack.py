"""Tensors to and from other libraries, by DLPack. On a GPU nothing passes through the host.

Both directions copy: a step may reuse a tensor's memory, and reads its inputs later than the script does.
"""

from typing import Any

import torch
import torch.utils.dlpack

import lazuli.runtime
from torch_xla import _devices


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """A capsule with the tensor's values: on its GPU, or else on the host. Ends the step."""
    if not _devices.is_xla_tensor(xla_tensor):
        raise ValueError(f"expected an xla tensor, but got one on {xla_tensor.device}")
    target = lazuli.runtime.gpu_of(xla_tensor.device.index) or "cpu"
    return torch._C._to_dlpack(xla_tensor.detach().to(target).resolve_conj().resolve_neg())


def from_xla_cuda_to_cuda(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on PyTorch's device for the same GPU."""
    if not _devices.is_xla_tensor(tensor) or (gpu := lazuli.runtime.gpu_of(tensor.device.index)) is None:
        raise ValueError(f"expected an xla tensor on a GPU, but got one on {tensor.device} that is not")
    return tensor.detach().to(gpu)


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """From a capsule or an object with `__dlpack__`, to the xla device on its GPU, or the current one."""
    source = torch.utils.dlpack.from_dlpack(ext_tensor)
    same_gpu = (
        device for device in _devices.devices() if lazuli.runtime.gpu_of(device.index) == source.device
    )
    return source.to(next(same_gpu, _devices.device()))
