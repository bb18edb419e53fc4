"""What can be done with FSDP's parameters alone, by code that does not see their wrappers."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lazuli.ranks import jobs, place
from lazuli.ranks.jobs import Groups
from torch_xla import _collectives, _devices

_WHOLE_SHAPE, _GROUPS = "_fsdp_whole_shape", "_fsdp_groups"


def mark(part: Tensor, whole_shape: torch.Size, groups: Groups | None) -> None:
    vars(part).update({_WHOLE_SHAPE: whole_shape, _GROUPS: tuple(map(tuple, groups)) if groups else None})


def is_part(parameter: Tensor) -> bool:
    return hasattr(parameter, _WHOLE_SHAPE)


def read_whole(part: Tensor, wants_values: bool) -> Tensor:
    """The parameter on the CPU. Every rank calls it; one that wants no values gets untouched memory."""
    shape = getattr(part, _WHOLE_SHAPE)
    flat: Tensor = _collectives.all_gather(part.detach(), groups=getattr(part, _GROUPS))
    if not wants_values:
        return torch.empty(shape, dtype=part.dtype, device="cpu")
    return flat[: shape.numel()].view(shape).cpu()


def write_whole(part: Tensor, whole: Tensor) -> None:
    """Copies this rank's run of the parameter's elements."""
    position = jobs.group_of(getattr(part, _GROUPS)).members.index(place.current().rank)
    run = whole.detach().reshape(-1)[position * len(part) :][: len(part)]
    part.detach().copy_(F.pad(run, (0, len(part) - len(run))))


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor], max_norm: float, norm_type: float, groups: Groups | None = None
) -> Tensor:
    """As PyTorch's, with the norm over all ranks' parts. A parameter that is whole counts once."""
    parameters, norm_type = list(parameters), float(norm_type)
    parts, wholes = [p for p in parameters if is_part(p)], [p for p in parameters if not is_part(p)]

    def norm_of(tensors: list[Tensor]) -> Tensor:
        gradients = [tensor.grad for tensor in tensors if tensor.grad is not None and tensor.numel()]
        return nn.utils.get_total_norm(gradients, norm_type).to(_devices.device(), torch.float32)

    norms = [norm_of(wholes)] if wholes else []
    for own_groups in dict.fromkeys(getattr(part, _GROUPS) for part in parts):
        norm = norm_of([part for part in parts if getattr(part, _GROUPS) == own_groups])
        norms.append(_collectives.all_gather(norm, groups=groups or own_groups))
    flat = torch.cat([norm.reshape(-1) for norm in norms or [norm_of([])]])
    total: Tensor = torch.linalg.vector_norm(flat, norm_type)
    nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
