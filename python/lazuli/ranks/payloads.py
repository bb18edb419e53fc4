"""What a collective sends, and where its result goes, as the thread that moves the data sees them."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazuli import _c_api, _native
from lazuli.device_collectives import Collective


class Part(NamedTuple):
    """One tensor's share of a call. Both tensors have elements, and at least one dimension."""

    collective: Collective
    source: Tensor
    result: Tensor | None  # Contiguous, and still empty. None if this rank only sends.
    scale: float = 1  # Only for a sum on the host, which may be too large for its dtype until it is scaled.


class HostPayload:
    def __init__(self, part: Part) -> None:
        self.collective, self.scale = part.collective, part.scale
        self._source = part.source.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
        self._result = None if part.result is None else part.result.view(-1)

    def is_computed(self) -> bool:
        return True

    def open(self, may_overwrite: bool) -> tuple[Tensor, Tensor | None]:
        return self._source, self._result

    def end(self, failure: str | None) -> None:
        pass


class Promise:
    """lz_promise. It must be ended."""

    def __init__(self, address: int, part: Part) -> None:
        self.collective, self.scale = part.collective, part.scale
        self._address, self._dtype = address, part.source.dtype
        self._sizes = part.source.nbytes, 0 if part.result is None else part.result.nbytes

    def is_computed(self) -> bool:
        """Waits a little. Raises if the step that computes the source has failed."""
        is_computed = ctypes.c_bool()
        _native.core().lz_promise_poll(self._address, is_computed)
        return is_computed.value

    def open(self, may_overwrite: bool) -> tuple[Tensor, Tensor | None]:
        """The source and the result as flat CPU tensors, which must not outlast the promise."""
        source, result = ctypes.c_void_p(), ctypes.c_void_p()
        _native.core().lz_promise_open(self._address, may_overwrite, source, result)
        return self._view(source, self._sizes[0]), self._view(result, self._sizes[1]) if result else None

    def _view(self, address: ctypes.c_void_p, size: int) -> Tensor:
        return torch.frombuffer(_memory_at(address, size, _WRITABLE), dtype=self._dtype)

    def join(self, processes: Sequence[int]) -> None:
        kind, reduction, positions = self.collective
        collective = _c_api.Collective(kind, reduction.encode(), _integers(positions), len(positions))
        _native.core().lz_promise_join(self._address, collective, _integers(processes), len(processes))

    def end(self, failure: str | None) -> None:
        address, self._address = self._address, 0
        if address and failure is None:
            _native.core().lz_promise_keep(address)
        elif address and failure:
            _native.core().lz_promise_break(address, failure.encode(errors="replace"))


Payload = HostPayload | Promise

# An array of ctypes would make a type for each size, and keep it for ever.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200  # PyBUF_WRITE


def _integers(numbers: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(numbers))(*numbers)


def take(parts: Sequence[Part]) -> list[Payload]:
    """The sources are all on the device, whose pending work is then queued, or else none is."""
    if not parts or parts[0].source.device.type != "xla":
        return [HostPayload(part) for part in parts]
    results = [part.result for part in parts if part.result is not None]
    addresses = _native.call("create_promises", [part.source for part in parts], results)
    return [Promise(address, part) for address, part in zip(addresses, parts, strict=True)]
