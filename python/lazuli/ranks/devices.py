"""The collectives of a group whose members each have a device that XLA can reach from the others'."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from lazuli import device_collectives
from lazuli.device_collectives import Collective, Kind
from lazuli.ranks.calls import Ranks
from lazuli.ranks.transport import Transport, by_dtype, scale_in_place


class DeviceTransport(abc.ABC):
    def __init__(self, rank: int, group: Ranks, device: torch.device) -> None:
        self.position, self.size = group.index(rank), len(group)
        self._rank, self._group, self._device = rank, group, device

    @abc.abstractmethod
    def _take_part(self, collective: Collective, tensor: Tensor) -> Tensor:
        """This member's result, from its tensor on its own device."""

    @abc.abstractmethod
    def exchange(self, payload: bytes) -> list[bytes]: ...

    def _run(self, collective: Collective, tensor: Tensor) -> Tensor:
        return self._take_part(collective, tensor.to(self._device)).to(tensor.device)

    def _run_in_place(self, collective: Collective, tensors: Sequence[Tensor]) -> None:
        for alike in by_dtype(tensors):
            flat = self._run(collective, torch.cat([tensor.to(self._device).reshape(-1) for tensor in alike]))
            parts = flat.split_with_sizes([tensor.numel() for tensor in alike])
            for tensor, part in zip(alike, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def all_reduce(self, tensors: Sequence[Tensor], reduction: str, scale: float = 1) -> None:
        self._run_in_place(Collective(Kind.ALL_REDUCE, reduction), tensors)
        scale_in_place(tensors, scale)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        self._run_in_place(Collective(Kind.BROADCAST, positions=[root]), tensors)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._run(Collective(Kind.ALL_GATHER), tensor)

    def reduce_scatter(self, rows: Tensor, reduction: str) -> Tensor:
        return self._run(Collective(Kind.REDUCE_SCATTER, reduction), rows)

    def all_to_all(self, rows: Tensor) -> Tensor:
        return self._run(Collective(Kind.ALL_TO_ALL), rows)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._run(Collective(Kind.PERMUTE, positions=[at for pair in pairs for at in pair]), tensor)


class JoinedTransport(DeviceTransport):
    """Among processes whose plugins have joined. Bytes still go through `host`."""

    def __init__(self, rank: int, group: Ranks, host: Transport) -> None:
        super().__init__(rank, group, torch.device("xla", 0))
        self._host = host

    def _take_part(self, collective: Collective, tensor: Tensor) -> Tensor:
        return device_collectives.run(collective, [tensor], processes=self._group)[0]

    def exchange(self, payload: bytes) -> list[bytes]:
        return self._host.exchange(payload)
