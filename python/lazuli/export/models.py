"""Reads and runs exports through the core, as a C program does."""

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lazuli import _native, runtime
from lazuli.export.files import Files


class _Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


_NativeFiles = _Bytes * len(Files._fields)  # lz_export_files


@functools.cache
def _core() -> ctypes.CDLL:
    core, address = _native.core(), ctypes.c_void_p
    for function, result, arguments in (
        (core.lz_export_read, address, [ctypes.c_char_p, _NativeFiles]),
        (core.lz_export_files_release, None, [_NativeFiles]),
        (core.lz_model_create, address, [_NativeFiles, ctypes.c_int, ctypes.POINTER(address)]),
        (core.lz_model_release, None, [address]),
    ):
        function.restype, function.argtypes = result, arguments
    return core


def _check(status: int | None) -> None:
    if status:
        message = _core().lz_status_message(status).decode(errors="replace")
        _core().lz_status_release(status)
        raise RuntimeError(message)


def read(folder: Path) -> Files:
    files = _NativeFiles()
    _check(_core().lz_export_read(os.fsencode(folder), files))
    try:
        # Not string_at, which stops at 2 GiB.
        return Files(*((ctypes.c_char * f.size).from_address(f.data).raw if f.size else b"" for f in files))
    finally:
        _core().lz_export_files_release(files)


class Model:
    def __init__(self, files: Files, index: int) -> None:
        runtime.device_count()  # Chooses the plugin.
        self._device = torch.device("xla", index)
        self._is_updated = [entry.get("is_updated", False) for entry in files.described()["inputs"]]
        borrowed = _NativeFiles(*(_Bytes(ctypes.cast(file, ctypes.c_void_p), len(file)) for file in files))  # type: ignore[arg-type]
        self._address = ctypes.c_void_p()
        _check(_core().lz_model_create(borrowed, index, self._address))
        weakref.finalize(self, _core().lz_model_release, self._address).atexit = False

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Inputs may be on any device."""
        updated = [tensor for tensor, flag in zip(inputs, self._is_updated, strict=True) if flag]
        for tensor in updated:
            if not tensor.is_xla and sum(map(functools.partial(torch._C._is_alias_of, tensor), inputs)) > 1:
                raise RuntimeError("the export writes to an input that shares its memory with another")
        moved = [tensor.detach() if tensor.is_xla else tensor.detach().to(self._device) for tensor in inputs]
        outputs: list[Tensor] = _native.call("run_model", self._address.value, self._device.index, moved)
        for tensor, result, flag in zip(inputs, moved, self._is_updated, strict=True):
            if flag and not tensor.is_xla:
                tensor.detach().copy_(result)
        torch.autograd.graph.increment_version(updated)
        return outputs
