"""What a device is, under the names of `torch.cuda`."""

import ctypes
import dataclasses
import os
import platform
import re
from pathlib import Path

from lazuli import _native, runtime, sharding
from lazuli._device_module import memory
from lazuli._device_module._index import Device, index_of


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """A number that the device does not have, or that its plugin does not give, is 0."""

    name: str
    major: int  # Of CUDA's compute capability.
    minor: int
    total_memory: int
    multi_processor_count: int


def _processor() -> str:
    models = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return models[0] if models else f"{platform.machine()} CPU"


def get_device_properties(device: Device = None) -> DeviceProperties:
    index = index_of(device)
    total = memory.total_memory(index)
    if runtime.platform() == "cpu":
        return DeviceProperties(_processor(), 0, 0, total, len(os.sched_getaffinity(0)))
    text, size = ctypes.c_void_p(), ctypes.c_size_t()
    _native.core().lz_device_kind(index, text, size)
    attributes = sharding.attributes_of(sharding.local_devices()[index])
    major, minor = map(int, re.findall(r"\d+", str(attributes.get("compute_capability", "0.0"))))
    cores = int(str(attributes.get("core_count", 0)))
    return DeviceProperties(ctypes.string_at(text, size.value).decode(), major, minor, total, cores)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> tuple[int, int]:
    """(0, 0) unless the device is a GPU, so that a script takes none of its paths for CUDA's features."""
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_tf32_supported() -> bool:
    return get_device_capability() >= (8, 0)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Every device takes bfloat16. The CPU and older GPUs compute most of it in float32."""
    return including_emulation or runtime.platform() == "tpu" or get_device_capability() >= (8, 0)
