"""XLA_METRICS_FILE: the metrics report, at each marker."""

import itertools
import os
import sys

from lazuli import _native, _settings
from lazuli.ranks import place
from torch_xla.debug import metrics

_steps = itertools.count()


def save_metrics(metrics_file: str | os.PathLike[str] | None = None) -> None:
    """Appends the report to a file, or to "STDOUT" or "STDERR".

    By default that is XLA_METRICS_FILE, if it is set, and each host's first rank writes. In a job of several
    ranks the name gets ".0", as in PyTorch/XLA.
    """
    target = metrics_file or _settings.text("XLA_METRICS_FILE")
    if not target or (not metrics_file and place.current().local_rank != 0):
        return
    report = f"[MetricsData; step={next(_steps)}]\n{metrics.metrics_report()}\n"
    if target in ("STDOUT", "STDERR"):
        print(report, file=sys.stdout if target == "STDOUT" else sys.stderr)
        return
    path = f"{target}.0" if not metrics_file and place.current().size > 1 else os.fspath(target)
    try:
        _native.core().lz_file_append(os.fsencode(path), report.encode())
    except RuntimeError as error:
        raise OSError(str(error) if metrics_file else f"XLA_METRICS_FILE: {error}") from None
