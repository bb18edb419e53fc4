"""Noticing that the machine is about to be taken away, which a cloud announces with SIGTERM."""

import signal
import threading
import weakref
from types import FrameType

from lazuli.ranks import jobs, place


class Watch:
    """While one exists, SIGTERM does not end the process. A handler of the script's still runs."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "only the main thread can watch for preemption: pass chkpt_on_preemption=False"
            )
        self._is_told = False
        self._step: int | None = None
        earlier, own = signal.getsignal(signal.SIGTERM), weakref.ref(self)

        def handle(number: int, frame: FrameType | None) -> None:
            if watch := own():
                watch._is_told = True
            if callable(earlier):
                earlier(number, frame)
            elif earlier == signal.SIG_DFL and not _watches:
                signal.signal(number, earlier)
                signal.raise_signal(number)

        _watches.add(self)
        signal.signal(signal.SIGTERM, handle)

    def has_reached(self, step: int) -> bool:
        """True for the first step that is asked about after any process was told. They all ask together."""
        if step != self._step:
            if is_told := self._is_told:
                self._is_told = False
            if place.of_process().size > 1:
                is_told = any(jobs.exchange_among_processes("the check for preemption", b"1" * is_told))
            if is_told:
                self._step = step
        return step == self._step


_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
