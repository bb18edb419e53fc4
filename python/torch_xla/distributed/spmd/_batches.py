"""Putting together one batch from the rows that each process has loaded."""

import torch

from lazuli.sharding import Sharding, hardware_count, local_devices, process_of, write_shards


def spans_processes() -> bool:
    return len(local_devices()) < hardware_count()


def _places(sharding: Sharding) -> list[int]:
    """For each device, which of the parts of the first dimension it holds."""
    shape = torch.Size(sharding.parts)
    return [sharding.indices(shape, device)[0].start for device in range(len(sharding.tile_of))]


def upload_minibatch(rows: torch.Tensor, sharding: Sharding, device: torch.device) -> torch.Tensor:
    """The tensor of all processes' rows. This one's go to its devices, in the order of their parts."""
    places, devices = _places(sharding), local_devices()
    holders = {(place, process_of(number)) for number, place in enumerate(places)}
    if len(holders) > sharding.parts[0]:
        raise ValueError(
            "with minibatch=True each process loads rows of its own, but this spec gives the same rows to "
            "several. Split the first dimension along every mesh axis that crosses processes."
        )
    own = sorted({places[number] for number in devices})
    if len(rows) % len(own):
        raise RuntimeError(
            f"with minibatch=True a process's batch must divide evenly among its devices, but one of shape "
            f"{list(rows.shape)} is to be cut in {len(own)}. drop_last=True leaves out a short last batch."
        )
    length = len(rows) // len(own)
    result = torch.empty(length * sharding.parts[0], *rows.shape[1:], dtype=rows.dtype, device=device)
    parts = {}
    for number in devices:
        part = rows.narrow(0, own.index(places[number]) * length, length)
        parts[number] = part[(slice(None), *sharding.indices(result.shape, number)[1:])]
    write_shards(result, sharding, parts)
    return result
