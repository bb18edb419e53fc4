"""Loads the core and the adapter. Calls that neither wait nor fail use ctypes; the rest are operators."""

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import torch

import lazuli
from lazuli import _build, _torch_releases

# On import, before any other module trips over something that an older torch lacks.
_torch_releases.check(torch.__version__)

StorePut = ctypes.CFUNCTYPE(ctypes.c_bool, *(ctypes.c_void_p, ctypes.c_size_t) * 2)
StoreGet = ctypes.CFUNCTYPE(ctypes.c_int64, *(ctypes.c_void_p, ctypes.c_size_t) * 2)


class Store(ctypes.Structure):
    _fields_ = (("put", StorePut), ("get", StoreGet))


class RuntimeOptions(ctypes.Structure):
    _fields_ = (
        ("plugin_path", ctypes.c_char_p),
        ("missing_plugin_advice", ctypes.c_char_p),
        ("cpu_device_count", ctypes.c_int),
        ("cuda_folder", ctypes.c_char_p),
        ("memory_fraction", ctypes.c_float),
        ("has_one_gpu", ctypes.c_bool),
        ("gpu", ctypes.c_int),
        ("store", Store),
        ("process_index", ctypes.c_int),
        ("process_count", ctypes.c_int),
    )


class MetricSample(ctypes.Structure):
    _fields_ = (("time", ctypes.c_double), ("value", ctypes.c_double))


class Metric(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("is_counter", ctypes.c_bool),
        ("count", ctypes.c_int64),
        ("total", ctypes.c_double),
        ("sample_count", ctypes.c_int),
        ("samples", MetricSample * 1024),
    )


class Site(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int),
        ("name", ctypes.c_char_p),
        ("line", ctypes.c_char_p),
        ("count", ctypes.c_int64),
        ("total_ns", ctypes.c_int64),
        ("detail", ctypes.c_char * 2048),
    )


class TraceEvent(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int),
        ("device", ctypes.c_int),
        *((name, ctypes.c_char_p) for name in ("name", "line", "detail")),
        *((name, ctypes.c_int64) for name in ("start_ns", "end_ns", "number", "thread")),
    )


# From lazuli.h: the result type, then the argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "lz_status_release": (None, ctypes.c_void_p),
    "lz_status_message": (ctypes.c_char_p, ctypes.c_void_p),
    "lz_runtime_configure": (ctypes.c_void_p, ctypes.POINTER(RuntimeOptions)),
    "lz_runtime_set_disk_cache": (None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_bool),
    "lz_runtime_forget_programs": (None,),
    "lz_runtime_is_started": (ctypes.c_bool,),
    "lz_runtime_is_spmd": (ctypes.c_bool,),
    "lz_runtime_step_count": (ctypes.c_int64,),
    "lz_runtime_uncapped_step_count": (ctypes.c_int64,),
    "lz_runtime_set_eager": (ctypes.c_bool, ctypes.c_bool),
    "lz_thread_grouping": (ctypes.c_int,),
    "lz_thread_set_grouping": (None, ctypes.c_int),
    "lz_thread_is_eager": (ctypes.c_bool,),
    "lz_thread_swap_digest": (ctypes.c_uint64, ctypes.c_uint64),
    "lz_draft_end": (None,),
    "lz_recipe_release": (None, ctypes.c_void_p),
    "lz_op_at": (ctypes.c_void_p, ctypes.c_int),
    "lz_op_name": (ctypes.c_char_p, ctypes.c_void_p),
    "lz_op_overloads": (ctypes.c_char_p, ctypes.c_void_p),
    "lz_op_has_foreach": (ctypes.c_bool, ctypes.c_void_p),
    "lz_counter_add": (None, ctypes.c_char_p, ctypes.c_int64),
    "lz_metric_at": (ctypes.c_bool, ctypes.c_int, ctypes.POINTER(Metric)),
    "lz_metrics_clear": (None, ctypes.c_bool, ctypes.c_bool),
    "lz_site_at": (ctypes.c_bool, ctypes.c_int, ctypes.POINTER(Site)),
    "lz_sites_clear": (None,),
    "lz_trace_enable": (None, ctypes.c_bool),
    "lz_trace_take": (ctypes.c_int, ctypes.POINTER(TraceEvent), ctypes.c_int, ctypes.POINTER(ctypes.c_int64)),
}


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
    library = _load(folder() / "liblazuli.so", "Install lazuli-xla again.")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def load_adapter() -> ctypes.CDLL:
    core()
    return _load(_build.adapter_library(folder()), "Delete that file, and it will be built again.")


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
