"""lazuli.h for ctypes. The offline compiler's process uses this too, so it does not import torch."""

import ctypes
from typing import Any

MOST_DEVICES = 127  # PyTorch's device index is a signed byte.

StorePut = ctypes.CFUNCTYPE(ctypes.c_bool, *(ctypes.c_void_p, ctypes.c_size_t) * 2)
StoreGet = ctypes.CFUNCTYPE(ctypes.c_int64, *(ctypes.c_void_p, ctypes.c_size_t) * 2)


class Store(ctypes.Structure):
    _fields_ = (("put", StorePut), ("get", StoreGet))


class ClientOption(ctypes.Structure):
    TEXT, INTEGER, INTEGERS, FLOAT, BOOL = range(5)
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kind", ctypes.c_int),
        ("values", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
    )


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
        ("client_options", ctypes.POINTER(ClientOption)),
        ("client_option_count", ctypes.c_int),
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


class Topology(ctypes.Structure):
    _fields_ = (("device_count", ctypes.c_int), ("device_kind", ctypes.c_char * 64))


class DescribedGpus(ctypes.Structure):
    _fields_ = (("target_config", ctypes.c_char_p), ("count", ctypes.c_int), ("cuda_folder", ctypes.c_char_p))


class ProgramMemory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("inputs", "outputs", "shared", "scratch", "code"))


class MemoryStats(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("allocated", "total_allocated", "total_freed", "peak_allocated"),
            *("reserved", "peak_reserved", "limit", "free"),
        )
    )


class Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


class Collective(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int),
        ("reduction", ctypes.c_char_p),
        ("positions", ctypes.POINTER(ctypes.c_int64)),
        ("position_count", ctypes.c_int),
    )


ExportFiles = Bytes * 5

_TEXT, _INTS, _OUT_ADDRESS = ctypes.c_char_p, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_void_p)
# The argument types of the functions that return a status.
_FALLIBLE: dict[str, tuple[Any, ...]] = {
    "lz_setting_flag": (_TEXT, ctypes.c_bool, ctypes.POINTER(ctypes.c_bool)),
    "lz_file_append": (_TEXT, _TEXT),
    "lz_runtime_configure": (ctypes.POINTER(RuntimeOptions),),
    "lz_runtime_platform": (ctypes.POINTER(_TEXT),),
    "lz_runtime_backend": (ctypes.POINTER(_TEXT),),
    "lz_runtime_set_cpu_backend": (ctypes.c_int,),
    "lz_runtime_set_padding": (ctypes.c_int,),
    "lz_offline_write_programs": (_TEXT,),
    "lz_offline_write_gpu_programs": (_TEXT, ctypes.c_int),
    "lz_runtime_join": (_INTS, ctypes.c_int),
    "lz_runtime_span": (_INTS, _INTS, ctypes.c_int),
    "lz_runtime_hardware_count": (_INTS,),
    "lz_runtime_shard_uploads": (ctypes.POINTER(ctypes.c_int64), ctypes.c_int),
    "lz_device_print": (ctypes.c_int, _OUT_ADDRESS),
    "lz_device_id": (ctypes.c_int, _INTS),
    "lz_device_kind": (ctypes.c_int, _OUT_ADDRESS, ctypes.POINTER(ctypes.c_size_t)),
    "lz_device_memory_stats": (ctypes.c_int, ctypes.POINTER(MemoryStats)),
    "lz_device_reset_memory_stats": (ctypes.c_int, ctypes.c_bool, ctypes.c_bool),
    "lz_promise_poll": (ctypes.c_void_p, ctypes.POINTER(ctypes.c_bool)),
    "lz_promise_open": (ctypes.c_void_p, ctypes.c_bool, _OUT_ADDRESS, _OUT_ADDRESS),
    "lz_promise_join": (
        ctypes.c_void_p,
        ctypes.POINTER(Collective),
        ctypes.POINTER(ctypes.c_int64),
        ctypes.c_int,
    ),
    "lz_promise_keep": (ctypes.c_void_p,),
    "lz_offline_set_run": (ctypes.c_int,),
    "lz_offline_compiler_create": (_TEXT, _TEXT, ctypes.POINTER(Topology), _OUT_ADDRESS),
    "lz_offline_gpu_compiler_create": (_TEXT, ctypes.POINTER(DescribedGpus), _OUT_ADDRESS),
    "lz_offline_compile": (ctypes.c_void_p, _TEXT, ctypes.POINTER(ProgramMemory)),
    "lz_export_read": (_TEXT, ExportFiles),
    "lz_model_create": (ExportFiles, ctypes.c_int, _OUT_ADDRESS),
}
# For the others: the result type, then the argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "lz_status_release": (None, ctypes.c_void_p),
    "lz_status_message": (ctypes.c_char_p, ctypes.c_void_p),
    "lz_runtime_expect": (None, _TEXT, _TEXT),
    "lz_runtime_set_disk_cache": (None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_bool),
    "lz_runtime_set_int4_layout": (None, ctypes.c_int, ctypes.c_bool),
    "lz_runtime_forget_programs": (None,),
    "lz_runtime_program_count": (ctypes.c_int,),
    "lz_string_release": (None, ctypes.c_void_p),
    "lz_runtime_release_memory": (None,),
    "lz_runtime_fail_at_exit": (None,),
    "lz_runtime_is_started": (ctypes.c_bool,),
    "lz_runtime_is_spmd": (ctypes.c_bool,),
    "lz_runtime_step_count": (ctypes.c_int64,),
    "lz_runtime_uncapped_step_count": (ctypes.c_int64,),
    "lz_runtime_failure_count": (ctypes.c_int64,),
    "lz_runtime_set_eager": (ctypes.c_bool, ctypes.c_bool),
    "lz_thread_grouping": (ctypes.c_int,),
    "lz_thread_set_grouping": (None, ctypes.c_int),
    "lz_thread_is_eager": (ctypes.c_bool,),
    "lz_thread_swap_digest": (ctypes.c_uint64, ctypes.c_uint64),
    "lz_promise_break": (None, ctypes.c_void_p, _TEXT),
    "lz_capture_end": (None,),
    "lz_captured_graph_allow_apart": (None, ctypes.c_void_p),
    "lz_captured_graph_release": (None, ctypes.c_void_p),
    "lz_op_at": (ctypes.c_void_p, ctypes.c_int),
    "lz_op_name": (ctypes.c_char_p, ctypes.c_void_p),
    "lz_op_overloads": (ctypes.c_char_p, ctypes.c_void_p),
    "lz_op_has_foreach": (ctypes.c_bool, ctypes.c_void_p),
    "lz_export_files_release": (None, ExportFiles),
    "lz_model_release": (None, ctypes.c_void_p),
    "lz_counter_add": (None, ctypes.c_char_p, ctypes.c_int64),
    "lz_metric_at": (ctypes.c_bool, ctypes.c_int, ctypes.POINTER(Metric)),
    "lz_metrics_clear": (None, ctypes.c_bool, ctypes.c_bool),
    "lz_site_at": (ctypes.c_bool, ctypes.c_int, ctypes.POINTER(Site)),
    "lz_sites_clear": (None,),
    "lz_trace_enable": (None, ctypes.c_bool),
    "lz_trace_take": (ctypes.c_int, ctypes.POINTER(TraceEvent), ctypes.c_int, ctypes.POINTER(ctypes.c_int64)),
}


def declare(core: ctypes.CDLL) -> ctypes.CDLL:
    """Gives the library's functions their types. Those that fail then raise RuntimeError."""

    def raise_status(status: Any, *_: object) -> Any:
        if status:
            message = core.lz_status_message(status).decode(errors="replace")
            core.lz_status_release(status)
            raise RuntimeError(message)

    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(core, name)
        function.restype, function.argtypes = result, arguments
    for name, types in _FALLIBLE.items():
        function = getattr(core, name)
        function.restype, function.argtypes, function.errcheck = ctypes.c_void_p, types, raise_status
    return core
