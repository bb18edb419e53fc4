"""The functions that training scripts know as `xm`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO

import torch

import lazuli.runtime
from lazuli.export import bytecode
from torch_xla import _XLAC, _collectives, _devices, _nests, _steps, _transfer, runtime
from torch_xla._buckets import all_gather_bucketized as all_gather_bucketized
from torch_xla._buckets import all_reduce_bucketized_gradients as all_reduce_bucketized_gradients
from torch_xla._buckets import reduce_scatter_bucketized as reduce_scatter_bucketized
from torch_xla._channels import recv as recv
from torch_xla._channels import send as send
from torch_xla._collectives import REDUCE_AND as REDUCE_AND
from torch_xla._collectives import REDUCE_MAX as REDUCE_MAX
from torch_xla._collectives import REDUCE_MIN as REDUCE_MIN
from torch_xla._collectives import REDUCE_MUL as REDUCE_MUL
from torch_xla._collectives import REDUCE_OR as REDUCE_OR
from torch_xla._collectives import REDUCE_SUM as REDUCE_SUM
from torch_xla._collectives import all_gather as all_gather
from torch_xla._collectives import all_reduce as all_reduce
from torch_xla._collectives import all_to_all as all_to_all
from torch_xla._collectives import broadcast_master_param as broadcast_master_param
from torch_xla._collectives import collective_broadcast as collective_broadcast
from torch_xla._collectives import collective_permute as collective_permute
from torch_xla._collectives import do_on_ordinals as do_on_ordinals
from torch_xla._collectives import mesh_reduce as mesh_reduce
from torch_xla._collectives import reduce_gradients as reduce_gradients
from torch_xla._collectives import reduce_scatter as reduce_scatter
from torch_xla._collectives import rendezvous as rendezvous
from torch_xla._devices import Device
from torch_xla._devices import is_xla_tensor as is_xla_tensor
from torch_xla._memory import get_memory_info as get_memory_info
from torch_xla._random import fork_rng as fork_rng
from torch_xla._random import get_rng_state as get_rng_state
from torch_xla._random import set_rng_state as set_rng_state
from torch_xla._save import save as save
from torch_xla._steps import add_step_closure as add_step_closure
from torch_xla.utils.utils import getenv_as

mark_step = _steps.sync
xla_real_devices = _XLAC._xla_real_devices


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """As `torch_xla.device`. Any `devkind` means the configured platform, so TPU scripts run anywhere."""
    _devices.accept_kind(devkind)
    return _devices.device(n)


def get_xla_supported_devices(devkind: str | int | None = None, max_devices: int | None = None) -> list[str]:
    """The devices' names. Newer scripts pass `max_devices` first."""
    if isinstance(devkind, int):
        devkind, max_devices = None, devkind
    _devices.accept_kind(devkind)
    return [str(device) for device in _devices.devices()][: max_devices or None]


def xla_device_hw(device: Device | None = None) -> str:
    """The platform: CPU, CUDA or TPU."""
    _devices.resolve(device)
    return runtime.device_type()


def set_replication(device: Device, devices: Sequence[Device]) -> None:
    """Makes `device` the current one. Who trains together is set by `spawn`, torchrun or `DataParallel`."""
    _devices.device(_devices.resolve(device).index)


def xrt_world_size(defval: int = 1) -> int:
    return runtime.world_size()


def get_ordinal(defval: int = 0) -> int:
    return runtime.global_ordinal()


def get_local_ordinal(defval: int = 0) -> int:
    return runtime.local_ordinal()


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first replica of its host or, without `local`, of the job."""
    return (get_local_ordinal() if local else get_ordinal()) == 0


def master_print(*args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    """Prints on the first replica only, by default to standard output."""
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def wait_device_ops(devices: Sequence[Device] = ()) -> None:
    """Waits for the steps that have ended, on every device, and for this thread's background closures."""
    lazuli.runtime.wait()
    _steps.wait_for_background_closures()


def unlazy(tensors: Iterable[torch.Tensor]) -> None:
    """Computes the tensors, with all else that is pending on their devices, and waits."""
    _XLAC._xla_sync_multi(list(tensors))


def _as_tensors(tensors: Iterable[torch.Tensor] | torch.Tensor) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def optimization_barrier_(tensors: Iterable[torch.Tensor] | torch.Tensor) -> None:
    """Has XLA compute all of the tensors before anything that reads one, and share no work across that point.

    Values and gradients are unchanged. The CPU's executor keeps to the recorded order without it.
    """
    lazuli.runtime.barrier(_as_tensors(tensors))


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> Any:
    """Every rank's payload. Unlike that of `rendezvous`, the tag need not agree."""
    return rendezvous("xla_rendezvous", payload, ordinals or ())


def check_view_sharing(obj: Any) -> None:
    """Raises if two of the tensors inside `obj` share a storage."""
    owners: dict[torch.UntypedStorage, torch.Tensor] = {}

    def check(tensor: torch.Tensor) -> None:
        if (other := owners.setdefault(tensor.untyped_storage(), tensor)) is not tensor:
            raise RuntimeError(
                f"a tensor of {list(tensor.shape)} is sharing a view with one of {list(other.shape)}"
            )

    _nests.for_each_instance(obj, torch.is_tensor, check)


def _fetch_gradients(optimizer: Any) -> list[torch.Tensor]:
    """Aliases of the gradients that are left to average, which those of FSDP's parts are not."""
    return [
        parameter.grad.data
        for parameter in _collectives._parameters_of(optimizer)
        if parameter.grad is not None and not getattr(parameter, _collectives.IS_SHARD, False)
    ]


def optimizer_step(
    optimizer: Any,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: list[list[int]] | None = None,
    pin_layout: bool = True,
) -> Any:
    """Averages the gradients and returns `optimizer.step(**optimizer_args)`. `barrier` then marks a step."""
    if groups or not getattr(optimizer, "_averages_over_all_ranks", False):
        reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        mark_step()
    return loss


def send_cpu_data_to_device(datas: Any, device: Device, input_sharding: object = None) -> Any:
    """`datas` with its CPU tensors on the device. A bare tensor comes back in a list, as from PyTorch/XLA."""
    _transfer.check_sharding(input_sharding)
    return _transfer.to_device(
        [datas] if isinstance(datas, torch.Tensor) else datas, _devices.resolve(device), input_sharding
    )


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    """`data` with its xla tensors on the CPU, where those that shared a storage still do."""
    return _nests.map_tensors(data, _transfer.HostCopier()) if convert else data


def get_stablehlo(tensors: Iterable[torch.Tensor] | torch.Tensor | None = None) -> str:
    """The text of the program that would compute `tensors`, by default all that is pending. Nothing runs."""
    named = [] if tensors is None else _as_tensors(tensors)
    return lazuli.runtime.stablehlo(named) if named else lazuli.runtime.pending_stablehlo()


def get_stablehlo_bytecode(tensors: Iterable[torch.Tensor] | torch.Tensor | None = None) -> bytes:
    """`get_stablehlo` as a portable artifact. Needs jaxlib."""
    return bytecode.from_text(get_stablehlo(tensors))


class ToXlaTensorArena:
    """Converts the chosen items of a nested value, all in one call."""

    def __init__(
        self, convert_fn: Callable[[list[Any]], Sequence[Any]], select_fn: Callable[[Any], bool]
    ) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        chosen: list[Any] = []
        _nests.for_each_instance(inputs, self._select, chosen.append)
        converted = zip(chosen, self._convert(chosen) if chosen else (), strict=True)
        return _nests.for_each_instance_rewrite(inputs, self._select, lambda _: next(converted)[1])


class RateTracker:
    """Measures how many samples a second are `add`ed."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        """`smooth_factor` is the weight of the past in `rate`."""
        if smooth_factor is None:
            smooth_factor = getenv_as("RATE_TRACKER_SMOOTHING", float, 0.4)
        self._smooth_factor = smooth_factor
        self._started = self._last_asked = time.perf_counter()
        self._total = self._total_when_asked = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        """The rate since the last call, smoothed with that call's answer."""
        now = time.perf_counter()
        if now > self._last_asked:
            recent = (self._total - self._total_when_asked) / (now - self._last_asked)
            self._rate = (
                recent if self._rate is None else recent + self._smooth_factor * (self._rate - recent)
            )
            self._last_asked, self._total_when_asked = now, self._total
        return self._rate or 0.0

    def global_rate(self) -> float:
        """The rate since the tracker was made."""
        seconds = time.perf_counter() - self._started
        return self._total / seconds if seconds > 0 else 0.0
