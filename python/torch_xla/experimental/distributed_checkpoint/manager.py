"""Checkpoints by step: when to take one, how many to keep, and writing them in the background."""

import logging
import operator
import os
import threading
import warnings
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

from lazuli import _plugins
from torch_xla import runtime
from torch_xla.experimental.distributed_checkpoint._helpers import _sharded_cpu_state_dict
from torch_xla.experimental.distributed_checkpoint._preemption import Watch
from torch_xla.experimental.distributed_checkpoint._storage import Folder, StepWriter
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner


def _own_group() -> Any:
    """One for the background thread, whose messages must not mix with the script's. None in one process."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.new_group(backend="gloo")
    if runtime.process_count() > 1:
        raise RuntimeError(
            "with several processes, CheckpointManager needs a process group: "
            'call init_process_group("gloo", init_method="xla://") first'
        )
    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to .* a single process")
    return None


class CheckpointManager:
    """Keeps a checkpoint for each saved step in `path`, a folder or fsspec URL that all processes share.

    With `max_to_keep`, those that were saved longest ago are deleted. Every process must make the same calls.
    With `chkpt_on_preemption`, the default on a TPU, SIGTERM has the next step saved and ends no process.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int | None = 1,
        num_of_threads: int | dist.ProcessGroup | None = 1,
        process_group: Any = None,
        chkpt_on_preemption: bool | None = None,
    ) -> None:
        if isinstance(num_of_threads, dist.ProcessGroup):  # The order of PyTorch/XLA's earlier releases.
            chkpt_on_preemption = process_group if isinstance(process_group, bool) else chkpt_on_preemption
            num_of_threads, process_group = 1, num_of_threads
        self.save_interval, self.max_to_keep = save_interval, max_to_keep or 0
        self.num_of_threads = 1 if num_of_threads is None else num_of_threads
        self._max_pending = 1 if max_pending_async is None else max_pending_async
        for name, value, least in (
            ("save_interval", save_interval, 1),
            ("max_to_keep", self.max_to_keep, 0),
            ("num_of_threads", self.num_of_threads, 1),
            ("max_pending_async", self._max_pending, 1),
        ):
            if operator.index(value) < least:
                raise ValueError(f"{name} is {value}; it must be at least {least}")
        if not os.fspath(path):
            raise ValueError("CheckpointManager needs a folder, but `path` is empty")
        if chkpt_on_preemption is None:
            is_main = threading.current_thread() is threading.main_thread()
            chkpt_on_preemption = is_main and _plugins.platform() == "TPU"
        self._watch = Watch() if chkpt_on_preemption else None
        self.base_path, self.chkpt_on_preemption = os.path.join(path, ""), chkpt_on_preemption
        self.pg = _own_group() if process_group is None else process_group
        self._folder = Folder(os.fspath(path))
        # Python waits for its thread at exit, so a script that forgets to join loses nothing.
        self._background = ThreadPoolExecutor(1, thread_name_prefix="lazuli-checkpoints")
        self._pending: deque[Future[None]] = deque()

    def all_steps(self) -> list[int]:
        """The steps that have a whole checkpoint, ascending."""
        return self._folder.steps()

    def should_save(self, step: int) -> bool:
        return self.reached_preemption(step) or operator.index(step) % self.save_interval == 0

    def reached_preemption(self, step: int) -> bool:
        return self._watch is not None and self._watch.has_reached(operator.index(step))

    def save(self, step: int, state_dict: dict[str, Any], force: bool | None = False) -> bool:
        """Saves if `force` or `should_save(step)`, and says whether it did."""
        if not (self.should_save(step) or force):
            return False
        self.join()
        self._save(operator.index(step), state_dict)
        return True

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool | None = False) -> bool:
        """Like `save`, but returns once the state is copied to the host.

        It first waits until fewer than `max_pending_async` are being written, and raises what those raised.
        """
        if not (self.should_save(step) or force):
            return False
        self._collect(leave=self._max_pending - 1)
        saving = self._background.submit(
            self._save, operator.index(step), _sharded_cpu_state_dict(state_dict)
        )

        def report(done: Future[None]) -> None:
            if error := done.exception():
                logging.getLogger(__name__).error("The checkpoint of step %d failed: %s", step, error)

        saving.add_done_callback(report)
        self._pending.append(saving)
        return True

    def join(self) -> None:
        """Waits for the saves in the background, and raises what they raised."""
        self._collect(leave=0)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Loads into the tensors of `state_dict`, and replaces its other values."""
        step = operator.index(step)
        self.join()
        if step not in (steps := self.all_steps()):
            raise ValueError(f"{self.base_path} has no checkpoint of step {step}; its steps are {steps}")
        state_dict_loader.load(
            state_dict,
            storage_reader=self._folder.reader(step),
            planner=SPMDLoadPlanner(),
            process_group=self.pg,
            no_dist=self.pg is None,
        )

    def _collect(self, leave: int) -> None:
        while len(self._pending) > leave:
            self._pending[0].exception()  # Waits. If that is interrupted, the save stays pending.
            self._pending.popleft().result()

    def _save(self, step: int, state_dict: dict[str, Any]) -> None:
        writer = StepWriter(self._folder, step, self.max_to_keep, self.num_of_threads)
        try:
            state_dict_saver.save(
                state_dict,
                storage_writer=writer,
                planner=SPMDSavePlanner(),
                process_group=self.pg,
                no_dist=self.pg is None,
            )
        except BaseException:
            writer.abandon()
            raise
