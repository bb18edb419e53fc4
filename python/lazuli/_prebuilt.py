"""The adapters that a wheel carries, each for one release of torch and one state of the sources.

python -m lazuli._prebuilt NATIVE adds the one for this Python's torch, as CMake does for LAZULI_PREBUILD_FOR.
"""

import ctypes
import platform
import shutil
import sys
from pathlib import Path

import torch

from lazuli import _build, _torch_releases

# Of the headers that the adapter includes, the only one that differs between builds of a commit.
_BUILD_OPTIONS = "include/torch/headeronly/macros/cmake_macros.h"


def _build_options() -> list[str]:
    headers = [prefix / _BUILD_OPTIONS for prefix in _build.PREFIXES if (prefix / _BUILD_OPTIONS).exists()]
    return [line for header in headers[:1] for line in header.read_text().splitlines() if "#define" in line]


def path(native: Path) -> Path:
    """Where the one for this torch would be. Its name changes with all that the compiler would read.

    So the CPU and CUDA builds of a release share one, and a patch release or a nightly does not.
    """
    release = torch.__version__.partition("+")[0]
    # A torch that was built outside git, as conda's is, names no commit. Only that very build will do.
    is_commit_known = torch.version.git_version != "Unknown"
    commit = torch.version.git_version if is_commit_known else _build.adapter_name(native)
    build = (commit, torch.version.debug, _build_options(), platform.machine())
    return native / "prebuilt" / f"adapter-torch{release}-{_build.fingerprint(native, build)}.so"


def load(native: Path) -> ctypes.CDLL:
    """The core must be loaded. Raises OSError with the reason, which is empty if there are none at all."""
    library = path(native)
    if library.exists():
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:  # Such as a libstdc++ that is older than the wheel's, or a missing symbol.
            raise OSError(f"The adapter that came with Lazuli does not load here: {error}.") from error
    files = library.parent.glob("adapter-torch*.so")
    releases = ", ".join(sorted({file.name.split("-")[1].removeprefix("torch") for file in files}))
    raise OSError(releases and f"Lazuli came with adapters only for PyTorch's own builds of {releases}.")


def add(native: Path) -> None:
    _torch_releases.check(torch.__version__)
    library = path(native)
    library.parent.mkdir(exist_ok=True)
    shutil.copy(_build.adapter_library(native), library)
    # Linking lets an undefined symbol pass, and loading does not.
    ctypes.CDLL(str(native / "liblazuli.so"))
    load(native)


if __name__ == "__main__":
    add(Path(sys.argv[1]))
