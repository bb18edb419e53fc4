"""Memory statistics, under the names of `torch.cuda.memory`. src/base/usage.h says what is counted."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

from lazuli import _c_api, _native, runtime
from lazuli._device_module._index import Device, index_of


def _read(device: Device, *, wait: bool = True) -> _c_api.MemoryStats:
    """Work that is pending counts towards a peak, so it is run first. Does not start the runtime."""
    index, stats = index_of(device), _c_api.MemoryStats()
    if wait:
        runtime.end_step(wait=True, index=index)
    if runtime.is_started():
        _native.core().lz_device_memory_stats(index, stats)
    return stats


def memory_allocated(device: Device = None) -> int:
    """The bytes of the device's tensors, computed or not. Unlike the others, it does not end the step."""
    return int(_read(device, wait=False).allocated)


def max_memory_allocated(device: Device = None) -> int:
    return int(_read(device).peak_allocated)


def memory_reserved(device: Device = None) -> int:
    return int(_read(device).reserved)


def max_memory_reserved(device: Device = None) -> int:
    return int(_read(device).peak_reserved)


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    stats = _read(device)
    allocated = {
        "allocated": stats.total_allocated,
        "current": stats.allocated,
        "freed": stats.total_freed,
        "peak": stats.peak_allocated,
    }
    return {
        **{f"{kind}_bytes": {"all": dict(allocated)} for kind in ("active", "allocated", "requested")},
        "reserved_bytes": {"all": {"current": stats.reserved, "peak": stats.peak_reserved}},
    }


def memory_stats(device: Device = None) -> OrderedDict[str, int]:
    return OrderedDict(
        (f"{kind}.all.{name}", value)
        for kind, pools in memory_stats_as_nested_dict(device).items()
        for name, value in pools["all"].items()
    )


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    stats = _read(device)
    rows = {
        "Allocated memory": (stats.allocated, stats.peak_allocated, stats.total_allocated, stats.total_freed),
        "Reserved memory": (stats.reserved, stats.peak_reserved),
    }
    columns = "".join(f"{name:>16}" for name in ("Current", "Peak", "Total allocated", "Total freed"))
    lines = [f"{f'xla:{index_of(device)}':<16}{columns}"]
    lines += [f"{name:<16}" + "".join(f"{n / 2**20:>12.1f} MiB" for n in row) for name, row in rows.items()]
    return "\n".join(lines) + "\n"


def _reset(device: Device, *, peaks: bool) -> None:
    index = index_of(device)
    runtime.end_step(wait=True, index=index)
    if runtime.is_started():
        _native.core().lz_device_reset_memory_stats(index, peaks, not peaks)
        _read(index, wait=False)  # The peak starts from what is allocated now.


def reset_peak_memory_stats(device: Device = None) -> None:
    _reset(device, peaks=True)


def reset_accumulated_memory_stats(device: Device = None) -> None:
    _reset(device, peaks=False)


def total_memory(device: Device = None) -> int:
    runtime.device_count()
    return int(_read(device, wait=False).limit)


def _kilobytes(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(file).read_text())[0])


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """(free, total), in bytes. The CPU's are the machine's, within the limit of the process's cgroup."""
    is_cpu, stats = runtime.platform() == "cpu", _read(device)
    if not is_cpu:
        return stats.free, stats.limit
    within_limit = stats.limit - 1024 * _kilobytes("/proc/self/status", "VmRSS")
    return max(min(within_limit, 1024 * _kilobytes("/proc/meminfo", "MemAvailable")), 0), stats.limit


def empty_cache() -> None:
    """Frees the memory that the CPU keeps for later steps. An accelerator's plugin keeps its own."""
    _native.core().lz_runtime_release_memory()


# The names that older scripts use.
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
