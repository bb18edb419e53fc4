"""What the CUDA plugin needs of the machine, checked first, since XLA would abort or say little."""

import ctypes
import itertools
import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from lazuli import _settings

_INSTALL = 'Run `pip install "lazuli-xla[cuda]"`'
_OR_CPU = "or set PJRT_DEVICE=CPU to run without a GPU"
_TOOLKIT_FILES = ("bin/ptxas", "nvvm/libdevice/libdevice.10.bc")
_SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_DEVICE_FILES = Path("/dev")
_DRIVER = "libcuda.so.1"
# Of CUDA 13, with the wheels that have them. PyPI's torch brings them all.
_LIBRARIES = {
    "libcudart.so.13": "nvidia-cuda-runtime",
    "libcublas.so.13": "nvidia-cublas",
    "libcudnn.so.9": "nvidia-cudnn-cu13",
}


def gpu_count() -> int:
    """Without starting CUDA, which a process that forks its ranks must not do."""
    count = len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    names = itertools.takewhile(lambda name: name.strip() and name[0] != "-", visible.split(","))
    return min(count, len(list(names)))


def _major_version(plugin: Path) -> int | None:
    return next((version for version in (12, 13) if f"cuda{version}" in plugin.parent.name), None)


def start_driver(plugin: Path) -> list[str]:
    """Returns an identifier for each visible GPU."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise RuntimeError(f"NVIDIA's driver was not found ({error}). Install it, {_OR_CPU}.") from None
    count, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    if (code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        driver.cuGetErrorString(code, ctypes.byref(name))
        reason = (name.value or b"unknown error").decode()
        raise RuntimeError(
            f"NVIDIA's driver offers no GPU: {reason}. Check `nvidia-smi` and "
            f"CUDA_VISIBLE_DEVICES, and that the process was not forked after it used CUDA; {_OR_CPU}."
        )
    driver.cuDriverGetVersion(ctypes.byref(version))
    if (supported := version.value // 1000) < (needed := _major_version(plugin) or 0):
        raise RuntimeError(
            f"The plugin needs CUDA {needed}, but NVIDIA's driver supports only CUDA {supported}. Update it."
        )
    identifiers = [ctypes.create_string_buffer(16) for _ in range(count.value)]
    for index, identifier in enumerate(identifiers):
        driver.cuDeviceGetUuid_v2(identifier, index)
    return [identifier.raw.hex() for identifier in identifiers]


def check_libraries(plugin: Path) -> None:
    for library, package in _LIBRARIES.items() if _major_version(plugin) == 13 else ():
        # The plugin looks in the wheels beside it, and then where the system's loader does.
        if not any(plugin.parents[2].glob(f"nvidia/*/lib/{library}")):
            try:
                ctypes.CDLL(library)
            except OSError:
                raise RuntimeError(
                    f"The CUDA plugin needs {library}, which was not found. Run `pip install {package}`, "
                    "or install a torch that was built for CUDA 13."
                ) from None


def _toolkit_candidates() -> Iterator[Path]:
    for wheel in ("nvidia/cu13", "nvidia/cuda_nvcc"):
        yield from (Path(entry, wheel).absolute() for entry in sys.path)
    yield from (Path(_settings.text(name)) for name in ("CUDA_HOME", "CUDA_ROOT") if _settings.text(name))
    if assembler := shutil.which("ptxas"):
        yield Path(assembler).resolve().parents[1]
    yield _SYSTEM_TOOLKIT


def find_toolkit() -> Path | None:
    """The folder with ptxas and libdevice, or None if the user has told XLA."""
    if "xla_gpu_cuda_data_dir" in os.environ.get("XLA_FLAGS", ""):
        return None
    for folder in _toolkit_candidates():
        if all((folder / file).is_file() for file in _TOOLKIT_FILES):
            return folder
    raise RuntimeError(
        f"XLA compiles for a GPU with ptxas and libdevice, which were not found. {_INSTALL}, "
        "or set CUDA_HOME to a CUDA toolkit."
    )


def memory_fraction() -> float:
    """0 leaves the choice to the core."""
    if not (text := _settings.text("PJRT_ALLOCATOR_FRACTION")):
        return 0
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction <= 1:
        raise RuntimeError(f"PJRT_ALLOCATOR_FRACTION is {text!r}; it must be a number above 0, and at most 1")
    return fraction
