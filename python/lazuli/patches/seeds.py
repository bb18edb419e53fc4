"""Makes torch's seeding reach the xla devices, and `fork_rng` restore them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lazuli import streams
from lazuli.patches import registry


def _seed_devices(seed_custom_device: Callable[[int], None], seed: int) -> None:
    """torch.manual_seed and torch.seed both end here, under whatever name they were imported."""
    streams.seed_own(seed)
    seed_custom_device(seed)


def _is_xla(device: object) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "xla"


def _extend_fork_rng() -> None:
    # The generator inside the context manager is replaced, so that names imported earlier get the change too.
    manager: Any = torch.random.fork_rng
    cell = next(cell for cell in manager.__closure__ if cell.cell_contents is manager.__wrapped__)
    fork_others = contextlib.contextmanager(manager.__wrapped__)

    def fork_rng(
        devices: Iterable[Any] | None = None, enabled: bool = True, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        # With "xla" torch does it itself, and with "meta" it forks nothing.
        is_ours = (args[2] if len(args) > 2 else kwargs.get("device_type")) not in ("xla", "meta")
        if is_ours and devices is not None:
            devices = [device for device in devices if not _is_xla(device)]
        with (
            fork_others(devices, enabled, *args, **kwargs),
            streams.forked() if is_ours and enabled else contextlib.nullcontext(),
        ):
            yield

    cell.cell_contents = fork_rng
    registry.put(torch.random, "fork_rng", manager)


def install() -> None:
    registry.around(torch.random, "_seed_custom_device")(_seed_devices)
    _extend_fork_rng()
    # torch keeps a seed for each kind of device that has yet to start, which tells that the user gave one.
    streams.start(is_chosen=torch.xpu._lazy_seed_tracker.manual_seed_all_cb is not None)
