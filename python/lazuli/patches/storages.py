"""The methods of a storage that would use its address. An xla storage has none that can be read."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lazuli import _native
from lazuli.patches import registry


def view_of(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _for_xla(name: str, method: Callable[..., Any]) -> None:
    @registry.around(UntypedStorage, name)
    def choose(original: Callable[..., Any], self: UntypedStorage, *args: Any) -> Any:
        return (method if self.device.type == "xla" else original)(self, *args)


def _on_the_host(name: str) -> None:
    """For a method that changes the bytes."""

    def method(self: UntypedStorage, *args: Any) -> Any:
        host = view_of(self).cpu()
        result = getattr(host.untyped_storage(), name)(*args)
        view_of(self).copy_(host)
        return None if result is None else self

    _for_xla(name, method)


def _new(new: Callable[..., UntypedStorage], cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    device = kwargs.get("device")
    if cls is not UntypedStorage or device is None or torch.device(device).type != "xla":
        return new(cls, *args, **kwargs)
    host = new(cls, *args, **{**kwargs, "device": "meta" if args and isinstance(args[0], int) else "cpu"})
    if host.device.type == "meta":
        return torch.empty(host.nbytes(), dtype=torch.uint8, device=device).untyped_storage()
    return view_of(host).to(device).untyped_storage()


def _getitem(self: UntypedStorage, index: Any) -> Any:
    if not isinstance(index, slice):
        return super(UntypedStorage, self).__getitem__(index)  # type: ignore[no-untyped-call]
    part = range(self.nbytes())[index]
    if part.step != 1:
        raise RuntimeError(f"a slice of a storage must have a step of 1, not {part.step}")
    return _native.call("slice_storage", view_of(self), part.start, len(part)).untyped_storage()


def _delitem(self: UntypedStorage, index: Any) -> None:
    raise TypeError("the elements of a storage cannot be deleted")


def _iter(self: UntypedStorage) -> Iterator[int]:
    """Or each byte would be a transfer."""
    return iter(view_of(self).tolist())


def _clone(self: UntypedStorage) -> UntypedStorage:
    return _native.call("clone_storage", view_of(self)).untyped_storage()  # type: ignore[no-any-return]


def _resize(self: UntypedStorage, size: int) -> UntypedStorage:
    _native.call("resize_storage", view_of(self), size)
    return self


def _write_file(self: Any, *args: Any) -> None:
    self.cpu()._write_file(*args)


def install() -> None:
    registry.around(UntypedStorage, "__new__")(_new)
    _for_xla("__getitem__", _getitem)
    _for_xla("__delitem__", _delitem)
    _for_xla("__iter__", _iter)
    _for_xla("clone", _clone)
    _for_xla("resize_", _resize)
    _for_xla("_write_file", _write_file)
    _on_the_host("_set_from_file")
    _on_the_host("_byteswap")
