"""Other makers' devices. PJRT_DEVICE chooses one that is registered, or installed as an entry point."""

from lazuli._device_plugins import DevicePlugin, register_plugin

__all__ = ["DevicePlugin", "register_installed_plugins", "register_plugin", "use_dynamic_plugins"]


def use_dynamic_plugins() -> None:
    """They are always on."""


def register_installed_plugins() -> None:
    """An installed one is found when PJRT_DEVICE names it."""
