"""Writes an export. Renaming its manifest is the one step that switches the folder from old to new."""

import contextlib
import fcntl
import json
import os
from pathlib import Path

from lazuli.export.files import FORMAT, MANIFEST, NAMED_FILE, Files

_PARTIAL = ".lazuli-partial"


def _has_export(folder: Path) -> bool:
    manifest = folder / MANIFEST
    if not os.path.lexists(manifest):
        return False
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if manifest.is_file() and json.loads(manifest.read_bytes())["format"] == FORMAT:
            return True
    raise FileExistsError(f"{manifest} is not an export's manifest. Remove it, or choose another folder.")


def _write(folder: Path, descriptor: int, name: str, contents: bytes) -> None:
    partial = folder / _PARTIAL
    partial.unlink(missing_ok=True)
    with partial.open("xb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / name)
    os.fsync(descriptor)


def _remove_unneeded(folder: Path, foreign: set[str]) -> None:
    """Goes by the manifest that is there, so it is right wherever a save has stopped."""
    (folder / _PARTIAL).unlink(missing_ok=True)
    manifest = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).exists() else b""
    for name in set(os.listdir(folder)) - foreign:
        if NAMED_FILE.fullmatch(name) and name.encode() not in manifest:
            (folder / name).unlink()


def _replace(folder: Path, descriptor: int, files: Files) -> None:
    foreign = set() if _has_export(folder) else set(os.listdir(folder))
    manifest = files.described()
    parts = {manifest["program_file"]: files.program}
    if files.tpu_program:  # It may be the same file.
        parts[manifest["tpu"]["program_file"]] = files.tpu_program
    if files.calls:
        parts[manifest["calls_file"]] = files.calls
    if manifest["weights_file"]:
        parts[manifest["weights_file"]] = files.weights
    try:
        for name, contents in [*parts.items(), (MANIFEST, files.manifest)]:
            _write(folder, descriptor, name, contents)
    finally:
        with contextlib.suppress(OSError):
            _remove_unneeded(folder, foreign)


def save(files: Files, folder: Path) -> None:
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Ranks may all save to one folder. Some network file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _replace(folder, descriptor, files)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(folder)
        if is_new and not os.listdir(folder):
            folder.rmdir()
        raise
    finally:
        os.close(descriptor)
