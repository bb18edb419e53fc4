"""The collectives under `xm`, `torch.distributed` and FSDP. They change no tensor, and record no gradient."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazuli import runtime
from lazuli._untraced import untraced
from lazuli.device_collectives import Collective, Kind
from lazuli.ranks import jobs
from lazuli.ranks.calls import DEVICE_LANE, Call, Group
from lazuli.ranks.gloo import NARROW_FLOATS
from lazuli.ranks.payloads import Part
from lazuli.ranks.processes import ProcessJob, Ticket

REDUCTIONS = ("sum", "mul", "min", "max", "and", "or")

# On the host, a tensor of this many bytes costs more to copy into a bucket than to send by itself.
_LEAST_BYTES_ALONE = 1 << 19


def check_reduction(reduction: str, tensors: Sequence[Tensor]) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"the reduction is {reduction!r}; it can be {', '.join(map(repr, REDUCTIONS))}")
    for dtype in [tensor.dtype for tensor in tensors]:
        is_unordered = dtype.is_complex and reduction in ("min", "max")
        if is_unordered or ((dtype.is_floating_point or dtype.is_complex) and reduction in ("and", "or")):
            raise TypeError(f"the reduction {reduction!r} does not apply to {dtype}")


def result_shape(kind: int, shape: Sequence[int], size: int) -> Sequence[int]:
    return (size, *shape) if kind == Kind.ALL_GATHER else shape[1:] if kind == Kind.REDUCE_SCATTER else shape


class Started(NamedTuple):
    """A call that this rank has made."""

    # Where it `is_lazy`, the results can be used at once. Otherwise only after `wait`.
    results: Callable[[], list[Tensor]]
    is_lazy: bool = True
    job: ProcessJob | None = None
    ticket: Ticket | None = None

    def wait(self, seconds: float | None = None) -> None:
        """Until the other ranks have made the same call, and if it is not lazy, until it is done."""
        if self.job and self.ticket:
            stage = self.ticket.met if self.is_lazy else self.ticket.done
            if failure := self.job.wait(self.ticket, stage, seconds):
                raise failure

    def is_done(self) -> bool:
        return self.ticket is None or self.ticket.done.done()


def _plain(tensor: Tensor, device: torch.device) -> Tensor:
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.detach().to(device)
    # Such as the result of a functional collective, which has no storage of its own.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


def _buckets(kind: Kind, tensors: Sequence[Tensor], least_alone: float) -> list[list[int]]:
    """The positions of the tensors that travel together."""
    buckets: dict[object, list[int]] = {}
    for position, tensor in enumerate(tensors):
        can_share = kind in (Kind.ALL_REDUCE, Kind.BROADCAST) and tensor.nbytes < least_alone
        if tensor.numel():
            buckets.setdefault(tensor.dtype if can_share else position, []).append(position)
    return list(buckets.values())


def _alone(collective: Collective, tensor: Tensor, shape: Sequence[int], scale: float) -> Tensor:
    is_zero = collective.kind == Kind.PERMUTE and not collective.positions
    result = (
        tensor.new_zeros(shape) if is_zero else tensor.detach().clone(memory_format=torch.contiguous_format)
    )
    return _scaled(result.view(shape), scale).detach()


@torch.no_grad()
def start(
    call: Call,
    collective: Collective,
    tensors: Sequence[Tensor],
    group: Group,
    scale: float = 1,
    shapes: Sequence[Sequence[int]] | None = None,
) -> Started:
    """Each result is `scale` times what lz_collective gives, on its tensor's device, in `shapes`."""
    size, job = len(group.members), jobs.current()
    shapes = shapes or [result_shape(collective.kind, tensor.shape, size) for tensor in tensors]
    if len(group.everyone) > 1:
        runtime.start_if_ranks_must_join()
    if size == 1 or (collective.kind == Kind.PERMUTE and not collective.positions):
        if len(group.everyone) > 1:
            job.exchange(call, group, b"")
        alone = [_alone(collective, *pair, scale) for pair in zip(tensors, shapes, strict=True)]
        return Started(lambda: alone)

    uses_xla = job.has_joined_devices and group.lane == DEVICE_LANE
    devices = [tensor.device for tensor in tensors]
    is_on_device = uses_xla or any(device.type == "xla" for device in devices)
    device = torch.device("xla", runtime.current_device()) if is_on_device else torch.device("cpu")
    buckets = _buckets(collective.kind, tensors, math.inf if uses_xla else _LEAST_BYTES_ALONE)
    parts = []
    for bucket in buckets:
        sources = [torch.atleast_1d(_plain(tensors[position], device)) for position in bucket]  # type: ignore[no-untyped-call]
        if len(bucket) == 1:
            source, shape = sources[0], shapes[bucket[0]] or [1]
        else:
            source = torch.cat([source.reshape(-1) for source in sources])
            shape = source.shape
        is_scaled_early = source.dtype in NARROW_FLOATS and not uses_xla
        parts.append(Part(collective, source, source.new_empty(shape), scale if is_scaled_early else 1))
    made = [(part.result, part.scale) for part in parts]
    results = [tensor.new_empty(shape) for tensor, shape in zip(tensors, shapes, strict=True)]

    @torch.no_grad()
    def unpack() -> list[Tensor]:
        for bucket, (whole, done) in zip(buckets, made, strict=True):
            assert whole is not None
            counts = [results[position].numel() for position in bucket]
            pieces = whole.split_with_sizes(counts) if len(bucket) > 1 else [whole]
            for position, piece in zip(bucket, pieces, strict=True):
                result = _scaled(piece.view(shapes[position]), scale if done == 1 else 1)
                results[position] = result.to(devices[position]).detach()
        return results

    ticket = job.start(call, group, parts)
    is_lazy = all(device.type == "xla" for device in devices)
    return Started(unpack, is_lazy, job if isinstance(job, ProcessJob) else None, ticket)


@untraced
def run(
    call: Call, collective: Collective, tensors: Sequence[Tensor], group: Group, scale: float = 1
) -> list[Tensor]:
    started = start(call, collective, tensors, group, scale)
    started.wait()
    return started.results()


@untraced
def exchange(call: Call, group: Group, payload: bytes = b"") -> list[bytes]:
    """The members' payloads."""
    if len(group.everyone) == 1:
        return [payload]
    runtime.start_if_ranks_must_join()
    return jobs.current().exchange(call, group, payload)


@torch.no_grad()
def start_message(call: Call, tensor: Tensor, source: int, target: int) -> Started:
    """Between two processes, through the host. Each direction has a lane, so both can send first."""
    job, pair = jobs.of_process(), (min(source, target), max(source, target))
    runtime.start_if_ranks_must_join()
    broadcast, received = Collective(Kind.BROADCAST, positions=[pair.index(source)]), []
    if job.place.rank == source:
        part = Part(broadcast, torch.atleast_1d(_plain(tensor, tensor.device)), None)  # type: ignore[no-untyped-call]
    else:
        received = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")]
        part = Part(broadcast, received[0].view(-1), received[0].view(-1))
    ticket = job.start(
        call, Group(pair, pair, f"from {source} to {target}"), [part] if tensor.numel() else []
    )
    return Started(lambda: received, False, job, ticket)
