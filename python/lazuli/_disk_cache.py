"""Tells the core where compiled programs are kept between runs."""

import os
from pathlib import Path
from typing import NamedTuple

from lazuli import _build, _native, _settings

_DEFAULT_MIB = 1024


class Settings(NamedTuple):
    folder: Path
    most_bytes: int
    is_read_only: bool


def _most_bytes() -> int:
    # XLA dumps only what it compiles.
    default = 0 if "--xla_dump_to" in _settings.text("XLA_FLAGS") else _DEFAULT_MIB
    text = _settings.text("LAZULI_DISK_CACHE_MIB") or str(default)
    if not text.isdecimal() or int(text) >= 2**43:
        raise RuntimeError(
            f"LAZULI_DISK_CACHE_MIB is {text!r}; it must be a whole number of MiB, or 0 for no cache"
        )
    return int(text) * 2**20


def settings() -> Settings:
    """From the environment as it is now."""
    folder = _settings.text("XLA_PERSISTENT_CACHE_PATH") or _build.cache_folder() / "programs"
    is_read_only = _settings.flag("XLA_PERSISTENT_CACHE_READ_ONLY")
    return Settings(Path(os.path.abspath(os.path.expanduser(folder))), _most_bytes(), is_read_only)


def configure() -> None:
    folder, most_bytes, is_read_only = settings()
    _native.core().lz_runtime_set_disk_cache(os.fsencode(folder), most_bytes, is_read_only)
