"""Made-up NVIDIA GPUs, on which XLA's real CUDA plugin starts. null.h says what they can show.

Beside those that `variables` sets, a process may be given:

    NULL_CUDA_VERSION          what the driver supports, such as 13020
    NULL_CUDA_DRIVER           its release, such as 580
    NULL_CUDA_CUDNN            its version, such as 91900; likewise NULL_CUDA_CUBLAS
    NULL_CUDA_MEMORY_MIB       of each GPU
    NULL_CUDA_TAKEN_MIB        how much of that other processes hold
    NULL_CUDA_MULTIPROCESSORS  of each GPU
    NULL_CUDA_COMPUTE_MODE     3 is exclusive
    NULL_CUDA_BUSY_GPU         the number of one that refuses a context
    NULL_CUDA_LOG              prints each call
"""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Goes before a command, which then has a network of its own with only loopback.
NO_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

_SOURCES = Path(__file__).parent
_DRIVER, _RUNTIME, _NVML = "libcuda.so.1", "libcudart.so.13", "libnvidia-ml.so.1"
# With their sources. They lie in a folder of their own, so that a process can have the real ones.
_MATH = {
    "libcudnn.so.9": "cudnn.c",
    "libcublasLt.so.13": "cublas.c",
    "libcublas.so.13": "cublas.c",
    "libnccl.so.2": "nccl.c",
}

_DEVICE_FILES = """import pathlib, lazuli._cuda
lazuli._cuda._DEVICE_FILES = pathlib.Path(__file__).parent
"""


def wheels():
    return next(path for entry in sys.path if (path := Path(entry, "nvidia")).is_dir())


def _link(library, sources, others=(), flags=()):
    """Each of `others` that the sources do not define is a function that only succeeds."""
    rest = library.with_suffix(".c")
    bodies = [f'__attribute__((weak)) int {name}(void) {{ return null_enter("{name}"); }}' for name in others]
    rest.write_text("\n".join(["int null_enter(const char *);", *bodies, ""]))
    command = ["cc", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", f"-Wl,-soname,{library.name}"]
    command += [f"-isystem{wheels() / wheel / 'include'}" for wheel in ("cu13", "cudnn", "nccl")]
    subprocess.run(
        [*command, *(_SOURCES / name for name in sources), rest, *flags, "-o", library], check=True
    )


def _replace(library, source, driver):
    """It gets every function of the wheel's library of that name, with that name as their version."""
    (real,) = wheels().glob(f"*/lib/{library.name}")
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", real], text=True)
    (versions := library.with_suffix(".map")).write_text(f"{library.name} {{ global: *; }};\n")
    _link(
        library, [source], re.findall(r" [TW] (\w+)", listing), [driver, f"-Wl,--version-script={versions}"]
    )


def build(folder):
    declared = re.findall(r"\bcu[A-Z]\w+", (wheels() / "cu13/include/cuda.h").read_text())
    _link(folder / _DRIVER, ["calls.c", "devices.c", "memory.c", "streams.c"], sorted(set(declared)))
    _link(folder / _NVML, ["nvml.c"], flags=[folder / _DRIVER])
    _replace(folder / _RUNTIME, "runtime.c", folder / _DRIVER)


def build_math(folder):
    (folder / "math").mkdir(exist_ok=True)
    for name, source in _MATH.items():
        _replace(folder / "math" / name, source, folder / _DRIVER)
    for part in wheels().glob("cudnn/lib/libcudnn_*"):  # Lazuli looks for them, and nothing calls them.
        shutil.copy(folder / _NVML, folder / "math" / part.name)


@functools.cache
def _built():
    temporary = tempfile.TemporaryDirectory(prefix="null-cuda-")
    build(Path(temporary.name))
    return temporary


def folder():
    """Has the libraries, which are built on first use."""
    return Path(_built().name)


def _before(variable, *paths):
    return os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get(variable)])])


def variables(capability=90, gpus=1, faults=None):
    """Under these, a new process finds the stand-in. `faults` maps functions to their errors."""
    return {
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder()),
        # The plugin and torch name the folder of the real runtime, which only preloading overrides.
        "LD_PRELOAD": _before("LD_PRELOAD", folder() / _RUNTIME),
        "NULL_CUDA_CAPABILITY": str(capability),
        "NULL_CUDA_GPUS": str(gpus),
        "NULL_CUDA_FAULTS": ",".join(f"{name}={error}" for name, error in (faults or {}).items()),
    }


@functools.cache
def _math():
    build_math(folder())
    return [folder() / "math" / name for name in _MATH]


def host_variables(gpus=1, **options):
    """As `variables`, for a whole program. It replaces cuDNN, cuBLAS and NCCL, and Lazuli counts GPUs."""
    host = folder() / f"host-{gpus}"
    host.mkdir(exist_ok=True)
    for gpu in range(gpus):
        (host / f"nvidia{gpu}").touch()
    (host / "sitecustomize.py").write_text(_DEVICE_FILES)
    return variables(gpus=gpus, **options) | {
        "LD_PRELOAD": _before("LD_PRELOAD", folder() / _RUNTIME, *_math()),
        "PYTHONPATH": _before("PYTHONPATH", host, _SOURCES.parent),
        "PJRT_DEVICE": "CUDA",
    }


# ---- In a process that runs on the stand-in ----


def calls(function):
    """How often it has been called, by its name in the library, such as cuMemAlloc_v2."""
    return ctypes.CDLL(_DRIVER).null_calls(function.encode())


def copied_bytes():
    within, down, up, _ = (ctypes.c_long * 4).in_dll(ctypes.CDLL(_DRIVER), "null_copied")
    return {"up": up, "down": down, "within": within}


def communicator():
    """Of NCCL's latest: its size, this process's rank, and the id of the process that founded it."""
    return tuple((ctypes.c_int * 3).in_dll(ctypes.CDLL("libnccl.so.2"), "null_communicator"))
