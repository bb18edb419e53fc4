"""One thread for each device of this process."""

import copy
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

import lazuli.runtime
from lazuli import RankError
from lazuli.ranks import jobs
from lazuli.ranks.threads import Team, ThreadJob
from torch_xla import _devices, _steps
from torch_xla._devices import Device
from torch_xla.distributed.parallel_loader import ParallelLoader

# How long a failure waits for the other threads, which stop at their next batch or collective.
_STOP_SECONDS = 5.0


class Context:
    """Keeps what a device's loop needs from one call to the next, such as its optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def getattr_or(self, name: str, defval: Any) -> Any:
        """The attribute, which at first is set to `defval`, or to its result if it can be called."""
        if getattr(self, name, None) is None:
            setattr(self, name, defval() if callable(defval) else defval)
        return getattr(self, name)


class DataParallel:
    """Holds a copy of `network`, a module or a function that makes one, on each device.

    By default it uses all devices, and with `device_ids=[]` plain PyTorch. `kwargs` go to its loader.
    """

    def __init__(self, network: Any, device_ids: Iterable[Device] | None = None, **kwargs: Any) -> None:
        self._devices = _devices.devices() if device_ids is None else list(map(_devices.resolve, device_ids))
        if len(set(self._devices)) < len(self._devices):
            raise ValueError(f"device_ids names a device twice: {self.devices}")
        self._loader_options = kwargs
        module = network if isinstance(network, torch.nn.Module) else network()
        self.models = [copy.deepcopy(module).to(device) for device in self._devices] or [module]
        self._contexts = [Context(device) for device in self._devices or [torch.device("cpu")]]

    @property
    def devices(self) -> list[str]:
        return [str(device) for device in self._devices]

    def __call__(
        self, loop_fn: Callable[..., Any], loader: Any, batchdim: int = 0, **kwargs: Any
    ) -> list[Any]:
        """Runs `loop_fn(model, loader, device, context, **kwargs)` on each device. Returns the results."""
        if not self._devices:
            return [loop_fn(self.models[0], loader, self._contexts[0].device, self._contexts[0], **kwargs)]
        team = Team(self._devices)
        results: dict[int, Any] = {}
        errors: list[BaseException] = []
        batches = ParallelLoader(loader, self._devices, batchdim, **self._loader_options)

        def run(rank: int) -> None:
            job, device, failure = ThreadJob(team, rank), self._devices[rank], None
            try:
                lazuli.runtime.set_device(device.index)
                jobs.start_thread(job if len(self._devices) > 1 else None)
                own = batches.per_device_loader(device)
                results[rank] = loop_fn(self.models[rank], own, device, self._contexts[rank], **kwargs)
                _steps.sync(wait=True)
                _steps.wait_for_background_closures()
            except BaseException as error:
                error.add_note(f"This was in the loop of {device}.")
                errors.append(failure := error)
            job.leave(failure)

        threads = [
            threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(len(self._devices))
        ]
        try:
            for thread in threads:
                thread.start()
            with team.changed:
                team.changed.wait_for(lambda: errors or team.has_ended())
        except BaseException as interruption:
            errors.insert(0, interruption)
            team.abandon(interruption)
        batches._dealer.close(RankError("the loop of another device has failed") if errors else None)
        with team.changed:
            team.changed.wait_for(team.has_ended, _STOP_SECONDS)
        if errors:
            raise errors[0]
        return [results[rank] for rank in range(len(threads))]
