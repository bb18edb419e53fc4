"""SPMD, in which xla:0 spans all of the plugin's devices, and how its tensors are split over them."""

import ctypes
import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lazuli import _c_api, _native, _settings


class Sharding(NamedTuple):
    """A tensor cut into a grid of tiles, each held by equally many devices."""

    parts: tuple[int, ...]  # Along each dimension.
    tile_of: tuple[int, ...]  # By global device number, counting the grid in row-major order.

    def tile_shape(self, shape: torch.Size) -> tuple[int, ...]:
        """Rounded up: where a size does not divide, the last tiles are padded."""
        return tuple(-(-size // count) for size, count in zip(shape, self.parts, strict=True))

    def indices(self, shape: torch.Size, device: int) -> tuple[slice, ...]:
        """The part of a tensor that a device holds."""
        indices = []
        for dim, (size, length) in enumerate(zip(shape, self.tile_shape(shape), strict=True)):
            place = self.tile_of[device] // math.prod(self.parts[dim + 1 :]) % self.parts[dim]
            indices.append(slice(min(place * length, size), min((place + 1) * length, size)))
        return tuple(indices)

    def __str__(self) -> str:
        """As XLA writes it, such as "{devices=[2,1]0,1}"."""
        copies = len(self.tile_of) // math.prod(self.parts)
        if copies == len(self.tile_of):
            return "{replicated}"
        grid = ",".join(map(str, self.parts if copies == 1 else (*self.parts, copies)))
        devices = ",".join(map(str, sorted(range(len(self.tile_of)), key=self.tile_of.__getitem__)))
        return f"{{devices=[{grid}]{devices}{'' if copies == 1 else ' last_tile_dim_replicate'}}}"


def use_spmd(auto: bool = False) -> None:
    """Does not start the runtime, and cannot be undone. With `auto`, large uploads are split unasked."""
    if auto:
        mesh = _settings.numbers("XLA_AUTO_SPMD_MESH", _c_api.MOST_DEVICES)
        _native.core().lz_runtime_shard_uploads((ctypes.c_int64 * len(mesh))(*mesh), len(mesh))
    _native.call("use_spmd")


def is_spmd() -> bool:
    core = _native.core()
    return bool(core.lz_runtime_is_spmd()) or (
        not core.lz_runtime_is_started()
        and (_settings.flag("XLA_USE_SPMD") or _settings.flag("XLA_AUTO_SPMD"))
    )


def hardware_count() -> int:
    """How many devices the plugin has, in either mode. Under SPMD, those of all processes that it spans."""
    return int(_native.call("hardware_count"))


def local_devices() -> list[int]:
    """The global numbers of this process's devices, ascending."""
    return [device for device in range(hardware_count()) if _native.call("hardware", device)[1]]


def process_of(device: int) -> int:
    """The index of the process that has the device with this global number."""
    if not 0 <= device < hardware_count():
        raise IndexError(f"there is no device {device}: there are {hardware_count()}")
    return int(_native.call("hardware", device)[0])


def attributes_of(device: int) -> dict[str, object]:
    """What the plugin says of the device with this global number."""
    return dict(json.loads(_native.call("hardware_attributes", device)))


_split_weights = WeakIdKeyDictionary()


def split_weights() -> list[torch.Tensor]:
    """The living tensors that were given a sharding, and that a backward pass may give a `grad`."""
    return [tensor for tensor in _split_weights if tensor.requires_grad]


def shard(tensor: torch.Tensor, sharding: Sharding) -> None:
    """Changes no value, so autograd is not told."""
    _native.call("shard", tensor, *sharding)
    if tensor.requires_grad and tensor.is_leaf:
        _split_weights[tensor] = None


def sharding_of(tensor: torch.Tensor) -> Sharding:
    """Ends the step if the tensor is pending or a view, since XLA decides when it compiles."""
    parts, tile_of = _native.call("sharding_of", tensor)
    return Sharding(tuple(parts), tuple(tile_of))


def _part_shape(tensor: torch.Tensor, sharding: Sharding, device: int) -> list[int]:
    return [index.stop - index.start for index in sharding.indices(tensor.shape, device)]


def _staging(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """A contiguous CPU tensor whose bytes mean what those of `tensor` do."""
    host = torch.empty(shape, dtype=tensor.dtype, device="cpu")
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def read_shard(tensor: torch.Tensor, device: int) -> torch.Tensor:
    """The part that a local device holds, without padding, on the CPU. No other device is read."""
    if device not in local_devices():
        raise ValueError(f"device {device} is not one of this process's, which are {local_devices()}")
    sharding = sharding_of(tensor)
    host = _staging(tensor, _part_shape(tensor, sharding, device))
    _native.call("download_part", tensor, *sharding, device, host)
    return host.resolve_conj().resolve_neg()


def write_shards(tensor: torch.Tensor, sharding: Sharding, parts: Mapping[int, torch.Tensor]) -> None:
    """Gives `tensor` that sharding, and its value from an unpadded CPU part for each local device.

    Devices that hold the same tile must be given equal parts. Autograd sees a write, but records none.
    """
    devices = local_devices()
    if sorted(parts) != devices:
        raise ValueError(f"expected a part for each of the devices {devices}, but got {sorted(parts)}")
    if (len(sharding.parts), len(sharding.tile_of)) != (tensor.dim(), hardware_count()):
        raise ValueError(
            f"a sharding of {len(sharding.parts)} dimensions over {len(sharding.tile_of)} devices does not "
            f"fit {tensor.dim()} over {hardware_count()}"
        )
    if min(sharding.parts, default=1) < 1:
        raise ValueError(f"a tensor cannot be cut into a grid of {list(sharding.parts)} tiles")
    hosts = []
    for device in devices:
        part, shape = parts[device].detach(), _part_shape(tensor, sharding, device)
        if not part.is_cpu or list(part.shape) != shape:
            raise ValueError(
                f"device {device} holds {shape} of {list(tensor.shape)}, so its part must be a CPU tensor of "
                f"that shape, but it is {list(part.shape)} on {part.device}"
            )
        has_lazy_bits = any(each.is_conj() or each.is_neg() for each in (part, tensor))
        is_ready = part.dtype == tensor.dtype and part.is_contiguous() and not has_lazy_bits
        hosts.append(part if is_ready else _staging(tensor, shape).copy_(part))
    _native.call("upload_parts", tensor, *sharding, hosts)
    torch.autograd.graph.increment_version(tensor)
