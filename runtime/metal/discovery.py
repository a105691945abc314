"""Finding a Metal device, here or on another machine."""

from tilery.runtime.metal import device
from tilery.runtime.targets import Server

EMULATED = "metal-emulated"
"""The target whose device is the emulator."""


def find_device(emulated: bool, server: Server | None) -> device.Device:
    """With a `server`, it is a device on another machine."""
    if server is None:
        return device.local_device(emulated)
    from tilery.runtime.metal.remote import remote_device  # which imports TVM

    return remote_device(*server, emulated)
