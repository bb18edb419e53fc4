"""Other makers' devices, which a package or a script describes with a `DevicePlugin`."""

from typing import Any

_registered: dict[str, "DevicePlugin"] = {}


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
        """Lazuli refuses a plugin that has any."""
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
    if plugin.client_create_options() or plugin.requires_xla_coordinator():
        raise RuntimeError(
            f"{type(plugin).__name__} asks for client options or XLA's coordinator, which are not "
            "implemented for other makers' devices. If its library starts without them, set "
            "PJRT_DEVICE=LIBRARY and PJRT_LIBRARY_PATH."
        )
