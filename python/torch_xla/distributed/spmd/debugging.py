"""Drawing a sharding as a table, with a cell for each tile that names the devices that hold it."""

import math
import re
from typing import TYPE_CHECKING, Any

import numpy
import torch

from lazuli.sharding import sharding_of
from torch_xla import runtime

if TYPE_CHECKING:
    from rich.table import Table

_LIST = r"\d+(?:,\d+)*"
# The devices are listed, or are counted off in a grid, which may then be transposed.
_TILED = re.compile(
    rf"\{{devices=\[(?P<grid>{_LIST})\]"
    rf"(?:(?P<listed>{_LIST})|<=\[(?P<counted>{_LIST})\](?:T\((?P<order>{_LIST})\))?)"
    r"(?P<has_copies> last_tile_dim_replicate)?\}"
)
_COLORS = ("dark_blue", "dark_green", "dark_red", "purple4", "deep_sky_blue4", "orange4", "grey30")


def _cells(sharding: str) -> list[list[Any]]:
    """Rows of cells, each a device or a list of them. The last dimension runs across, and the others down."""
    if sharding == "{replicated}":
        return [[list(range(runtime.global_runtime_device_count()))]]
    if not (match := _TILED.fullmatch(sharding)):
        raise ValueError(f"expected '{{replicated}}' or such as '{{devices=[2,1]0,1}}', not {sharding!r}")
    grid, listed, counted, order = (
        [int(number) for number in re.findall(r"\d+", match[name] or "")]
        for name in ("grid", "listed", "counted", "order")
    )
    devices = numpy.array(
        listed or numpy.arange(math.prod(counted)).reshape(counted).transpose(order or range(len(counted)))
    )
    if devices.size != math.prod(grid):
        raise ValueError(f"the sharding {sharding} has {devices.size} devices for {math.prod(grid)} places")
    cells: list[list[Any]] = devices.reshape(-1, *[1, *grid][-2 if match["has_copies"] else -1 :]).tolist()
    return cells


def visualize_sharding(
    sharding: str, use_color: bool = True, scale: float = 1.0, min_width: int = 9, max_width: int = 80
) -> "Table":
    """Prints a sharding such as "{devices=[2,2]0,1,2,3}", and returns the table.

    `scale` is the margin in each cell, and the widths bound the table.
    """
    try:
        from rich import align, box, console, padding, table
    except ImportError as error:
        raise ImportError("drawing a sharding needs the package rich: pip install rich") from error

    terminal = console.Console(width=max_width)
    has_lines = not use_color or terminal.color_system is None
    drawing = table.Table(
        box=box.SQUARE if has_lines else None,
        highlight=has_lines,
        min_width=min_width,
        pad_edge=False,
        padding=0,
        show_header=False,
        show_lines=has_lines,
    )

    def cell(devices: object, number: int) -> padding.Padding:
        label = align.Align.center(f"{runtime.device_type()} {devices}", vertical="middle")
        style = "none" if has_lines else f"white on {_COLORS[number % len(_COLORS)]}"
        return padding.Padding(label, max(round(scale), 0), style=style)

    for down, row in enumerate(_cells(sharding)):
        drawing.add_row(*(cell(devices, 3 * down + across) for across, devices in enumerate(row)))
    terminal.print(drawing)
    return drawing


def visualize_tensor_sharding(t: torch.Tensor, **kwargs: Any) -> "Table":
    """`visualize_sharding` of a tensor's sharding. May end the step."""
    if not (isinstance(t, torch.Tensor) and t.device.type == "xla"):
        found = f"one on {t.device}" if isinstance(t, torch.Tensor) else f"a {type(t).__name__}"
        raise ValueError(f"only an xla tensor has a sharding, but got {found}")
    return visualize_sharding(str(sharding_of(t)), **kwargs)
