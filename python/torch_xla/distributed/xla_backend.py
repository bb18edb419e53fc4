"""Importing this adds the backend "xla" and the method "xla://" to `torch.distributed`."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.rendezvous import register_rendezvous_handler

from lazuli import _settings
from lazuli.patches import registry
from lazuli.ranks import jobs, place
from torch_xla import _spmd_mode
from torch_xla.distributed._process_group import ProcessGroupXla as ProcessGroupXla


def _create_group(options: Any, _backend_options: object) -> ProcessGroupXla:
    rank, size = options.group_rank, options.group_size
    if options.global_ranks_in_group:
        return ProcessGroupXla(rank, options.global_ranks_in_group)
    here = place.of_process()
    if here.size == 1 and size > 1:
        jobs.start_process(place.Place(rank, size, rank, size), options.store)
    elif (here.rank, here.size) != (rank, size):
        raise ValueError(
            f"this process is rank {here.rank} of {here.size}, and cannot become rank {rank} of {size}"
        )
    elif size > 1:
        jobs.of_process().store("init_process_group")
    return ProcessGroupXla(rank, range(size))


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
    _spmd_mode.settle_place()
    here = place.of_process()
    if here.size == 1:
        yield HashStore(), 0, 1
    else:
        yield PrefixStore("c10d", jobs.of_process().store("init_process_group")), here.rank, here.size


@registry.around(dist.distributed_c10d, "rendezvous")
def _meet_without_an_address(
    original: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **options: Any
) -> Any:
    """The ranks of `spawn` know each other, so the default method, "env://", needs no MASTER_ADDR there."""
    if url == "env://" and place.JOB_FOLDER in os.environ and not _settings.text("MASTER_ADDR"):
        here = place.of_process()
        if rank in (-1, here.rank) and world_size in (-1, here.size):
            url = "xla://"
    return original(url, rank, world_size, **options)


dist.Backend.register_backend("xla", _create_group, extended_api=True, devices=["xla"])
register_rendezvous_handler("xla", _rendezvous)  # type: ignore[no-untyped-call]
