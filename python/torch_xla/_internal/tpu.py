"""What Lightning asks before it starts any process. Nothing here starts the runtime or uses the network."""

import os

from lazuli import _plugins, _settings
from lazuli.ranks import place
from lazuli.tpu import chips


def num_available_devices() -> int:
    """How many ranks `spawn` would start, or 0 unless PJRT_DEVICE is set or there is a TPU.

    Lightning takes any device for a TPU and prefers it, so an answer without that variable would move its CPU
    and CUDA runs to xla.
    """
    if not _settings.text("PJRT_DEVICE") and _plugins.platform() != "TPU":
        return 0
    here = place.of_process()
    return here.local_size if here.size > 1 else _plugins.rank_count()


def get_tpu_env() -> dict[str, str]:
    """The TPU's description, as far as the environment has it."""
    names = ("ACCELERATOR_TYPE", "WORKER_ID", "PROCESS_BOUNDS", "CHIPS_PER_PROCESS_BOUNDS")
    return {name: os.environ[f"TPU_{name}"] for name in names if f"TPU_{name}" in os.environ}


def version() -> int:
    """The TPU's generation, such as 5 for "v5litepod-8"."""
    kind = get_tpu_env().get("ACCELERATOR_TYPE", "")
    if kind.startswith("v") and kind[1:2].isdecimal():
        return int(kind[1])
    if generation := chips.generation():
        return generation
    raise OSError(f"TPU_ACCELERATOR_TYPE is {kind!r}, which names no TPU, and this host has none")
