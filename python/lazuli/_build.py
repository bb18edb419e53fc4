"""Builds the C++ adapter against the installed torch, once for each build of torch and of the sources."""

import fcntl
import hashlib
import os
import platform
import secrets
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from lazuli import _files, _settings, _torch_releases

_TORCH = Path(torch.__file__).parent
# conda keeps torch's headers and libraries in the environment's own folders.
PREFIXES = (_TORCH, Path(sys.prefix))
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    # Without it, some of torch's headers declare every operator.
    "-DAT_PER_OPERATOR_HEADERS",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_COMPILER_ADVICE = "Install a C++20 compiler (on Debian and Ubuntu: `apt install g++`), or name one in CXX."


def cache_folder() -> Path:
    if override := _settings.text("LAZULI_CACHE_DIR"):
        return Path(override).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lazuli"
    except RuntimeError:  # A container's user may have no home at all.
        return _temporary_folder()


def _temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"lazuli-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # Anyone can take this name first, and what lies there is loaded as code.
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise RuntimeError(f"{folder} is not a folder that only you can use")
    return folder


def adapter_name(native: Path) -> str:
    # One version of torch comes in several builds, which their sizes tell apart.
    size = (_prefix_with("lib/libtorch_cpu.so") / "lib/libtorch_cpu.so").stat().st_size
    build = (torch.version.git_version, size, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"))
    return f"adapter-torch{torch.__version__}-{fingerprint(native, build)}.so"


def _adapter_path(native: Path) -> Path:
    library = cache_folder() / adapter_name(native)
    if os.path.exists(library) or _settings.text("LAZULI_CACHE_DIR"):
        return library
    return _temporary_folder() / library.name if _files.why_unwritable(library.parent) else library


def adapter_library(native: Path) -> Path:
    """The adapter built from `native`, the folder with adapter/, lazuli.h and liblazuli.so."""
    try:
        library = _adapter_path(native)
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    _compile(native, library)
    except (OSError, RuntimeError, ValueError) as error:
        raise ImportError(
            f"Lazuli could not build its adapter to PyTorch: {error}. "
            "LAZULI_CACHE_DIR chooses the folder that it is built in."
        ) from error
    return library


def fingerprint(native: Path, build: tuple[object, ...]) -> str:
    """Of the sources, the compiler's flags, and these facts about torch's build."""
    digest = hashlib.sha256(repr((*build, _FLAGS)).encode())
    for source in [native / "lazuli.h", *sorted((native / "adapter").iterdir())]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _prefix_with(file: str) -> Path:
    for prefix in PREFIXES:
        if (prefix / file).exists():
            return prefix
    raise ImportError(f"Lazuli needs torch's {file}, which is not in {_TORCH}. Install torch again.")


def compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(named[0]):
            return named
        raise ImportError(f"CXX names {named[0]}, which was not found. {_COMPILER_ADVICE}")
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise ImportError(f"Lazuli builds an adapter to PyTorch on first use. {_COMPILER_ADVICE}")


def _advice_after(errors: str) -> str:
    if "No space left on device" in errors:
        return "A disk is full. Make room, or choose other folders with LAZULI_CACHE_DIR and TMPDIR."
    return _torch_releases.advice_if_untested(torch.__version__) or _COMPILER_ADVICE


def _compile(native: Path, library: Path) -> None:
    # The compiler of a process that was killed may still be writing, so each build has a name of its own.
    for abandoned in library.parent.glob(f"{library.stem}.*.partial"):
        abandoned.unlink(missing_ok=True)
    partial = library.with_suffix(f".{secrets.token_hex(4)}.partial")
    # No run path: the libraries are loaded first, so any environment with the same torch can use the result.
    command = [
        *compiler(),
        *_FLAGS,
        *("-I", str(native), "-isystem", str(_prefix_with("include/ATen") / "include")),
        *("-x", "c++", "-", "-o", str(partial)),
        *("-L", str(native), "-L", str(_prefix_with("lib/libtorch_cpu.so") / "lib")),
        *("-llazuli", "-lc10", "-ltorch_cpu"),
    ]
    # Parsing torch's headers is most of the work, so the sources are one unit.
    unit = "".join(f'#include "adapter/{source.name}"\n' for source in sorted(native.glob("adapter/*.cpp")))
    notice = f"lazuli: building the adapter for torch {torch.__version__} in {library.parent}, once..."
    print(notice, file=sys.stderr, flush=True)
    try:
        done = subprocess.run(
            command, input=unit, capture_output=True, text=True, errors="replace", cwd=native
        )
        if done.returncode != 0:
            raise ImportError(
                f"Lazuli's adapter did not compile against torch {torch.__version__}. "
                f"{_advice_after(done.stderr)}\n{shlex.join(command)}\n{done.stderr[:4000]}"
            )
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(library)
    finally:
        partial.unlink(missing_ok=True)
