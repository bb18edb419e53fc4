"""How much memory a device has, and uses."""

import os
import resource
from pathlib import Path

from lazuli import _native
from torch_xla import runtime
from torch_xla._devices import Device, resolve


def _host_memory_use() -> tuple[int, int, int]:
    page = os.sysconf("SC_PAGE_SIZE")
    used = int(Path("/proc/self/statm").read_text().split()[1]) * page
    peak = max(used, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return used, peak, os.sysconf("SC_PHYS_PAGES") * page


def get_memory_info(device: Device | None = None) -> dict[str, int]:
    """With the keys of both the 1.x and the 2.x releases. A CPU device's memory is this process's."""
    index = resolve(device).index
    is_cpu = runtime.device_type() == "CPU"
    used, peak, limit = _host_memory_use() if is_cpu else _native.call("memory_use", index)
    return {
        "bytes_used": used,
        "bytes_limit": limit,
        "peak_bytes_used": peak,
        "kb_free": (limit - used) // 1024,
        "kb_total": limit // 1024,
    }
