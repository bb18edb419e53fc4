"""A thread that runs tasks in order.

Not a ThreadPoolExecutor, which takes no task once the main thread has ended. A checkpoint that is being saved
in the background still makes collectives then.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Lane:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="lazuli-lane", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, task))
        return future

    def close(self, seconds: float) -> None:
        """Waits that long at most for the tasks that are left."""
        self._tasks.put(None)
        self._thread.join(seconds)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        if (item := self._tasks.get()) is None:
            return False
        future, task = item
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        return True
