"""A folder of checkpoints, with a folder for each step, in which a kill at any moment loses nothing.

A checkpoint exists once its `.metadata` does. That names its data files, and is put in place by a rename
after they are on the disk. Each save's files have names of their own, so saving a step again leaves the
earlier checkpoint whole until that rename.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import posixpath
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.futures import Future

from lazuli._files import flush_folder

_MODULE = "torch.distributed.checkpoint.fsspec_filesystem"  # Private in earlier releases.
_fsspec = importlib.import_module(
    _MODULE if importlib.util.find_spec(_MODULE) else _MODULE.replace(".fsspec", "._fsspec")
)
if TYPE_CHECKING:
    _FsspecWriter = FileSystemWriter
else:
    _FsspecWriter = _fsspec.FsspecWriter

_METADATA = ".metadata"
# Marks a folder as a manager's, and counts the saves before it. File times would not survive a copy.
_ORDER = ".manager_metadata"
# PyTorch's writer keeps a shard of every tensor in a file until it closes that file.
_FILE_BYTES = 64 << 20


class Folder:
    def __init__(self, url: str) -> None:
        self.fs, self._root = url_to_fs(url)
        self._is_local = isinstance(self.fs, LocalFileSystem)
        self._url = self._root if self._is_local else url  # Absolute, so a later chdir does not move it.
        self.fs.makedirs(self._root, exist_ok=True)

    def url_of(self, step: int) -> str:
        return posixpath.join(self._url, str(step))

    def _path(self, step: int, *names: str) -> str:
        return posixpath.join(self._root, str(step), *names)

    def _names(self, path: str) -> list[str]:
        self.fs.invalidate_cache()
        try:
            return [posixpath.basename(entry.rstrip("/")) for entry in self.fs.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def steps(self) -> list[int]:
        """Those with a whole checkpoint, ascending."""
        steps = (int(name) for name in self._names(self._root) if re.fullmatch(r"0|-?[1-9][0-9]*", name))
        return sorted(
            step for step in steps if all(self.fs.exists(self._path(step, n)) for n in (_METADATA, _ORDER))
        )

    def _order(self, step: int) -> int:
        text = self.fs.cat_file(self._path(step, _ORDER))
        return int(text) if text.isdigit() else 0  # PyTorch/XLA's is a pickle.

    def reader(self, step: int) -> FileSystemReader:
        kind: type[FileSystemReader] = FileSystemReader if self._is_local else _fsspec.FsspecReader
        return kind(self.url_of(step))

    def mark_newest(self, step: int) -> None:
        order = 1 + max(map(self._order, self.steps()), default=0)
        self.fs.pipe_file(self._path(step, _ORDER), str(order).encode())

    def flush(self, step: int) -> None:
        if self._is_local:
            for path in self._path(step, _ORDER), self._path(step), self._root:
                flush_folder(Path(path))

    def data_files(self, step: int) -> list[str]:
        return [self._path(step, name) for name in self._names(self._path(step)) if name.endswith(".distcp")]

    def keep_newest(self, count: int) -> None:
        for step in sorted(self.steps(), key=self._order)[:-count]:
            self.fs.rm(self._path(step, _METADATA))  # First, so that what is half deleted is not listed.
            self.fs.rm(self._path(step), recursive=True)


def _by_file(items: list[WriteItem]) -> Iterator[list[WriteItem]]:
    group: list[WriteItem] = []
    size = 0
    for item in items:
        group.append(item)
        if data := item.tensor_data:
            size += data.chunk.sizes.numel() * data.properties.dtype.itemsize
        if size >= _FILE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class StepWriter(_FsspecWriter):
    """Writes one step. Only the coordinator plans and finishes, so only it names and deletes files."""

    def __init__(self, folder: Folder, step: int, max_to_keep: int, thread_count: int = 1) -> None:
        super().__init__(folder.url_of(step), thread_count=thread_count, per_thread_copy_ahead=0)
        self._folder, self._step, self._max_to_keep = folder, step, max_to_keep
        self._tag = f"__{secrets.token_hex(6)}"
        self._may_exist = False

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self.fs.mkdir(self.path)  # Without PyTorch's warning that it overwrites.
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [_with_prefix(plan, self._tag + "{}") for plan in super().prepare_global_plan(plans)]

    def write_data(self, plan: SavePlan, planner: Any) -> Future[Any]:
        results = []
        for number, items in enumerate(_by_file(plan.items)):
            part = _with_prefix(dataclasses.replace(plan, items=items), f"{{}}{number}_")
            results += super().write_data(part, planner).wait()
        done: Future[Any] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        self._folder.mark_newest(self._step)
        self._folder.flush(self._step)
        # PyTorch would delete the earlier metadata before the rename, which replaces it anyway.
        self.fs.rm_file = lambda path: None  # type: ignore[method-assign]
        self._may_exist = True
        super().finish(metadata, results)
        self._folder.flush(self._step)
        self._delete_files(own=False)
        if self._max_to_keep:
            self._folder.keep_newest(self._max_to_keep)

    def abandon(self) -> None:
        """Frees the space that a failed save took."""
        if not self._may_exist:
            with contextlib.suppress(OSError):
                self._delete_files(own=True)

    def _delete_files(self, own: bool) -> None:
        for path in self._folder.data_files(self._step):
            if posixpath.basename(path).startswith(self._tag) == own:
                self._folder.fs.rm(path)


def _with_prefix(plan: SavePlan, pattern: str) -> SavePlan:
    """The plan with other names for its files. The pattern has a place for their prefix so far."""
    names = dataclasses.replace(plan.storage_data, prefix=pattern.format(plan.storage_data.prefix))
    return dataclasses.replace(plan, storage_data=names)
