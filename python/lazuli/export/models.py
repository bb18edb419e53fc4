"""Reads and runs exports through the core, as a C program does."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lazuli import _c_api, _native, runtime
from lazuli.export.files import Files, memory_of


def read(folder: Path) -> Files:
    files = _c_api.ExportFiles()
    _native.core().lz_export_read(os.fsencode(folder), files)
    try:
        # Not string_at, which stops at 2 GiB.
        return Files(*((ctypes.c_char * f.size).from_address(f.data).raw if f.size else b"" for f in files))
    finally:
        _native.core().lz_export_files_release(files)


class Model:
    def __init__(self, files: Files, index: int) -> None:
        runtime.device_count()  # Chooses the plugin.
        self._device = torch.device("xla", index)
        self._is_updated = [entry.get("is_updated", False) for entry in files.described()["inputs"]]
        addresses = (ctypes.cast(ctypes.c_char_p(file or None), ctypes.c_void_p) for file in files)
        borrowed = _c_api.ExportFiles(*map(_c_api.Bytes, addresses, map(len, files)))
        self._address = ctypes.c_void_p()
        _native.core().lz_model_create(borrowed, index, self._address)
        weakref.finalize(self, _native.core().lz_model_release, self._address).atexit = False

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Takes tensors on any device."""
        moved = [
            t if t.is_xla and not t.requires_grad else t.detach().to(t.device if t.is_xla else self._device)
            for t in inputs
        ]
        if not any(self._is_updated):
            return self._run(moved)
        updated = list(itertools.compress(inputs, self._is_updated))
        # The core checks those on xla, but gets a copy of each of the others.
        memories = [memory_of(tensor) for tensor in inputs]
        if any(not tensor.is_xla and memories.count(memory_of(tensor)) > 1 for tensor in updated):
            raise RuntimeError("the export writes to an input that shares its memory with another")
        outputs = self._run(moved)
        for tensor, result in zip(updated, itertools.compress(moved, self._is_updated), strict=True):
            if not tensor.is_xla:
                tensor.detach().copy_(result)
        torch.autograd.graph.increment_version(updated)
        return outputs

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = _native.call("run_model", self._address.value, self._device.index, inputs)
        return outputs
