"""The environment variables that libtpu must find when it is loaded."""

import os
import re

from lazuli.tpu import chips, hosts

_FIRST_PORT = 8476
_MOST_SPANNED = 128  # LZ_MAX_DEVICES.
# With the barrier, chips that run different programs would wait for each other forever.
_BARRIER = "xla_tpu_use_enhanced_launch_barrier"
# As in PyTorch/XLA. Two save memory, and the third turns off a faulty rewrite of attention.
_DEFAULT_FLAGS = (
    "--xla_latency_hiding_scheduler_rerun=1",
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
    "--xla_tpu_enable_flash_attention=false",
)


def _name_of(flag: str) -> str:
    return re.split("[= ]", flag.lstrip("-"))[0]


def _flags_with(given: str) -> str:
    """libtpu exits at a flag that it does not know, unless the last --undefok names it."""
    users = [flag for flag in re.split(" (?=--?[a-zA-Z])", " ".join(given.split())) if flag]
    named = list(map(_name_of, users))
    flags = [flag for flag in _DEFAULT_FLAGS if _name_of(flag) not in named]
    flags += [flag for flag in users if _name_of(flag) not in (_BARRIER, "undefok")]
    flags += [f"--{_BARRIER}=false"]
    excused = [name for flag in users if _name_of(flag) == "undefok" for name in re.split("[= ,]", flag)[1:]]
    return " ".join([*flags, f"--undefok={','.join(sorted({*map(_name_of, flags), *excused}))}"])


def for_compiler(generation: int) -> dict[str, str]:
    cores = {"TPU_MEGACORE": os.environ.get("TPU_MEGACORE", "megacore_dense")} if generation == 4 else {}
    return {"LIBTPU_INIT_ARGS": _flags_with(os.environ.get("LIBTPU_INIT_ARGS", "")), **cores}


def _grid_of_chips(count: int, is_alone: bool) -> chips.Grid:
    """The halves of a chip are a fourth dimension."""
    if not chips.model().has_halves:
        return hosts.chip_grid(count, is_alone)
    halves = min(count, 2)
    if count % halves:
        raise RuntimeError(f"This TPU's chips have two devices each, so {count} of those make no grid")
    return (*hosts.chip_grid(count // halves, is_alone), halves)


def _share(own: list[int], of_chips: chips.Grid, of_processes: chips.Grid) -> dict[str, str]:
    """libtpu has two names for each of these, and a host may come with the whole slice's under either."""
    numbers, within, across = (",".join(map(str, each)) for each in (own, of_chips, of_processes))
    return {
        "TPU_VISIBLE_CHIPS": numbers,
        "TPU_VISIBLE_DEVICES": numbers,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": within,
        "TPU_CHIPS_PER_HOST_BOUNDS": within,
        "TPU_PROCESS_BOUNDS": across,
        "TPU_HOST_BOUNDS": across,
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def for_lone_process() -> dict[str, str]:
    """It gets all the visible chips."""
    visible = chips.visible()
    if hosts.are_several():
        raise RuntimeError(
            "This TPU has several hosts, and one process cannot span them. Call use_spmd() first on each, "
            "start a rank for each chip with torch_xla.launch or torchrun, or list this host's chips in "
            "TPU_VISIBLE_CHIPS to use it alone."
        )
    if not chips.selection() or "TPU_CHIPS_PER_PROCESS_BOUNDS" in os.environ:
        return {}
    grid = _grid_of_chips(len(visible), is_alone=True)
    return _share(visible, grid, (1,) * len(grid))


def for_whole_host(size: int) -> dict[str, str]:
    """One of `size` processes, each with all of a host's chips. That is libtpu's default."""
    if os.environ.get("TPU_PROCESS_PORT"):  # Its launcher has arranged something else.
        return {}
    if size != (count := len(hosts.several().names)):
        raise RuntimeError(f"This job has {size} processes, one on each host, but the TPU has {count} hosts")
    if (total := size * len(chips.visible())) > _MOST_SPANNED:
        raise NotImplementedError(
            f"a mesh has at most {_MOST_SPANNED} devices, but this TPU has {total} chips"
        )
    return {}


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
    return _share([visible[local_rank]], (1,) * len(grid), grid) | {
        "CLOUD_TPU_TASK_ID": str(all_hosts.own * local_size + local_rank),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{name}:{port}" for name in all_hosts.names for port in ports),
        "TPU_PROCESS_PORT": str(ports[local_rank]),
    }
