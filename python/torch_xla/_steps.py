"""Step markers, and the closures that wait for them."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import lazuli.runtime
from lazuli import _exit, _settings
from torch_xla.debug.metrics_saver import save_metrics

# Each closure keeps its tensors alive, so a marker waits when the background thread is this far behind.
_MAX_BACKGROUND_CLOSURES = 100


class _Closures(threading.local):
    """One thread's closures: those that wait for a marker, and those handed to its background thread."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Callable[[], object], bool]] = deque()
        self.started: deque[Future[object]] = deque()
        self.background = ThreadPoolExecutor(1, thread_name_prefix="lazuli-closures")

    def run(self) -> None:
        # A closure that adds a closure adds it to the next step.
        due, self.waiting = self.waiting, deque()
        try:
            while due:
                closure, in_background = due.popleft()
                if in_background:
                    self.started.append(self.background.submit(closure))
                else:
                    closure()
        finally:
            self.waiting.extendleft(reversed(due))
        self.collect(leave=_MAX_BACKGROUND_CLOSURES)

    def collect(self, leave: int) -> None:
        """Waits until at most `leave` background closures are unfinished, and raises what they raised."""
        while self.started and (self.started[0].done() or len(self.started) > leave):
            self.started.popleft().result()


_closures = _Closures()


def _forget_closures() -> None:
    global _closures
    _closures = _Closures()


def wait_for_background_closures() -> None:
    _closures.collect(leave=0)


# A forked child has no background thread, and must not repeat its parent's logging.
os.register_at_fork(after_in_child=_forget_closures)
_exit.check_at_exit(wait_for_background_closures)


def add_step_closure(
    closure: Callable[..., object], args: Iterable[Any] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` after this thread's next marker, when reading its tensors does not split a step.

    With `run_async` the calls run in order on a background thread, and a later marker raises their errors.
    """
    _closures.waiting.append((functools.partial(closure, *args), run_async))


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Ends the step: starts all pending work, waits for it if asked, and runs the step closures."""
    lazuli.runtime.end_step(wait=wait or _settings.flag("XLA_SYNC_WAIT"))
    save_metrics()
    _closures.run()


@contextlib.contextmanager
def then_sync() -> Iterator[None]:
    """A marker after the block, also if it fails. Ctrl-C and an exit do not wait for one's compile."""
    try:
        yield
    except Exception:
        sync()
        raise
    sync()
