"""The TPU chips of this host, as sysfs lists them. Nothing here loads libtpu."""

from pathlib import Path

from lazuli import _settings

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_VENDOR = "0x1ae0"  # Also of network cards and disks.
_GENERATIONS = {"0x0027": 3, "0x005e": 4, "0x0056": 4, "0x0062": 5, "0x0063": 5, "0x006f": 6, "0x0076": 7}


def _generations() -> list[int]:
    found = []
    for vendor in _PCI_DEVICES.glob("*/vendor"):
        try:
            if vendor.read_text().strip() == _VENDOR:
                found.append(_GENERATIONS.get(vendor.with_name("device").read_text().strip(), 0))
        except OSError:
            continue
    return [generation for generation in found if generation]


def count() -> int:
    """Each half of a v7 counts as a chip."""
    return len(_generations())


def generation() -> int:
    """0 if there is no chip. A v2 looks like a v3."""
    return max(_generations(), default=0)


def visible() -> list[int]:
    """The numbers of the chips that TPU_VISIBLE_CHIPS leaves. Raises if there is none."""
    present, text = count(), _settings.text("TPU_VISIBLE_CHIPS")
    if not present:
        raise RuntimeError(
            f"A TPU was asked for, but {_PCI_DEVICES} lists none. Set PJRT_DEVICE=CPU to run on the CPU, "
            "or use `lazuli compile` to compile for a TPU without one."
        )
    if not text:
        return list(range(present))
    parts = [part.strip() for part in text.split(",")]
    numbers = [int(part) for part in parts if part.isdecimal() and int(part) < present]
    if len(set(numbers)) < len(parts):
        raise RuntimeError(
            f"TPU_VISIBLE_CHIPS is {text!r}; it must list distinct chips from 0 to {present - 1}"
        )
    return numbers
