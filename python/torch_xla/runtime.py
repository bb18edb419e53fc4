"""The hardware, and this process's place in the job."""

import os
import socket

import lazuli.runtime
import lazuli.sharding
from lazuli import _disk_cache, _native, _plugins, _settings
from lazuli.ranks import place
from lazuli.tpu import hosts
from torch_xla import _spmd_mode
from torch_xla._devices import Device, device_count, resolve
from torch_xla._spmd_mode import addressable_runtime_device_count as addressable_runtime_device_count
from torch_xla._spmd_mode import global_runtime_device_attributes as global_runtime_device_attributes
from torch_xla._spmd_mode import global_runtime_device_count as global_runtime_device_count
from torch_xla._spmd_mode import is_spmd as is_spmd
from torch_xla._spmd_mode import use_spmd as use_spmd


def device_type() -> str:
    """The platform: CPU, CUDA or TPU. Starts the runtime only if PJRT_DEVICE does not say."""
    requested = _settings.text("PJRT_DEVICE").upper()
    if requested in ("CPU", "CUDA", "TPU") and not lazuli.runtime.is_started():
        return _plugins.platform()
    return lazuli.runtime.platform().upper()


def set_device_type(pjrt_device: str) -> None:
    """Sets PJRT_DEVICE. Raises if the runtime has already started on another platform."""
    if lazuli.runtime.is_started() and device_type() != pjrt_device.upper().replace("GPU", "CUDA"):
        raise RuntimeError(
            f"Can't change device type to {pjrt_device}: the runtime has started on {device_type()}"
        )
    os.environ["PJRT_DEVICE"] = pjrt_device


def runtime_device_attributes(device: Device) -> dict[str, object]:
    """What the plugin says of one of this process's devices, such as a TPU's "coords"."""
    return lazuli.sharding.attributes_of(lazuli.sharding.local_devices()[resolve(device).index])


def get_master_ip() -> str:
    """The address of the job's first host, from MASTER_ADDR or TPU_WORKER_HOSTNAMES, or else of loopback."""
    name = _settings.text("MASTER_ADDR")
    if not name and _plugins.platform() == "TPU" and hosts.are_several():
        name = hosts.several().names[0]
    try:
        found = socket.getaddrinfo(name or "127.0.0.1", None)
    except (OSError, UnicodeError) as error:
        raise RuntimeError(f"the job's first host is {name!r}, which has no address: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def get_num_cached_compilation_graph() -> int:
    """How many programs are in memory."""
    return lazuli.runtime.program_count()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Chooses the folder of compiled programs, for later compiles of this process and for its children."""
    if not os.fspath(path):
        raise ValueError(
            "initialize_cache needs a folder. To turn the cache off, set LAZULI_DISK_CACHE_MIB=0."
        )
    os.environ["XLA_PERSISTENT_CACHE_PATH"] = os.path.abspath(os.path.expanduser(path))
    os.environ["XLA_PERSISTENT_CACHE_READ_ONLY"] = "1" if readonly else "0"
    _disk_cache.configure()


def clear_computation_cache() -> None:
    """Drops the programs in memory, and what was learned of moving windows. The disk cache is left alone."""
    _native.core().lz_runtime_forget_programs()


def using_pjrt() -> bool:
    return True


def is_bf16_supported() -> bool:
    """XLA computes bfloat16 on every platform, through float32 where the hardware cannot."""
    return True


def _replica() -> place.Place:
    _spmd_mode.settle_place()
    return place.current()


def _process() -> place.Place:
    _spmd_mode.settle_place()
    return place.of_process()


def world_size() -> int:
    """How many ranks train together: processes, or inside `DataParallel` threads. Under SPMD all are one."""
    return _replica().size


def global_ordinal() -> int:
    """The caller's rank."""
    return _replica().rank


def local_ordinal() -> int:
    """The caller's rank among those of its host."""
    return _replica().local_rank


def host_index() -> int:
    return _process().host


def process_index() -> int:
    return _process().rank


def process_count() -> int:
    return _process().size


def local_process_count() -> int:
    return _process().local_size


def global_device_count() -> int:
    count = device_count()
    return count if place.shares_device else count * process_count()


def local_device_count() -> int:
    """How many devices the processes of this host have together."""
    return local_process_count() * device_count()


addressable_device_count = device_count
