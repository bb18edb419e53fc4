"""The parameters of one FSDP wrapper: this rank's parts, and the whole tensors while they are needed."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lazuli.device_collectives import Collective, Kind
from lazuli.ranks import collectives, jobs, place
from lazuli.ranks.calls import describe
from lazuli.ranks.jobs import Groups
from torch_xla._collectives import IS_SHARD


@dataclasses.dataclass
class Sharded:
    part: nn.Parameter  # What `parameters()` and `state_dict()` give.
    whole: Tensor  # What the module's attribute gives. Its storage is empty unless it is gathered.


def _rows(tensor: Tensor, count: int) -> Tensor:
    """The elements in `count` equal rows, with zeros after the last."""
    length = -(-tensor.numel() // count)
    return F.pad(tensor.reshape(-1), (0, length * count - tensor.numel())).view(count, length)


def _by_dtype(items: Iterable[Sharded]) -> Iterable[list[Sharded]]:
    groups: dict[torch.dtype, list[Sharded]] = {}
    for item in items:
        groups.setdefault(item.whole.dtype, []).append(item)
    return groups.values()


class Shards:
    def __init__(self, name: str, groups: Groups | None) -> None:
        self.name = name
        self._group = jobs.group_of(groups)
        group = self._group.members
        self.position, self.count = group.index(place.current().rank), len(group)
        self.items: list[Sharded] = []
        self.is_gathered = False

    def take(self, module: nn.Module, device: torch.device, compute_dtype: torch.dtype | None) -> None:
        """Shards the module's parameters that no inner wrapper has. Each Parameter becomes its part."""
        owned = [
            (f"{path}.{name}".lstrip("."), owner, name, parameter)
            for path, owner in module.named_modules()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if name not in vars(owner)
        ]
        for path, _, _, parameter in owned:
            if getattr(parameter, IS_SHARD, False):
                raise ValueError(
                    f"{path} is shared with a module in another FSDP wrapper; one must hold all its uses"
                )
            if parameter.is_meta:
                raise ValueError(f"{path} is on the meta device, so FSDP needs a param_init_fn that fills it")
        taken: dict[int, Sharded] = {}
        for _, owner, name, parameter in owned:
            if id(parameter) not in taken:
                taken[id(parameter)] = self._shard(parameter, device, compute_dtype)
            # An instance's attribute comes before a module's parameter of the same name.
            vars(owner)[name] = taken[id(parameter)].whole
        self.items = list(taken.values())

    def _shard(
        self, parameter: nn.Parameter, device: torch.device, compute_dtype: torch.dtype | None
    ) -> Sharded:
        dtype = compute_dtype if compute_dtype and parameter.is_floating_point() else parameter.dtype
        whole = torch.empty(parameter.shape, dtype=dtype, device=device)
        whole.untyped_storage().resize_(0)
        parameter.grad = None
        parameter.data = _rows(parameter.detach(), self.count)[self.position].to(device, copy=True)
        setattr(parameter, IS_SHARD, True)
        return Sharded(parameter, whole)

    def gather(self) -> None:
        for alike in _by_dtype(self.items):
            with torch.no_grad():
                parts = torch.cat([item.part.to(item.whole.dtype) for item in alike])
                call = describe("FSDP gather", [parts], of=self.name)
                [gathered] = collectives.run(call, Collective(Kind.ALL_GATHER), [parts], self._group)
                columns = gathered.split_with_sizes([len(item.part) for item in alike], dim=1)
                for item, rows in zip(alike, columns, strict=True):
                    whole = item.whole.requires_grad_(item.part.requires_grad)
                    whole.untyped_storage().resize_(whole.nbytes)
                    # Through `.data`, since autograd has saved this tensor and its values are the same again.
                    whole.data.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))
        self.is_gathered = True

    def free(self) -> None:
        self.is_gathered = False
        for item in self.items:
            item.whole.untyped_storage().resize_(0)

    def reduce_gradients(self, divisors: Sequence[float], in_float32: bool) -> None:
        """Adds to each part's gradient its share of the ranks' sum, divided before and after the sum."""
        positions = [position for position, item in enumerate(self.items) if item.whole.grad is not None]
        for alike in _by_dtype(self.items[position] for position in positions):
            with torch.no_grad():
                rows = torch.cat(
                    [_rows(grad, self.count) for item in alike if (grad := item.whole.grad) is not None], 1
                )
                rows = rows.to(torch.promote_types(rows.dtype, torch.float32)) if in_float32 else rows
                rows = rows / divisors[0]
            for item in alike:
                item.whole.grad = None
            call = describe("FSDP reduce_scatter", [rows], positions, of=self.name)
            [total] = collectives.run(call, Collective(Kind.REDUCE_SCATTER, "sum"), [rows], self._group)
            with torch.no_grad():
                shares = total.split_with_sizes([len(item.part) for item in alike])
                for item, share in zip(alike, shares, strict=True):
                    gradient = share.to(item.part.dtype) / divisors[1]
                    item.part.grad = gradient if item.part.grad is None else item.part.grad.add_(gradient)
