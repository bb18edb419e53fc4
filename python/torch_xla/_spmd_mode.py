"""Turning SPMD on, and the hardware behind its one device. `torch_xla.runtime` exports these."""

import os

import torch

import lazuli.runtime
import lazuli.sharding
from lazuli import _plugins
from lazuli.ranks import place, spanning


def use_spmd(auto: bool = False) -> None:
    """From now on there is one xla device, whose steps XLA divides among all the real ones.

    On accelerators those include the devices of the job's other processes, for which this waits. With
    `auto`, each large tensor that is uploaded from now on is split, as FSDP splits weights and batches.
    """
    platform = _plugins.platform()
    if place.of_process().size > 1 and not place.shares_device:
        if platform not in ("CUDA", "TPU"):
            raise NotImplementedError(
                "SPMD across processes is not implemented on this device, only on CUDA and TPU: "
                "run the script as one process"
            )
        if lazuli.runtime.is_started():
            spanning.require_joined_devices()
    lazuli.sharding.use_spmd(auto)
    spanning.prepare(platform)
    if place.shares_device:  # At once, so that the processes build their models from one seed.
        lazuli.runtime.start_if_ranks_must_join()
        spanning.span()


def is_spmd() -> bool:
    """Whether use_spmd was called or XLA_USE_SPMD is set. Does not start the runtime."""
    return lazuli.sharding.is_spmd()


def settle_place() -> None:
    """For whoever asks about the job. XLA_USE_SPMD changes the answers before the runtime has started."""
    is_asked_for = "XLA_USE_SPMD" in os.environ or "XLA_AUTO_SPMD" in os.environ
    if not is_asked_for or place.shares_device or torch.compiler.is_compiling():
        return
    if not lazuli.runtime.is_started():
        spanning.prepare(_plugins.platform())


def addressable_runtime_device_count() -> int:
    """How many real devices this process has, also under SPMD."""
    return len(lazuli.sharding.local_devices())


def global_runtime_device_count() -> int:
    """How many real devices the job has. Under SPMD they are those of a mesh."""
    count = lazuli.sharding.hardware_count()
    return count if place.shares_device else count * place.of_process().size


def global_runtime_device_attributes() -> list[dict[str, object]]:
    """For each real device, its "name", such as "CPU:0", and its "process_index".

    Where one process or SPMD has them all, also what the plugin says, such as a TPU's "coords".
    """
    kind, known = lazuli.runtime.platform().upper(), lazuli.sharding.hardware_count()
    if (count := global_runtime_device_count()) > known:
        return [{"name": f"{kind}:{device}", "process_index": device // known} for device in range(count)]
    return [
        lazuli.sharding.attributes_of(device)
        | {"name": f"{kind}:{device}", "process_index": lazuli.sharding.process_of(device)}
        for device in range(count)
    ]
