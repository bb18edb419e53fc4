"""Collectives between processes, through the host and torch.distributed's Gloo."""

import contextlib
import datetime
import functools
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from lazuli.device_collectives import Kind
from lazuli.ranks.mailboxes import Mailboxes
from lazuli.ranks.payloads import Payload

NARROW_FLOATS = (torch.bfloat16, torch.float16)

# So many elements are reduced at a time, which bounds the scratch memory.
_PIECE = 1 << 20
_MOST_KEPT_BYTES = 64 << 20
# Up to this many bytes for each member, the number of messages matters more than the number of copies.
_MOST_SMALL_BYTES = 1 << 16

# What Gloo adds these in. Its other reductions drop NaNs, so all the rest is gathered and reduced here.
_SUMMED_AS = {
    **{dtype: dtype for dtype in (torch.float32, torch.float64, torch.int32, torch.int64)},
    **dict.fromkeys(NARROW_FLOATS, torch.float32),
}
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def _holding(source: Tensor, target: Tensor) -> Tensor:
    return target if target.data_ptr() == source.data_ptr() else target.copy_(source)


def _reduce_rows(rows: Sequence[Tensor], reduction: str, scale: float, out: Tensor) -> None:
    """`out` may be one of the first two rows."""
    is_narrow = out.dtype in NARROW_FLOATS
    total = rows[0].float() if is_narrow else rows[0]
    for row in rows[1:]:
        total = _COMBINE[reduction](total, row, out=total if is_narrow else out)
    _holding(total if scale == 1 else total.mul_(scale), out)


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads started in here do not preempt others when they wake.

    Gloo's socket thread spins while its sending thread holds a lock. If it takes the core from that thread,
    the collective loses a whole time slice.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs time.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class GlooTransport:
    """`finish` waits for a piece of Gloo's work, and says why if it cannot be done."""

    def __init__(
        self,
        store: Store,
        position: int,
        size: int,
        host: int,
        address: str | None,
        finish: Callable[[Any], None],
    ) -> None:
        self.position, self.size = position, size
        self._host, self._finish = host, finish
        self._scratch = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        gloo: Any = dist.ProcessGroupGloo
        patience = datetime.timedelta(days=365)  # `finish` has the limit.
        with _starting_batch_threads():
            if address is None:
                self.backend = gloo(store, position, size, patience)
            else:
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=address)]
                options._timeout, options._threads = patience, 1
                self.backend = gloo(store, position, size, options)

    def _kept(self, count: int, dtype: torch.dtype) -> Tensor:
        """In memory that is used again, to save page faults."""
        size = count * dtype.itemsize
        pages = self._scratch if len(self._scratch) >= size else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if size <= _MOST_KEPT_BYTES:
            self._scratch = pages
        return torch.frombuffer(pages, dtype=dtype, count=count)

    @torch.inference_mode()  # The program may have made the tensors in that mode.
    def run(self, payload: Payload) -> None:
        kind, reduction, positions = payload.collective
        source, result = payload.open(may_overwrite=kind in (Kind.ALL_REDUCE, Kind.BROADCAST))
        if result is None:
            self._broadcast(source, self.position)
        elif kind == Kind.ALL_REDUCE:
            self._all_reduce(source, reduction, payload.scale, result)
        elif kind == Kind.BROADCAST:
            self._broadcast(
                _holding(source, result) if self.position == positions[0] else result, positions[0]
            )
        elif kind == Kind.ALL_GATHER:
            self._all_gather(source, result.view(self.size, -1))
        elif kind == Kind.REDUCE_SCATTER:
            self._reduce_scatter(source.view(self.size, -1), reduction, payload.scale, result)
        elif kind == Kind.ALL_TO_ALL:
            self._swap(source, result)
        else:
            self._permute(source, list(zip(positions[::2], positions[1::2], strict=True)), result)

    @functools.cached_property
    def _mailboxes(self) -> Mailboxes | None:
        # The barrier must not refer to this object, or Gloo's threads would outlive its last user.
        finish, backend = self._finish, self.backend
        return Mailboxes.connect(self._host, self.position, self.exchange, lambda: finish(backend.barrier()))

    def _mailboxes_for(self, row_bytes: int) -> Mailboxes | None:
        return self._mailboxes if row_bytes > _MOST_SMALL_BYTES else None

    def _reduce_scatter(self, rows: Tensor, reduction: str, scale: float, out: Tensor) -> None:
        if mailboxes := self._mailboxes_for(out.nbytes):
            for piece, parts in mailboxes.share(rows):
                parts.insert(0, parts.pop(self.position))  # First, since it may be where the result goes.
                _reduce_rows(parts, reduction, scale, out[piece])
            return
        received = self._kept(rows.numel(), rows.dtype)
        self._swap(rows.view(-1), received)
        _reduce_rows(received.view(rows.shape).unbind(), reduction, scale, out)

    def _all_reduce(self, source: Tensor, reduction: str, scale: float, out: Tensor) -> None:
        done = 0
        if self._mailboxes_for(source.nbytes // self.size):
            done = len(source) - len(source) % self.size
            rows = out[:done].view(self.size, -1)
            self._reduce_scatter(source[:done].view(rows.shape), reduction, scale, rows[self.position])
            self._all_gather(rows[self.position], rows)
        for piece in (slice(start, start + _PIECE) for start in range(done, len(source), _PIECE)):
            self._reduce_piece(source[piece], reduction, scale, out[piece])

    def _reduce_piece(self, source: Tensor, reduction: str, scale: float, out: Tensor) -> None:
        summed_as = _SUMMED_AS.get(source.dtype) if reduction == "sum" else None
        if summed_as is None:
            rows = self._kept(self.size * len(source), source.dtype).view(self.size, -1)
            self._all_gather(source, rows)
            _reduce_rows(rows.unbind(), reduction, scale, out)
            return
        total = _holding(source, out if summed_as == out.dtype else self._kept(len(source), summed_as))
        self._finish(self.backend.allreduce([total]))
        _holding(total if scale == 1 else total.mul_(scale), out)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._finish(self._start_broadcast(tensor, root))

    def _start_broadcast(self, tensor: Tensor, root: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self.backend.broadcast([_bytes_of(tensor)], options)

    def _all_gather(self, source: Tensor, rows: Tensor) -> None:
        if mailboxes := self._mailboxes_for(source.nbytes):
            for piece, parts in mailboxes.share(source[None]):
                for part, row in zip(parts, rows, strict=True):
                    _holding(part, row[piece])
        elif source.nbytes <= _MOST_SMALL_BYTES:
            self._finish(self.backend.allgather([list(_bytes_of(rows))], [_bytes_of(source)]))
        else:  # Gloo would gather into memory of its own, and copy from there.
            _holding(source, rows[self.position])
            for work in [self._start_broadcast(row, root) for root, row in enumerate(rows)]:
                self._finish(work)

    def _swap(
        self, source: Tensor, out: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> None:
        """Sends and receives so many bytes for each member, by default equal parts."""
        given = _bytes_of(source)[: sum(sent) if sent else None]
        target = _bytes_of(out)[: sum(received) if received else None]
        self._finish(self.backend.alltoall_base(target, given, received, sent, dist.AllToAllOptions()))

    def _permute(self, source: Tensor, pairs: Sequence[tuple[int, int]], out: Tensor) -> None:
        sent = [source.nbytes * ((self.position, other) in pairs) for other in range(self.size)]
        received = [source.nbytes * ((other, self.position) in pairs) for other in range(self.size)]
        self._swap(source, out if any(received) else out.zero_(), sent, received)

    def exchange_padded(self, payload: bytes, width: int) -> list[bytes]:
        """Each member's payload, with spaces after it up to a width that they all know."""
        if width == 0:
            return [b""] * self.size
        mine, everyone = bytearray(payload.ljust(width)), bytearray(width * self.size)
        targets = list(torch.frombuffer(everyone, dtype=torch.uint8).view(self.size, width))
        self._finish(self.backend.allgather([targets], [torch.frombuffer(mine, dtype=torch.uint8)]))
        return [bytes(everyone[start : start + width]) for start in range(0, len(everyone), width)]

    def exchange(self, payload: bytes) -> list[bytes]:
        sizes = [int(size) for size in self.exchange_padded(b"%d" % len(payload), 20)]
        padded = self.exchange_padded(payload, max(sizes))
        return [found[:size] for found, size in zip(padded, sizes, strict=True)]
