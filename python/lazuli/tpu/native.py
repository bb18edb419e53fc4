"""What a TPU needs of lazuli.h. The compiler's process uses this too, and has no need of torch."""

import ctypes
from typing import Any


class Topology(ctypes.Structure):
    _fields_ = (("device_count", ctypes.c_int), ("device_kind", ctypes.c_char * 64))


class ProgramMemory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("inputs", "outputs", "shared", "scratch", "code"))


_STATUS, _TEXT, _INTS = ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int)
# The result type, then the argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "lz_status_release": (None, _STATUS),
    "lz_status_message": (_TEXT, _STATUS),
    "lz_runtime_expect": (None, _TEXT, _TEXT),
    "lz_runtime_platform": (_STATUS, ctypes.POINTER(_TEXT)),
    "lz_device_id": (_STATUS, ctypes.c_int, _INTS),
    "lz_runtime_join": (_STATUS, _INTS, ctypes.c_int),
    "lz_offline_write_programs": (None, _TEXT),
    "lz_offline_compiler_create": (_STATUS, _TEXT, _TEXT, ctypes.POINTER(Topology), ctypes.c_void_p),
    "lz_offline_compile": (_STATUS, ctypes.c_void_p, _TEXT, ctypes.POINTER(ProgramMemory)),
}


def call(core: ctypes.CDLL, name: str, *arguments: object) -> None:
    """Without the GIL. Raises the status that the function returns."""
    if status := _declared(core, name)(*arguments):
        message = _declared(core, "lz_status_message")(status).decode(errors="replace")
        _declared(core, "lz_status_release")(status)
        raise RuntimeError(message)


def _declared(core: ctypes.CDLL, name: str) -> Any:
    function = core[name]
    function.restype, *arguments = _SIGNATURES[name]
    function.argtypes = arguments
    return function
