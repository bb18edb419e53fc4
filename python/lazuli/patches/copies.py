"""Copying, saving and loading. torch takes an xla tensor to have no storage, and so treats each by itself."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lazuli.patches import registry
from lazuli.patches.storages import view_of

# Any number that none of torch's own devices has.
_SERIALIZATION_PRIORITY = 47

# Those that were uploaded from a file as bytes, and have yet to get a tensor.
_loaded: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _has_xla_storage(tensor: Tensor) -> bool:
    """A subclass with a dispatch of its own, such as a fake tensor, only names its device."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.device.type == "xla" and not tensor.is_sparse


# ---- Storages ----


def _tag(storage: UntypedStorage) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    if not location.startswith("xla"):
        return None
    _loaded.add(restored := view_of(storage).to(location).untyped_storage())
    return restored


# ---- Tensors ----


def _deepcopy(deepcopy: Callable[..., Tensor], self: Tensor, memo: dict[Any, Any]) -> Tensor:
    # A subclass's __torch_function__ leads back here.
    is_ours = not torch.overrides.has_torch_function_unary(self) and id(self) not in memo
    copy = deepcopy(self, memo)
    if is_ours and _has_xla_storage(self) and not (self.is_conj() or self.is_neg()):
        storage = self.untyped_storage().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        copy.data = view_of(storage, self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())
    return copy


def _reduce(reduce: Callable[..., Any], self: Tensor, protocol: int) -> Any:
    """As for a CPU tensor, so that the file opens without Lazuli, given a `map_location`."""
    if self.is_sparse and self.device.type == "xla":
        parts = (self._indices(), self._values(), self.shape, self.is_coalesced())
        return torch._utils._rebuild_sparse_tensor, (self.layout, parts)
    if not _has_xla_storage(self):
        return reduce(self, protocol)
    torch.utils.hooks.warn_if_has_hooks(self)
    view: Any = (self.storage_offset(), tuple(self.shape), self.stride(), self.requires_grad, OrderedDict())
    lazy_bits = torch._utils.get_tensor_metadata(self)  # type: ignore[no-untyped-call]
    if self.dtype in torch.storage._new_dtypes():
        return torch._utils._rebuild_tensor_v3, (self.untyped_storage(), *view, self.dtype, lazy_bits)
    return torch._utils._rebuild_tensor_v2, (self._typed_storage(), *view, lazy_bits)  # type: ignore[no-untyped-call]


def _rebuild_tensor(rebuild: Callable[..., Tensor], *args: Any) -> Tensor:
    """Uploads a loaded storage again in its dtype, or every step would start by converting its bytes."""
    tensor = rebuild(*args)
    if _has_xla_storage(tensor) and (storage := tensor.untyped_storage()) in _loaded:
        _loaded.discard(storage)
        is_all = tensor.nbytes == storage.nbytes() and torch.ops.aten.is_non_overlapping_and_dense(tensor)
        whole = tensor if is_all else view_of(storage, tensor.dtype)
        whole.data.copy_(whole.cpu())
    return tensor


def install() -> None:
    torch.serialization.register_package(_SERIALIZATION_PRIORITY, _tag, _restore)  # type: ignore[arg-type]
    registry.around(Tensor, "__deepcopy__")(_deepcopy)
    registry.around(Tensor, "_reduce_ex_internal")(_reduce)
    registry.around(torch._utils, "_rebuild_tensor")(_rebuild_tensor)
