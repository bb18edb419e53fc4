"""Finding where two runs of a model part: save its tensors in each, and compare the two folders."""

import argparse
import os
import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

import torch

from lazuli import _files, _settings
from torch_xla.core.xla_model import is_master_ordinal

_Folder = str | os.PathLike[str]

_folder: _Folder | None = None
_counts: Counter[tuple[int | None, str]] = Counter()


def configure(save_dir: _Folder | None) -> None:
    """Starts a run. Without a folder, here or in MODELCMP_SAVEDIR, `save` does nothing."""
    global _folder
    _folder = save_dir
    _counts.clear()


def save(name: str | None, tensor: torch.Tensor, step: int | None = None) -> torch.Tensor:
    """Writes the tensor under its name, by default the caller's line, and returns it. Ends the step."""
    if not (folder := _folder or _settings.text("MODELCMP_SAVEDIR")):
        return tensor
    values = tensor.detach().to("cpu", copy=True)  # On every rank, so that their steps stay alike.
    if is_master_ordinal():
        caller = sys._getframe(1)
        name = name or f"{Path(caller.f_code.co_filename).name}.l{caller.f_lineno}"
        path = Path(folder, "" if step is None else f"step-{step}", f"{name}.{_counts[step, name]}")
        _counts[step, name] += 1
        path.parent.mkdir(parents=True, exist_ok=True)
        with _files.replacing(path) as file:
            torch.save(values, file)
    return tensor


def compare_tensors(
    tensor1: torch.Tensor, tensor2: torch.Tensor, rtol: float = 1e-5, atol: float = 1e-8, max_diffs: int = 25
) -> str:
    """A line for each of the largest differences, or nothing. A NaN equals only a NaN."""
    if tensor1.shape != tensor2.shape:
        return f"the shapes differ: {list(tensor1.shape)} and {list(tensor2.shape)}\n"
    dtype = torch.promote_types(torch.promote_types(tensor1.dtype, tensor2.dtype), torch.float64)
    first, second = (tensor.detach().cpu().to(dtype) for tensor in (tensor1, tensor2))
    errors = (first - second).abs().nan_to_num(torch.inf, torch.inf)
    allowed = (torch.maximum(first.abs(), second.abs()) * rtol).clamp(min=atol)
    is_same = (first == second) | (first.isnan() & second.isnan()) | (errors.isfinite() & (errors <= allowed))
    places = (~is_same).nonzero()[errors[~is_same].argsort(descending=True, stable=True)]
    report = "".join(
        f"{list(at)}: {first[at].item()} and {second[at].item()} differ by {errors[at].item()}\n"
        for at in map(tuple, places[:max_diffs].tolist())
    )
    return report + (f"and {len(places) - max_diffs} more\n" if len(places) > max_diffs else "")


def _saved_in(folder: _Folder) -> set[Path]:
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"cannot compare {folder}: it is not a folder")
    found = (path for path in Path(folder).rglob("*") if re.search(r"\.\d+$", path.name) and path.is_file())
    return {path.relative_to(folder) for path in found}


def compare(
    save_dir1: _Folder, save_dir2: _Folder, rtol: float = 1e-5, atol: float = 1e-8, max_diffs: int = 25
) -> str:
    """What differs between two runs, or nothing."""
    first, second = _saved_in(save_dir1), _saved_in(save_dir2)
    report = ""
    for name in sorted(first | second):
        if name not in first or name not in second:
            report += f"{name} is not in {save_dir2 if name in first else save_dir1}\n"
            continue
        one, other = (torch.load(Path(folder, name), weights_only=True) for folder in (save_dir1, save_dir2))
        if lines := compare_tensors(one, other, rtol, atol, max_diffs):
            report += f"{name}:\n{textwrap.indent(lines, '  ')}"
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("save_dir1")
    parser.add_argument("save_dir2")
    for option, default in (("--rtol", 1e-5), ("--atol", 1e-8), ("--max_diffs", 25)):
        parser.add_argument(option, type=type(default), default=default)
    sys.exit(compare(**vars(parser.parse_args())) or None)
