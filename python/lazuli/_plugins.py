"""Chooses the PJRT plugin from the environment, as it is when the runtime starts."""

import ctypes
import os
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from lazuli import _cuda, _disk_cache, _native
from lazuli.ranks import gpus, place

_MAX_DEVICES = 127  # PyTorch's device index is a signed byte.


class _Platform(NamedTuple):
    # Under site-packages. The packages are not imported: JAX's would import JAX.
    libraries: tuple[str, ...]
    package: str


_PLATFORMS = {
    "CPU": _Platform(("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",), "xla-cpu-pjrt"),
    "CUDA": _Platform(
        (
            "jax_plugins/xla_cuda13/xla_cuda_plugin.so",
            "jax_plugins/xla_cuda12/xla_cuda_plugin.so",
            "xla_plugins/xla_cuda13_pjrt/xla_gpu_pjrt.so",
        ),
        '"lazuli-xla[cuda]"',
    ),
    "TPU": _Platform(("libtpu/libtpu.so",), "libtpu"),
}


_starting = threading.RLock()


def _installed(platform: _Platform) -> Path | None:
    candidates = (Path(entry, library) for library in platform.libraries for entry in sys.path)
    return next((path.absolute() for path in candidates if path.is_file()), None)


def platform() -> str:
    """What PJRT_DEVICE asks for, or else the device that is present. Starts nothing."""
    if device := os.environ.get("PJRT_DEVICE", "").upper():
        return "CUDA" if device == "GPU" else device
    has_gpu = not os.environ.get("PJRT_LIBRARY_PATH") and _cuda.gpu_count() and _installed(_PLATFORMS["CUDA"])
    return "CUDA" if has_gpu else "CPU"


def find_plugin() -> Path:
    device = platform()
    for variable in ("PJRT_LIBRARY_PATH", *(["TPU_LIBRARY_PATH"] if device == "TPU" else [])):
        if path := os.environ.get(variable):
            if not Path(path).is_file():
                raise RuntimeError(f"{variable} is {path}, which is not a file")
            return Path(path).absolute()
    if device not in _PLATFORMS:
        raise RuntimeError(
            f"PJRT_DEVICE is {device}; it can be {', '.join(_PLATFORMS)}. "
            "For any other device, set PJRT_LIBRARY_PATH to its PJRT plugin."
        )
    if found := _installed(_PLATFORMS[device]):
        return found
    raise RuntimeError(
        f"The PJRT plugin for {device} is not installed. Run `pip install {_PLATFORMS[device].package}`, "
        "or set PJRT_LIBRARY_PATH to a plugin."
    )


def cpu_device_count() -> int:
    text = os.environ.get("CPU_NUM_DEVICES") or "1"
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_DEVICES:
        raise RuntimeError(f"CPU_NUM_DEVICES is {text!r}; it must be a number from 1 to {_MAX_DEVICES}")
    return int(text)


def rank_count() -> int:
    """How many ranks `spawn` starts by default: one for each device."""
    return max(1, _cuda.gpu_count()) if platform() == "CUDA" else cpu_device_count()


def _add_cuda_options(options: _native.RuntimeOptions, plugin: Path) -> None:
    identifiers = _cuda.start_driver(plugin)
    _cuda.check_libraries(plugin)
    if toolkit := _cuda.find_toolkit():
        options.cuda_folder = os.fsencode(toolkit)
    options.memory_fraction = _cuda.memory_fraction()
    if place.of_process().size > 1:
        gpus.choose_and_join(options, identifiers)
    if not os.environ.get("PJRT_DEVICE") and place.of_process().rank == 0:
        print("lazuli: running on the GPU. PJRT_DEVICE=CPU would choose the CPU.", file=sys.stderr)


def start() -> None:
    core = _native.core()
    with _starting:
        if core.lz_runtime_is_started():
            return
        _disk_cache.configure()
        place.share_cores()
        # In a job of several processes CPU_NUM_DEVICES counts the ranks, and each has one device.
        count = 1 if place.of_process().size > 1 else cpu_device_count()
        plugin = find_plugin()
        options = _native.RuntimeOptions(os.fsencode(plugin), None, count)
        is_cuda = platform() == "CUDA"
        if is_cuda:
            _add_cuda_options(options, plugin)
        # This fails only in a forked child, where the next call says why.
        core.lz_status_release(core.lz_runtime_configure(options))
        # Through ctypes, which lets go of the GIL: the plugin's threads need that to reach the store.
        if is_cuda and (status := core.lz_device_count(ctypes.c_int())):
            message = core.lz_status_message(status).decode(errors="replace")
            core.lz_status_release(status)
            raise RuntimeError(message)
