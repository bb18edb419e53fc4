"""Writing files so that a kill, a crash or a full disk loses nothing that was there."""

import contextlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def why_unwritable(folder: Path) -> str | None:
    """Finds out by writing, since permissions say nothing of a full disk. The folder need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return error.strerror
    return None


def _open_unnamed(folder: Path) -> IO[bytes] | None:
    """A file that vanishes if the process is killed, where the file system has such files."""
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    except OSError:
        return None


def _give_name(unnamed: IO[bytes], path: Path) -> None:
    descriptor = unnamed.fileno()
    try:
        # Python follows the link only if it is given a descriptor, which an absolute path ignores.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
    except OSError:  # There is no /proc, or hard links are forbidden.
        unnamed.seek(0)
        with path.open("xb") as copy:
            os.fchmod(copy.fileno(), stat.S_IMODE(os.fstat(descriptor).st_mode))
            shutil.copyfileobj(unnamed, copy)
            _flush(copy)


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    # The file is in place by now, and some file systems cannot do this.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with (unnamed := _open_unnamed(path.parent)) or draft.open("xb") as opened:
            if path.exists():
                os.fchmod(opened.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield opened
            _flush(opened)
            if unnamed:
                _give_name(unnamed, draft)
        draft.replace(path)
        flush_folder(path.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
