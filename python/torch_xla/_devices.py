"""Naming the devices."""

import functools
import re
import sys

import torch

import lazuli.runtime

Device = torch.device | str

# How scripts named devices before there was "xla:0".
_OLD_NAME = re.compile(r"(TPU|GPU|CUDA|CPU|):(\d+)")


@functools.cache
def _notice_once(platform: str) -> None:
    print(
        f"lazuli: this script names another kind of device, and runs on the configured one, {platform}. "
        "PJRT_DEVICE chooses it.",
        file=sys.stderr,
    )


def accept_kind(kind: str | None) -> None:
    """Any kind of device means the configured one, so that scripts written for a TPU run anywhere."""
    if kind:
        platform = lazuli.runtime.platform().upper()
        if kind.upper().replace("GPU", "CUDA") != platform:
            _notice_once(platform)


def device(index: int | None = None) -> torch.device:
    """The current xla device. Passing an index makes that device the current one."""
    if index is not None:
        if not 0 <= index < device_count():
            raise IndexError(f"there is no device xla:{index}: this process has {device_count()}")
        lazuli.runtime.set_device(index)
    return torch.device("xla", lazuli.runtime.current_device())


def device_count() -> int:
    """How many devices this process can use."""
    return lazuli.runtime.device_count()


def devices() -> list[torch.device]:
    """The devices that this process can use."""
    return [torch.device("xla", index) for index in range(device_count())]


def real_devices() -> list[str]:
    """The hardware behind `devices()`, such as "CPU:0"."""
    kind = lazuli.runtime.platform().upper()
    return [f"{kind}:{index}" for index in range(device_count())]


def is_xla_tensor(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.device.type == "xla"


def resolve(name: Device | None) -> torch.device:
    """The xla device that an argument names, with its index. None and "xla" mean the current one."""
    if isinstance(name, str) and (old := _OLD_NAME.fullmatch(name)):
        accept_kind(old[1])
        name = f"xla:{old[2]}"
    named = torch.device("xla" if name is None else name)
    if named.type != "xla":
        raise ValueError(f"expected an xla device, but got {named}")
    return device() if named.index is None else named
