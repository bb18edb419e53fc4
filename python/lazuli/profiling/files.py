"""Writes a profile whole or not at all."""

from pathlib import Path

from lazuli import _files


def write(path: Path, contents: bytes) -> None:
    with _files.replacing(path) as file:
        file.write(contents)
