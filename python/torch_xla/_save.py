"""Checkpoints that open without Lazuli and are never half written."""

import os
import pickle
import sys
import types
from pathlib import Path
from typing import IO, Any

import torch

from lazuli import _files
from lazuli.ranks import place
from torch_xla._devices import is_xla_tensor
from torch_xla._transfer import HostCopier


def save(
    data: Any,
    file_or_path: str | os.PathLike[str] | IO[bytes],
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    """Like `torch.save`, but xla tensors are stored as CPU tensors, and a path is replaced atomically.

    With `master_only`, only the first rank of each host writes, or with `global_master` only that of the job.
    No rank waits for another, except that under SPMD all the processes gather each tensor together.
    """
    to_host = HostCopier()

    # Converting while pickling reaches every tensor that is saved, however its owner hands it over.
    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, torch.Tensor) and is_xla_tensor(item):
                return to_host(item).__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)  # type: ignore[no-untyped-call]
            return NotImplemented

    pickler = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    write(data, file_or_path, master_only, global_master, pickler)


def write(
    data: Any,
    file_or_path: str | os.PathLike[str] | IO[bytes],
    master_only: bool,
    global_master: bool,
    pickler: Any = pickle,
) -> None:
    """`torch.save`, on the ranks and in the way that `save` describes."""
    here = place.of_process() if place.shares_device else place.current()
    if master_only and (here.rank if global_master else here.local_rank) != 0:
        if place.shares_device:
            with open(os.devnull, "wb") as nowhere:
                write(data, nowhere, False, False, pickler)
        return
    if isinstance(file_or_path, (str, os.PathLike)):
        path = Path(file_or_path)
        if not (folder := path.resolve().parent).is_dir():
            raise FileNotFoundError(f"cannot save {path}: the folder {folder} does not exist")
        with _files.replacing(path) as file:
            write(data, file, False, False, pickler)
        return
    handled = sys.exception()
    try:
        torch.save(data, file_or_path, pickle_module=pickler)
    except RuntimeError as error:
        # After a write has failed, torch's writer hides the cause behind a complaint about its position.
        if isinstance(error.__context__, OSError) and error.__context__ is not handled:
            raise error.__context__ from None
        raise
