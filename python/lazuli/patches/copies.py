"""Copying, saving and loading. torch takes an xla tensor to have no storage, and so treats each by itself."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lazuli import _native
from lazuli.patches import registry

# Any number that none of torch's own devices has.
_SERIALIZATION_PRIORITY = 47

# Those that were uploaded from a file as bytes, and have yet to get a tensor.
_loaded: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _view(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _has_xla_storage(tensor: Tensor) -> bool:
    """A subclass with a dispatch of its own, such as a fake tensor, only names its device."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.device.type == "xla" and not tensor.is_sparse


# ---- Storages ----


def _for_xla(name: str, method: Callable[..., Any]) -> None:
    @registry.around(UntypedStorage, name)
    def choose(original: Callable[..., Any], self: UntypedStorage, *args: Any) -> Any:
        return (method if self.device.type == "xla" else original)(self, *args)


def _clone(self: UntypedStorage) -> UntypedStorage:
    return _native.call("clone_storage", _view(self)).untyped_storage()  # type: ignore[no-any-return]


def _resize(self: UntypedStorage, size: int) -> UntypedStorage:
    _native.call("resize_storage", _view(self), size)
    return self


def _write_file(self: Any, *args: Any) -> None:
    self.cpu()._write_file(*args)


def _set_from_file(self: UntypedStorage, *args: Any) -> UntypedStorage:
    host: Any = torch.empty(self.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
    host._set_from_file(*args)
    _view(self).copy_(_view(host))
    return self


def _tag(storage: UntypedStorage) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    if not location.startswith("xla"):
        return None
    _loaded.add(restored := _view(storage).to(location).untyped_storage())
    return restored


# ---- Tensors ----


def _deepcopy(deepcopy: Callable[..., Tensor], self: Tensor, memo: dict[Any, Any]) -> Tensor:
    # A subclass's __torch_function__ leads back here.
    is_ours = not torch.overrides.has_torch_function_unary(self) and id(self) not in memo
    copy = deepcopy(self, memo)
    if is_ours and _has_xla_storage(self) and not (self.is_conj() or self.is_neg()):
        storage = self.untyped_storage().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        copy.data = _view(storage, self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())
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
        whole = tensor if is_all else _view(storage, tensor.dtype)
        whole.data.copy_(whole.cpu())
    return tensor


def install() -> None:
    torch.serialization.register_package(_SERIALIZATION_PRIORITY, _tag, _restore)  # type: ignore[arg-type]
    _for_xla("clone", _clone)
    _for_xla("resize_", _resize)
    _for_xla("_write_file", _write_file)
    _for_xla("_set_from_file", _set_from_file)
    registry.around(Tensor, "__deepcopy__")(_deepcopy)
    registry.around(Tensor, "_reduce_ex_internal")(_reduce)
    registry.around(torch._utils, "_rebuild_tensor")(_rebuild_tensor)
