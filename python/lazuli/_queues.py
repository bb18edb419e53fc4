"""`torch.xla`'s streams and events. A device works in the order recorded, so all its streams are one."""

import contextlib
import time
from typing import Any

import torch

from lazuli import _native, runtime


class Event:
    """Asking whether it has happened, or recording one for timing, ends the step and waits for it."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("an xla event cannot be shared with another process")
        self._is_timed = enable_timing
        self._awaited: int | None = None  # The device's index, until its work is known to be done.
        self._seconds: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._awaited = stream.device_index if stream else runtime.current_device()
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        if self._awaited is None:
            return
        if _native.core().lz_thread_grouping() and not self._is_timed:
            runtime.wait()  # FSDP waits only so as not to run ahead, which must not split a compiled step.
        else:
            runtime.end_step(wait=True, index=self._awaited)
            self._awaited = None

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("both events must be created with enable_timing=True, and recorded")
        return 1e3 * (end_event._seconds - self._seconds)


class Stream(contextlib.AbstractContextManager["Stream"]):
    stream_id, device_type = 0, torch._C._autograd.DeviceType.XLA.value

    def __init__(self, device: torch.device | str | int | None = None, priority: int = 0) -> None:
        index = torch.device(device).index if isinstance(device, str | torch.device) else device
        self.device_index: int = runtime.current_device() if index is None else index
        self.device, self.priority = torch.device("xla", self.device_index), priority

    def __exit__(self, *_: Any) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        runtime.end_step(wait=True, index=self.device_index)

    def query(self) -> bool:
        self.synchronize()
        return True


def current_stream(device: torch.device | str | int | None = None) -> Stream:
    return Stream(device)


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()
