"""Streams and events, which adapter/device.cpp implements. All the streams of a device are one."""

import contextlib
from typing import Any, Self

import torch

from lazuli._device_module._index import Device, index_of


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "xla"


class Event(metaclass=_EventType):
    """Asking whether it has happened, or recording one for timing, ends the step and waits for it.

    It makes a plain `torch.Event`, whose methods refuse a subclass.
    """

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        if interprocess:
            raise NotImplementedError("an xla event cannot be shared with another process")
        return torch.Event("xla", enable_timing=enable_timing)


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: Device = None, priority: int = 0) -> Self:
        self = super().__new__(
            cls,
            stream_id=0,
            device_index=index_of(device),
            device_type=torch._C._autograd.DeviceType.XLA.value,
        )
        self.priority = priority
        return self


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        index_of(stream.device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    set_stream(stream)
    return contextlib.nullcontext()


def is_current_stream_capturing() -> bool:
    return False
