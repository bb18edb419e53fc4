"""Chooses the PJRT plugin from the environment, as it is when the runtime starts."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lazuli
from lazuli import _c_api, _cuda, _device_plugins, _disk_cache, _exit, _native, _settings, sharding
from lazuli.offline import programs
from lazuli.ranks import gpus, place, spanning, tpus
from lazuli.tpu import chips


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
    "TPU": _Platform(("libtpu/libtpu.so",), '"lazuli-xla[tpu]"'),
}

_HALF = 'use torch.autocast("xla", torch.float16), or XLA_USE_BF16=1'
# PyTorch/XLA's flags that do nothing here, each with what serves its purpose.
_UNUSED_FLAGS = {
    "XLA_USE_F16": _HALF,
    "XLA_USE_FP16": _HALF,
    "XLA_DOWNCAST_FP16": _HALF,
    "XLA_USE_32BIT_LONG": "make the tensors torch.int32",
}


class NotInstalledError(RuntimeError):
    pass


_starting = threading.RLock()


def _installed(platform: _Platform) -> Path | None:
    candidates = (Path(entry, library) for library in platform.libraries for entry in sys.path)
    return next((path.absolute() for path in candidates if path.is_file()), None)


def _is_libtpu(path: str | Path) -> bool:
    return Path(path).name.startswith("libtpu")


def platform() -> str:
    """What PJRT_DEVICE asks for, or else the device that is present. Starts nothing."""
    if programs.are_wanted():  # Also if the script itself asks for an accelerator.
        return "CPU"
    if device := _settings.text("PJRT_DEVICE").upper():
        return "CUDA" if device == "GPU" else device
    if path := _settings.text("PJRT_LIBRARY_PATH"):
        return "TPU" if _is_libtpu(path) else "CPU"
    if chips.count() and (_settings.text("TPU_LIBRARY_PATH") or _installed(_PLATFORMS["TPU"])):
        return "TPU"
    return "CUDA" if _cuda.gpu_count() and _installed(_PLATFORMS["CUDA"]) else "CPU"


def _other_maker(device: str) -> _device_plugins.DevicePlugin | None:
    return None if device in _PLATFORMS else _device_plugins.find(device)


def find_plugin(device: str | None = None) -> Path:
    """By default for `platform()`."""
    device = device or platform()
    variables = ("PJRT_LIBRARY_PATH", *(["TPU_LIBRARY_PATH"] if device == "TPU" else []))
    for variable in () if programs.are_wanted() else variables:
        if path := _settings.text(variable):
            if not Path(path).is_file():
                raise RuntimeError(f"{variable} is {path}, which is not a file")
            if _is_libtpu(path) and device != "TPU":
                raise RuntimeError(f"PJRT_DEVICE is {device}, but {variable} is {path}, which is for a TPU")
            return Path(path).absolute()
    if other := _other_maker(device):
        if not (library := Path(other.library_path())).is_file():
            raise RuntimeError(f"the plugin of PJRT_DEVICE={device} is {library}, which is not a file")
        return library.absolute()
    if device not in _PLATFORMS:
        raise RuntimeError(
            f"PJRT_DEVICE is {device}; it can be {', '.join(_PLATFORMS)}. "
            "For any other device, set PJRT_LIBRARY_PATH to its PJRT plugin."
        )
    if found := _installed(_PLATFORMS[device]):
        return found
    raise NotInstalledError(
        f"The PJRT plugin for {device} is not installed. Run `pip install {_PLATFORMS[device].package}`, "
        "or set PJRT_LIBRARY_PATH to a plugin."
    )


def _device_count(variable: str, default: int) -> int:
    text = _settings.text(variable) or str(default)
    if not text.isdecimal() or not 1 <= int(text) <= _c_api.MOST_DEVICES:
        raise RuntimeError(f"{variable} is {text!r}; it must be a number from 1 to {_c_api.MOST_DEVICES}")
    return int(text)


def cpu_device_count() -> int:
    return _device_count("CPU_NUM_DEVICES", 1)


def rank_count() -> int:
    """How many ranks `spawn` starts on this host by default: one for each device."""
    if platform() == "TPU":
        return len(chips.visible())
    if platform() == "CUDA":
        return _device_count("GPU_NUM_DEVICES", max(1, _cuda.gpu_count()))
    return other.physical_chip_count() if (other := _other_maker(platform())) else cpu_device_count()


def _add_cuda_options(options: _c_api.RuntimeOptions, plugin: Path) -> None:
    visible = _cuda.start_driver(plugin)
    _cuda.check_libraries(plugin)
    if toolkit := _cuda.find_toolkit({gpu.compute_capability for gpu in visible}):
        options.cuda_folder = os.fsencode(toolkit)
    options.memory_fraction = _cuda.memory_fraction()
    if place.of_process().size > 1:
        gpus.choose_and_join(options, [gpu.identifier for gpu in visible])
    if place.shares_device:
        spanning.require_joined_devices()


def _expected_platform(device: str) -> str:
    """A path may name any plugin, unless PJRT_DEVICE names a device too."""
    is_guess = device == "CPU" and not _settings.text("PJRT_DEVICE") and _settings.text("PJRT_LIBRARY_PATH")
    return "" if is_guess or device == "LIBRARY" or _other_maker(device) else device.lower()


def _notices(running_on: str) -> Iterator[str]:
    if old := sorted(name for name in os.environ if name.startswith("XRT_")):
        yield f"{', '.join(old)}: XRT's settings have no effect. PJRT_DEVICE=TPU chooses this host's TPU."
    if _settings.text("PJRT_DEVICE") or programs.are_wanted():
        return
    if _settings.text("PJRT_LIBRARY_PATH"):
        yield f"running on the '{running_on}' plugin that PJRT_LIBRARY_PATH names."
    elif running_on != "cpu":
        kind = "GPU" if running_on == "cuda" else "TPU"
        yield f"running on the {kind}. PJRT_DEVICE=CPU would choose the CPU."
    elif cause := chips.lack_of_access():
        yield f"running on the CPU: {cause}"
    elif chips.count() or _cuda.gpu_count():
        package = _PLATFORMS["TPU" if chips.count() else "CUDA"].package
        yield f"running on the CPU. To use this host's accelerator, run `pip install {package}`."


def start() -> None:
    core = _native.core()
    with _starting:
        if core.lz_runtime_is_started():
            return
        _disk_cache.configure()
        device = platform()
        unused = [
            f"{name} has no effect: {use}." for name, use in _UNUSED_FLAGS.items() if _settings.flag(name)
        ]
        if _settings.flag("XLA_AUTO_SPMD"):
            sharding.use_spmd(auto=True)
        if other := _other_maker(device):
            _device_plugins.configure(other, place.of_process().local_rank, place.of_process().local_size)
        spanning.prepare(device)
        place.share_cores()
        # In a job of several processes CPU_NUM_DEVICES counts the ranks, and each has one device.
        count = 1 if place.of_process().size > 1 else cpu_device_count()
        options = _c_api.RuntimeOptions(cpu_device_count=count)
        try:
            options.plugin_path = os.fsencode(find_plugin(device))
        except NotInstalledError as error:
            if device != "CPU":  # The CPU's executor needs none.
                raise
            options.missing_plugin_advice = str(error).encode()
        if device == "CUDA":
            _add_cuda_options(options, find_plugin(device))
        elif device == "TPU":
            tpus.prepare()
        elif (other or _settings.text("PJRT_LIBRARY_PATH")) and not chips.count():
            os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # It might be libtpu, renamed.
        # This fails only in a forked child, where the next call says why.
        with contextlib.suppress(RuntimeError):
            core.lz_runtime_configure(options)
        core.lz_runtime_expect(_expected_platform(device).encode(), lazuli.__version__.encode())
        # This starts it without the GIL, which the plugin's threads need in order to reach the store.
        running_on = ctypes.c_char_p()
        core.lz_runtime_platform(running_on)
        _exit.watch_child()
        if device == "TPU":
            tpus.join()
        spanning.span()
        if programs.are_wanted():
            programs.start_writing(core)
        if place.of_process().rank == 0:
            for notice in *unused, *_notices((running_on.value or b"").decode(errors="replace")):
                print(f"lazuli: {notice}", file=sys.stderr)
