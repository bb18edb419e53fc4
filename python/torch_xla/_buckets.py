"""Collectives over many tensors, which travel together in flat buffers of a limited size."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lazuli.ranks.jobs import Groups
from torch_xla import _collectives

DEFAULT_CAP_MB = 160


def _listed(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    found = None if isinstance(tensors, Tensor) else list(tensors)
    if found is None or not all(isinstance(item, Tensor) for item in found):
        raise TypeError(f"{name} takes a list of tensors")
    return found


def _buckets(tensors: Sequence[Tensor], cap_mb: float) -> Iterator[list[int]]:
    """The positions of tensors that can share a buffer. One that is larger than the cap goes alone."""
    alike: dict[object, list[int]] = {}
    for position, tensor in enumerate(tensors):
        alike.setdefault((tensor.dtype, tensor.device), []).append(position)
    for positions in alike.values():
        bucket: list[int] = []
        filled = 0
        for position in positions:
            if bucket and filled + tensors[position].nbytes > cap_mb * 2**20:
                yield bucket
                bucket, filled = [], 0
            bucket.append(position)
            filled += tensors[position].nbytes
        yield bucket


def _exchange(blocks: list[Tensor], cap_mb: float, collective: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Each block is [rows, ...]. `collective` takes several as one matrix, and may change its height."""
    results = list(blocks)
    for bucket in _buckets(blocks, cap_mb):
        shapes = [blocks[position].shape[1:] for position in bucket]
        matrix = collective(torch.cat([blocks[position].flatten(1) for position in bucket], 1))
        columns = matrix.split_with_sizes([shape.numel() for shape in shapes], 1)
        for position, shape, values in zip(bucket, shapes, columns, strict=True):
            results[position] = values.reshape(len(matrix), *shape)
    return results


def _deliver(name: str, results: list[Tensor], output: Iterable[Tensor] | None) -> list[Tensor]:
    if output is None:
        # Copies, so that one result does not keep its whole bucket alive, or take it into a checkpoint.
        return [result.clone(memory_format=torch.contiguous_format) for result in results]
    targets = _listed(name, output)
    _collectives.deliver(name, results, targets, is_single=False)
    return targets


@torch.no_grad()
def all_gather_bucketized(
    input_list: Iterable[Tensor],
    dim: int = 0,
    groups: Groups | None = None,
    output: Iterable[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = DEFAULT_CAP_MB,
) -> list[Tensor]:
    """`all_gather` of each tensor."""
    name = "all_gather_bucketized"
    tensors = [tensor.reshape(tensor.shape or 1) for tensor in _listed(name, input_list)]
    blocks = [tensor.movedim(dim, 0)[None] for tensor in tensors]
    gathered = _exchange(blocks, bucket_cap_mb, lambda row: _collectives.all_gather(row, 0, groups))
    return _deliver(name, [rows.flatten(0, 1).movedim(0, dim) for rows in gathered], output)


@torch.no_grad()
def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: Iterable[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups | None = None,
    output: Iterable[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = DEFAULT_CAP_MB,
) -> list[Tensor]:
    """`reduce_scatter` of each tensor."""
    name = "reduce_scatter_bucketized"
    _collectives.check_part_count(name, shard_count, groups)
    tensors = _listed(name, input_list)
    blocks = [_collectives.as_rows(name, tensor, scatter_dim, shard_count, groups) for tensor in tensors]
    parts = _exchange(
        blocks,
        bucket_cap_mb,
        lambda rows: _collectives.reduce_scatter(reduce_type, rows, scale, 0, shard_count, groups),
    )
    return _deliver(name, [part[0] for part in parts], output)


def all_reduce_bucketized_gradients(
    gradients: Iterable[Tensor],
    scale: float,
    groups: Groups | None = None,
    pin_layout: bool = True,
    bucket_cap_mb: float = 0,
) -> None:
    """Replaces each tensor by `scale` times its sum over the ranks."""
    tensors = list(
        {id(item): item for item in _listed("all_reduce_bucketized_gradients", gradients)}.values()
    )
    for bucket in _buckets(tensors, bucket_cap_mb):
        _collectives.all_reduce(
            _collectives.REDUCE_SUM, [tensors[position] for position in bucket], scale, groups
        )
