"""Environment variables, as people type them and as files of settings keep them."""

import ctypes
import os


def text(name: str) -> str:
    """Without the spaces, line end or quotes around it, as the core reads it. Empty if it is unset."""
    value = os.environ.get(name, "").strip()
    is_quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value


def flag(name: str) -> bool:
    """Off if it is unset. Raises if it is neither on nor off."""
    if name not in os.environ:
        return False
    from lazuli import _native  # It needs the cache folder, which is a setting.

    is_on = ctypes.c_bool()
    _native.core().lz_setting_flag(name.encode(), False, is_on)
    return is_on.value


def numbers(name: str, most: int) -> list[int]:
    """A list with commas of numbers from 1 to `most`. Empty if it is unset."""
    parts = [part.strip() for part in value.split(",")] if (value := text(name)) else []
    if not all(part.isdecimal() and 1 <= int(part) <= most for part in parts):
        raise RuntimeError(f"{name} is {value!r}; it must be numbers from 1 to {most}, with commas")
    return [int(part) for part in parts]
