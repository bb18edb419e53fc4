"""The collectives of `xm`. None records a gradient. `pin_layout` has no effect."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazuli import _sparse
from lazuli.device_collectives import Collective, Kind
from lazuli.ranks import collectives, jobs, place
from lazuli.ranks.calls import describe
from lazuli.ranks.collectives import check_reduction
from lazuli.ranks.jobs import Groups
from torch_xla import _nests, _traced_collectives, _transfer
from torch_xla._save import save
from torch_xla._traced_collectives import members_of

REDUCE_SUM, REDUCE_MUL, REDUCE_MIN, REDUCE_MAX, REDUCE_AND, REDUCE_OR = (
    "sum",
    "mul",
    "min",
    "max",
    "and",
    "or",
)

# Marks a parameter that holds only this rank's part, whose gradient must not be averaged with other parts.
IS_SHARD = "_is_sharded"


def _plain(groups: Groups | None) -> list[list[int]] | None:
    return [[int(rank) for rank in group] for group in groups] if groups else None


def _as_text(groups: Groups | None) -> str:
    return str(_plain(groups) or "")


def _group_size(groups: Groups | None) -> int:
    return len(members_of(_as_text(groups)))


def _run(
    name: str,
    collective: Collective,
    tensors: Sequence[Tensor],
    groups: Groups | None,
    scale: float = 1,
    unseen: object = None,
    **options: object,
) -> list[Tensor]:
    """`options` and `unseen` are what else the ranks must agree on. Messages show the first."""
    shown = {**options, "groups": _plain(groups)}
    words = ", ".join([f"{key}={value!r}" for key, value in shown.items() if value is not None])
    kind, reduction, positions = collective
    run = _traced_collectives.operator if torch.compiler.is_compiling() else _traced_collectives.run
    sources, group_text = [tensor.detach() for tensor in tensors], _as_text(groups)
    return list(
        run(
            sources, int(kind), reduction, list(positions), group_text, float(scale), name, words, str(unseen)
        )
    )


def _overwrite(targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    with torch.no_grad():
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)


def _tensor_list(name: str, tensors: Any) -> list[Tensor]:
    found = list(tensors)
    for item in found:
        if not isinstance(item, Tensor):
            raise TypeError(f"{name} takes tensors, but got {type(item).__name__}")
    return found


def check_part_count(name: str, count: int, groups: Groups | None) -> None:
    if count != _group_size(groups):
        raise ValueError(f"{name}: cannot give {count} parts to a group of {_group_size(groups)}")


def as_rows(name: str, tensor: Tensor, dim: int, count: int, groups: Groups | None) -> Tensor:
    """The tensor cut along `dim` into a part for each member of the group, with the parts stacked."""
    check_part_count(name, count, groups)
    if tensor.size(dim) % count:
        raise ValueError(
            f"{name}: dimension {dim} of {list(tensor.shape)} does not divide into {count} parts"
        )
    dim %= tensor.dim()
    return tensor.detach().unflatten(dim, (count, tensor.size(dim) // count)).movedim(dim, 0)  # type: ignore[no-untyped-call, no-any-return]


def _join_rows(rows: Tensor, dim: int) -> Tensor:
    if rows.dim() == 1:
        return rows
    dim %= rows.dim() - 1
    return rows.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def deliver(name: str, results: list[Tensor], output: Any, is_single: bool) -> Any:
    if output is None:
        return results[0] if is_single else results
    targets = _tensor_list(name, [output] if is_single else output)
    if (given := [list(t.shape) for t in targets]) != (wanted := [list(t.shape) for t in results]):
        raise ValueError(f"{name}: the output has the shapes {given}, but the result has {wanted}")
    _overwrite(targets, results)
    return output


def _reduce(
    name: str,
    reduction: str,
    tensors: list[Tensor],
    scale: float,
    groups: Groups | None,
    unseen: object = None,
) -> list[Tensor]:
    check_reduction(reduction, tensors)
    return _run(name, Collective(Kind.ALL_REDUCE, reduction), tensors, groups, scale, unseen, op=reduction)


def all_reduce(
    reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups | None = None, pin_layout: bool = True
) -> Any:
    """`scale` times the reduction over the ranks: of a tensor as a new tensor, and of a list in place."""
    if isinstance(inputs, Tensor):
        return _reduce("all_reduce", reduce_type, [inputs], scale, groups)[0]
    tensors = _tensor_list("all_reduce", inputs)
    results = _reduce("all_reduce", reduce_type, tensors, scale, groups)
    if scale != 1 or _group_size(groups) > 1:
        _overwrite(tensors, results)
    return inputs


def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups | None = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """The ranks' tensors concatenated along `dim`, a 0-dim one as one element. Also takes a list."""
    is_single = isinstance(value, Tensor)
    tensors = _tensor_list("all_gather", [value] if is_single else value)
    for tensor in tensors:
        torch.atleast_1d(tensor).size(dim)  # type: ignore[no-untyped-call]  # Raises if there is no such dimension.
    gathered = _run("all_gather", Collective(Kind.ALL_GATHER), tensors, groups, dim=dim)
    results = [_join_rows(rows, dim) for rows in gathered]
    return deliver("all_gather", results, output, is_single)


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups | None = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """This rank's part, along `scatter_dim`, of `scale` times the reduction. Also takes a list."""
    is_single = isinstance(input, Tensor)
    tensors = _tensor_list("reduce_scatter", [input] if is_single else input)
    check_reduction(reduce_type, tensors)
    parts = [as_rows("reduce_scatter", tensor, scatter_dim, shard_count, groups) for tensor in tensors]
    collective = Collective(Kind.REDUCE_SCATTER, reduce_type)
    results = _run("reduce_scatter", collective, parts, groups, scale, op=reduce_type, dim=scatter_dim)
    return deliver("reduce_scatter", results, output, is_single)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups | None = None,
    pin_layout: bool = True,
) -> Tensor:
    """Sends each rank its part along `split_dimension`, and concatenates the parts that arrive."""
    rows = as_rows("all_to_all", value, split_dimension, split_count, groups)
    value.size(concat_dimension)  # Raises if there is no such dimension.
    [rows] = _run(
        "all_to_all",
        Collective(Kind.ALL_TO_ALL),
        [rows],
        groups,
        split=split_dimension,
        concat=concat_dimension,
    )
    return _join_rows(rows, concat_dimension)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Sends along each `[source, target]`. A rank that is no target gets zeros."""
    routes, size = [(int(source), int(target)) for source, target in pairs], _group_size(None)
    for ends in zip(*routes, strict=True):
        if len(set(ends)) < len(ends) or not set(ends) <= set(range(size)):
            raise ValueError(
                f"collective_permute: in {routes}, ranks 0 to {size - 1} may each send once and receive once"
            )
    collective = Collective(Kind.PERMUTE, positions=[end for route in routes for end in route])
    return _run("collective_permute", collective, [value], None, pairs=routes)[0]


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups | None = None, pin_layout: bool = True
) -> None:
    """Overwrites the tensors with those of the rank `root_ordinal`, which must be in the caller's group."""
    found, group = _tensor_list("collective_broadcast", tensors), members_of(_as_text(groups))
    if root_ordinal not in group:
        raise ValueError(
            f"collective_broadcast: the root, {root_ordinal}, is not among the ranks {list(group)}"
        )
    # Each group has a root of its own, so it meets by itself.
    own = [group] if groups else None
    collective = Collective(Kind.BROADCAST, positions=[group.index(root_ordinal)])
    if len(group) > 1:
        _overwrite(found, _run("collective_broadcast", collective, found, own, root=root_ordinal))


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "_local_tensor")


def broadcast_master_param(model: torch.nn.Module) -> None:
    """Gives every rank the parameters and buffers of rank 0."""
    tensors = [*model.parameters(), *model.buffers()]
    collective_broadcast([t for t in tensors if not getattr(t, IS_SHARD, False) and not _is_dtensor(t)])


def _parameters_of(optimizer: Any) -> list[Tensor]:
    # fastai's optimizers are no torch.optim.Optimizer, and some wrappers have only the state.
    groups = getattr(optimizer, "param_groups", None) or optimizer.__getstate__()["param_groups"]
    return list({id(item): item for group in groups for item in group["params"]}.values())


def reduce_gradients(optimizer: Any, groups: Groups | None = None, pin_layout: bool = True) -> None:
    """Averages the optimizer's gradients over the ranks. A mesh of all ranks has done that already."""
    size = _group_size(None)
    if size == 1:
        return
    gradients = {}
    for position, parameter in enumerate(_parameters_of(optimizer)):
        if (gradient := parameter.grad) is None or getattr(parameter, IS_SHARD, False):
            continue
        if not _is_dtensor(gradient):
            gradients[position] = gradient
        elif groups:
            gradients[position] = gradient._local_tensor  # type: ignore[attr-defined]
        elif gradient.device_mesh.size() < size:  # type: ignore[attr-defined]
            raise ValueError(
                "reduce_gradients: a gradient is a DTensor on only some of the ranks, so `groups` must say "
                "which ranks hold the same part of it"
            )
    # The ranks have looked up different rows, and perhaps not equally many.
    sparse = [(gradient, _sparse.spread(gradient)) for gradient in gradients.values() if gradient.is_sparse]
    found = [x for x in gradients.values() if not x.is_sparse] + [x for _, parts in sparse for x in parts]
    scale = 1 / _group_size(groups)
    _overwrite(found, _reduce("reduce_gradients", REDUCE_SUM, found, scale, groups, list(gradients)))
    for gradient, parts in sparse:
        gradient.copy_(_sparse.collect(*parts))


def _exchange(name: str, tag: str, payload: bytes, ranks: Sequence[int]) -> list[bytes]:
    call = describe(name, tag=tag, replicas=list(ranks) or None)
    return collectives.exchange(call, jobs.group_of([ranks] if ranks else None), payload)


def rendezvous(tag: str, payload: bytes | str = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Waits for all ranks, or all of `replicas`, to call it with this tag. Returns their payloads."""
    if not isinstance(payload, (str, bytes, bytearray)):
        raise TypeError(f"rendezvous: the payload must be bytes, not {type(payload).__name__}")
    return _exchange(
        "rendezvous", tag, payload.encode() if isinstance(payload, str) else bytes(payload), replicas
    )


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """`reduce_fn` of the list of every rank's `data`, whose tensors arrive on the CPU."""
    file = io.BytesIO()
    save(_nests.map_tensors(data, lambda tensor: tensor.detach().cpu()), file, master_only=False)
    payloads = _exchange("mesh_reduce", tag, file.getvalue(), ())
    return reduce_fn([torch.load(io.BytesIO(payload), weights_only=False) for payload in payloads])


def do_on_ordinals(target: Callable[..., Any], data: Any = (), ordinals: Sequence[int] = (0,)) -> Any:
    """Calls `target(*data)`, with CPU tensors, on some ranks while the others wait."""
    is_chosen = place.current().rank in ordinals
    result = target(*_nests.map_tensors(data, _transfer.HostCopier())) if is_chosen else None
    rendezvous("do_on_ordinals")
    return result
