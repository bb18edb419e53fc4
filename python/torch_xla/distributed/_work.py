"""What the calls of the "xla" process group return."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lazuli._untraced import untraced
from lazuli.ranks.collectives import Started


class Work(dist.Work):
    """As on CUDA, waiting for xla tensors does not wait for their values: whatever uses them does.

    It does wait for the other ranks to make the same call, and so raises if they disagree.
    """

    def __init__(
        self,
        started: Started,
        deliver: Callable[[list[Tensor]], object],
        outputs: Sequence[Tensor],
        source: int = -1,
    ) -> None:
        super().__init__()
        self._started, self._outputs, self._source = started, list(outputs), source
        self._deliver: Callable[[list[Tensor]], object] | None = deliver

    def deliver(self) -> None:
        """Writes the outputs, once."""
        deliver, self._deliver = self._deliver, None
        if deliver:
            with torch.no_grad():
                deliver(self._started.results())
            self._started = self._started._replace(results=list)  # So that it keeps no memory alive.

    @untraced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._started.wait(timeout.total_seconds() if timeout else None)
        self.deliver()
        return True

    def is_completed(self) -> bool:
        return self._started.is_done() and self.wait()

    def is_success(self) -> bool:
        return self.is_completed()

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank

    @untraced
    def get_future(self) -> torch.futures.Future[Any]:
        """Complete at once, since its callbacks only record."""
        if not self._started.is_lazy:
            self.wait()
        elif torch._C._current_graph_task_id() != -1:
            # DDP only waits for the future, and a disagreement belongs to its backward pass.
            torch.autograd.Variable._execution_engine.queue_callback(self._started.wait)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._outputs)
        return future
