"""Devices, steps and random state. The runtime starts when a device is first needed."""

import ctypes
import operator
from collections.abc import Iterable

import torch

from lazuli import _native

_PADDING_POLICIES = ("changing", "never", "always")  # lz_padding_policy
_CPU_BACKENDS = ("executor", "reference", "xla")  # lz_cpu_backend


def is_started() -> bool:
    return bool(_native.core().lz_runtime_is_started())


def start_if_ranks_must_join() -> None:
    """Accelerators start together, so a rank must start its own before it waits in a collective."""
    from lazuli import _plugins  # It needs the ranks, which need this module.

    if not is_started() and _plugins.platform() in ("CUDA", "TPU"):
        device_count()


def platform() -> str:
    """The plugin's name for itself: "cpu", "cuda" or "tpu"."""
    return str(_native.call("platform"))


def backend() -> str:
    """What runs the steps: "executor", "reference" or "xla"."""
    device_count()
    name = ctypes.c_char_p()
    _native.core().lz_runtime_backend(name)
    return (name.value or b"").decode()


def _end_all_steps() -> None:
    for index in range(device_count()):
        end_step(index=index)


def set_cpu_backend(name: str) -> None:
    """Ends the step, and runs later ones on another backend. SPMD and accelerators keep to XLA.

    "reference" is the executor without its tuned kernels.
    """
    if name not in _CPU_BACKENDS:
        raise ValueError(f"the CPU's backend can be {', '.join(_CPU_BACKENDS)}, but not {name!r}")
    _end_all_steps()
    _native.core().lz_runtime_set_cpu_backend(_CPU_BACKENDS.index(name))


def set_padding(policy: str) -> None:
    """Ends the step, and chooses which sizes of later ones are padded: "changing", "never" or "always".

    "always" is for testing. It pads every size from 2 up, on any backend.
    """
    if policy not in _PADDING_POLICIES:
        raise ValueError(f"padding can be {', '.join(_PADDING_POLICIES)}, but not {policy!r}")
    _end_all_steps()
    _native.core().lz_runtime_set_padding(_PADDING_POLICIES.index(policy))


def device_count() -> int:
    return int(_native.call("device_count"))


def gpu_of(index: int | None = None) -> torch.device | None:
    """PyTorch's name for the GPU of a device, by default the current one, or None if it is no GPU."""
    gpu = _native.call("gpu", current_device() if index is None else index)
    return torch.device("cuda", gpu) if gpu >= 0 else None


def current_device() -> int:
    """The index that "xla" means on this thread. Does not start the runtime."""
    return int(_native.call("current_device"))


def set_device(index: int) -> None:
    _native.call("set_device", index)


def end_step(wait: bool = False, index: int | None = None) -> None:
    """Queues what is pending on a device, by default the current one. Does not start the runtime."""
    if is_started():
        index = current_device() if index is None else index
        _native.call("end_step_and_wait" if wait else "end_step", index)


def wait() -> None:
    """Waits for the queued steps of all devices, and raises their errors. Does not start the runtime."""
    if is_started():
        for index in range(device_count()):
            _native.call("wait", index)


def finish() -> None:
    """As `wait`, but also raises what the pending work would. Nothing else of that is computed."""
    _native.call("finish")


def barrier(tensors: Iterable[torch.Tensor]) -> None:
    """Has XLA compute all of the tensors before anything that reads one."""
    _native.call("barrier", list(tensors))


def program_count() -> int:
    """How many programs are in memory."""
    return int(_native.core().lz_runtime_program_count())


def step_count() -> int:
    """How many steps have ended, for any reason, on all devices."""
    return int(_native.core().lz_runtime_step_count())


def default_generator(index: int | None = None) -> torch.Generator:
    """What a device, by default the current one, draws from when an operator is given no generator."""
    generator: torch.Generator = _native.call(
        "default_generator", current_device() if index is None else index
    )
    return generator


def manual_seed(seed: int, index: int | None = None, apart: bool = False) -> None:
    """Seeds one device, or by default all of them, which does not start the runtime.

    With `apart`, only the first keeps the seed, and the others get streams of their own.
    """
    seed = operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"Overflow when unpacking the seed {seed}: it must fit in 64 bits")
    if index is None:
        _native.call("seed_all", seed - 2**64 if seed >= 2**63 else seed, apart)
    else:
        default_generator(index).manual_seed(seed)


def stablehlo(
    tensors: Iterable[torch.Tensor], tuned: bool = False, cuda: bool = False, tpu: bool = False
) -> str:
    """The program that would compute the tensors: portable, the CPU executor's, or for a GPU or TPU."""
    return str(_native.call("stablehlo", list(tensors), 3 if tpu else 2 if cuda else int(tuned)))  # lz_target


def pending_stablehlo() -> str:
    """The portable program of all that is pending on the current device."""
    device_count()
    core, text = _native.core(), ctypes.c_void_p()
    core.lz_device_print(current_device(), text)
    try:
        return ctypes.string_at(text).decode()
    finally:
        core.lz_string_release(text)
