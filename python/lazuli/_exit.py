"""Keeps an error that only a run finds from being lost when the process ends."""

import atexit
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize

from lazuli import _native, runtime


def check_at_exit(check: Callable[[], None]) -> None:
    """Calls it at exit. Python would print what it raises, but keep the exit status of 0."""

    @atexit.register
    def run() -> None:
        try:
            check()
        except Exception:
            traceback.print_exc()
            _native.core().lz_runtime_fail_at_exit()


def _finish_child() -> None:
    from lazuli.ranks import jobs  # It needs this module.

    try:
        runtime.finish()
        jobs.finish()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def watch_child() -> None:
    """A child of multiprocessing may leave without running the exit handlers in which the core does this."""
    if multiprocessing.parent_process() is not None:
        Finalize(None, _finish_child, exitpriority=-sys.maxsize)
