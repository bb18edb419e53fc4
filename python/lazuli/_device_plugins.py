"""Other makers' devices, which a package or a script describes with a `DevicePlugin`."""

import ctypes
from collections.abc import Sequence
from typing import Any

from lazuli._c_api import ClientOption, RuntimeOptions

_registered: dict[str, "DevicePlugin"] = {}
_lent: list[object] = []  # What the core reads when it loads the plugin, which on the CPU may be much later.


class DevicePlugin:
    """A subclass gives `library_path`, and overrides what does not hold for one device in one process."""

    def library_path(self) -> str:
        """Of the PJRT plugin."""
        raise NotImplementedError(f"{type(self).__name__} must override library_path()")

    def host_index(self) -> int:
        return 0

    def configure_single_process(self) -> None:
        """Called before the plugin is loaded in a process that is alone."""

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Called before the plugin is loaded in each rank, to choose that rank's device."""

    def physical_chip_count(self) -> int:
        """How many ranks `spawn` starts."""
        return 1

    def client_create_options(self) -> dict[str, Any]:
        """For PJRT_Client_Create. A value is a string, a bool, a number or a list of integers."""
        return {}

    def requires_xla_coordinator(self) -> bool:
        """Lazuli refuses a plugin that does."""
        return False


def register_plugin(name: str, device_plugin: DevicePlugin) -> None:
    """Gives PJRT_DEVICE another value."""
    _registered[name.upper()] = device_plugin


def find(name: str) -> DevicePlugin | None:
    """The one that was registered, or else one in the entry points of the group `torch_xla.plugins`."""
    if name not in _registered:
        from importlib.metadata import entry_points  # Slow to import.

        for entry in entry_points(group="torch_xla.plugins"):
            if entry.name.upper() == name:
                register_plugin(name, entry.load()())
    return _registered.get(name)


def configure(plugin: DevicePlugin, local_rank: int, local_size: int) -> None:
    if local_size > 1:
        plugin.configure_multiprocess(local_rank, local_size)
    else:
        plugin.configure_single_process()
    if plugin.requires_xla_coordinator():
        raise RuntimeError(
            f"{type(plugin).__name__} asks for XLA's coordinator, which is not implemented for other makers' "
            "devices. Have requires_xla_coordinator() return False, and ranks exchange through the host."
        )


def _is_int64(value: object) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63


def _client_option(name: str, value: Any) -> ClientOption:
    element: Any
    items: Sequence[Any]
    if isinstance(value, str):
        kind, element, items = ClientOption.TEXT, ctypes.c_char, value.encode()
    elif isinstance(value, bool):
        kind, element, items = ClientOption.BOOL, ctypes.c_bool, [value]
    elif isinstance(value, float):
        kind, element, items = ClientOption.FLOAT, ctypes.c_float, [value]
    elif _is_int64(value):
        kind, element, items = ClientOption.INTEGER, ctypes.c_int64, [value]
    elif isinstance(value, (list, tuple)) and all(map(_is_int64, value)):
        kind, element, items = ClientOption.INTEGERS, ctypes.c_int64, value
    else:
        raise TypeError(
            f"the client option {name} is {value!r}; it must be a string, a bool, a float, a 64-bit integer "
            "or a list of such integers"
        )
    values = (element * len(items))(*items)
    _lent.append(values)
    return ClientOption(name.encode(), kind, ctypes.addressof(values), len(values))


def add_client_options(plugin: DevicePlugin, options: RuntimeOptions) -> None:
    """An option that is None is left out."""
    given = (plugin.client_create_options() or {}).items()
    items = [_client_option(name, value) for name, value in given if value is not None]
    options.client_options = array = (ClientOption * len(items))(*items)
    options.client_option_count = len(items)
    _lent.append(array)
