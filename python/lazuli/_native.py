"""Loads the core and the adapter. Calls that involve tensors are operators; the rest use ctypes."""

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import torch

import lazuli
from lazuli import _build, _c_api, _prebuilt, _torch_releases

# On import, before any other module trips over something that an older torch lacks.
_torch_releases.check(torch.__version__)


@functools.cache
def folder() -> Path:
    # An editable install leaves this file in the checkout, and puts what CMake builds in site-packages.
    for package in (*map(Path, lazuli.__path__), *(Path(entry, "lazuli") for entry in sys.path)):
        if (package / "native" / "liblazuli.so").exists():
            return (package / "native").absolute()
    raise ImportError("Lazuli's core, liblazuli.so, is missing. Install lazuli-xla, or run `make build`.")


def _load(library: Path, advice: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise ImportError(f"Lazuli could not load {library}: {error}. {advice}") from error


@functools.cache
def core() -> ctypes.CDLL:
    advice = "Install lazuli-xla again: from its sources, if the wheel was built for a newer system."
    return _c_api.declare(_load(folder() / "liblazuli.so", advice))


def load_adapter() -> ctypes.CDLL:
    """The wheel's own if it fits this torch and loads, and otherwise one that is built here."""
    core()
    try:
        return _prebuilt.load(folder())
    except OSError as error:
        why_not_prebuilt = str(error)
    try:
        library = _build.adapter_library(folder())
    except ImportError as error:
        raise ImportError(f"{error}\n{why_not_prebuilt}".rstrip()) from error.__cause__
    return _load(library, "Delete that file, and it will be built again.")


def register(adapter: ctypes.CDLL) -> None:
    adapter.lazuli_attach.restype = ctypes.c_char_p
    if refusal := adapter.lazuli_attach():
        raise RuntimeError(f"{refusal.decode()}\nIs PyTorch/XLA loaded too?")


@functools.cache
def _operator(name: str) -> Any:
    lazuli.attach()
    return getattr(torch.ops.lazuli, name).default


def call(name: str, *arguments: object) -> Any:
    """Calls one of the adapter's operators, without the GIL and unseen by the user's modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return _operator(name)(*arguments)
