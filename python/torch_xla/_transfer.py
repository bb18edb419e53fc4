"""Moving the tensors inside batches, state dicts and other objects between the host and the device."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from torch_xla._devices import is_xla_tensor
from torch_xla._nests import map_tensors


def check_sharding(sharding: Any) -> None:
    for spec in sharding.values() if isinstance(sharding, Mapping) else [sharding]:
        if spec is not None and not hasattr(spec, "fitted_to"):
            raise TypeError(
                f"input_sharding takes a ShardingSpec or a dict of them, not {type(spec).__name__}"
            )


def to_device(data: Any, device: torch.device, sharding: Any = None) -> Any:
    """`data` with its CPU tensors uploaded, each as a new leaf.

    `sharding` is a ShardingSpec for the tensors that it fits, or a dict with one for some keys of `data`.
    """
    if isinstance(sharding, Mapping):
        if not isinstance(data, Mapping):
            raise ValueError(
                f"input_sharding is a dict, so each batch must be one, not a {type(data).__name__}"
            )
        sharded: Any = copy.copy(data)
        for key, value in data.items():
            sharded[key] = to_device(value, device, sharding.get(key))
        return sharded

    def upload(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor
        if sharding is not None and (spec := sharding.fitted_to(tensor)):
            return _dressed_as(tensor, spec.upload(tensor.detach(), device))
        return _dressed_as(tensor, tensor.detach().to(device))

    return map_tensors(data, upload)


class HostCopier:
    """Copies xla tensors to the CPU a storage at a time, so that tensors that shared memory still do."""

    def __init__(self) -> None:
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_xla_tensor(tensor):
            return tensor
        if tensor.is_sparse:
            return _dressed_as(tensor, tensor.detach().cpu())
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            all_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._storages[storage] = all_bytes.cpu().untyped_storage()
        result = torch.empty(0, dtype=tensor.dtype, device="cpu")
        result.set_(self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(result, tensor.is_conj())
        torch._C._set_neg(result, tensor.is_neg())
        return _dressed_as(tensor, result)


def _dressed_as(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` with the class, such as Parameter, the attributes and the `requires_grad` of `original`."""
    result = values if type(values) is type(original) else values.as_subclass(type(original))
    vars(result).update(vars(original))
    return result.requires_grad_(original.requires_grad)
