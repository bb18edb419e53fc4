"""The environment variables that libtpu must find when it is loaded."""

import os

from lazuli import _settings
from lazuli.tpu import chips, hosts

_FIRST_PORT = 8476
# With the barrier, every chip would have to run the same programs in the same order.
_NO_BARRIER = "--xla_tpu_use_enhanced_launch_barrier=false"
_FOR_SPEED = (
    "--xla_latency_hiding_scheduler_rerun=1",
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
    "--xla_tpu_enable_flash_attention=false",
)


def for_compiler(generation: int) -> dict[str, str]:
    """A user's own flags replace those for speed, since libtpu exits at one that it does not know."""
    flags = os.environ.get("LIBTPU_INIT_ARGS", " ".join(_FOR_SPEED))
    if _NO_BARRIER.partition("=")[0] not in flags:
        flags = f"{flags} {_NO_BARRIER}".strip()
    cores = {"TPU_MEGACORE": os.environ.get("TPU_MEGACORE", "megacore_dense")} if generation == 4 else {}
    return {"LIBTPU_INIT_ARGS": flags, **cores}


def _listed(numbers: hosts.Grid) -> str:
    return ",".join(map(str, numbers))


def _grid_of_chips(count: int, is_alone: bool) -> hosts.Grid:
    """The halves of a v7 are a fourth dimension."""
    if chips.generation() >= 7 and count > 1:
        return (*hosts.chip_grid(count // 2, is_alone), 2)
    return hosts.chip_grid(count, is_alone)


def for_lone_process() -> dict[str, str]:
    """It gets all the visible chips."""
    visible = chips.visible()
    if hosts.are_several():
        raise RuntimeError(
            "This TPU has several hosts, and one process cannot span them. Start a rank for each chip with "
            "torch_xla.launch or torchrun, or list this host's chips in TPU_VISIBLE_CHIPS to use it alone."
        )
    if not _settings.text("TPU_VISIBLE_CHIPS") or "TPU_CHIPS_PER_PROCESS_BOUNDS" in os.environ:
        return {}
    grid = _grid_of_chips(len(visible), is_alone=True)
    return {"TPU_CHIPS_PER_PROCESS_BOUNDS": _listed(grid), "TPU_PROCESS_BOUNDS": "1,1,1"}


def for_rank(local_rank: int, local_size: int, size: int) -> dict[str, str]:
    """It gets one chip, and the addresses of all the ranks."""
    visible = chips.visible()
    if os.environ.get("TPU_PROCESS_PORT") and len(visible) == 1:  # Its launcher has done this.
        return {}
    if local_size != len(visible):
        raise RuntimeError(
            f"This host has {local_size} ranks for {len(visible)} TPU chips. Start one for each chip, "
            "or list as many chips as ranks in TPU_VISIBLE_CHIPS."
        )
    all_hosts = hosts.several() if size > local_size or hosts.are_several() else hosts.Hosts()
    if size != local_size * len(all_hosts.names):
        raise RuntimeError(
            f"This job has {size} ranks, but the TPU has {len(all_hosts.names)} hosts "
            f"with {local_size} chips each"
        )
    own = _grid_of_chips(local_size, is_alone=size == local_size)
    grid = tuple(across * within for across, within in zip((*all_hosts.grid, 1), own, strict=False))
    ports = range(_FIRST_PORT, _FIRST_PORT + local_size)
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": _listed(grid),
        "CLOUD_TPU_TASK_ID": str(all_hosts.own * local_size + local_rank),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{name}:{port}" for name in all_hosts.names for port in ports),
        "TPU_PROCESS_PORT": str(ports[local_rank]),
        "TPU_VISIBLE_CHIPS": str(visible[local_rank]),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
