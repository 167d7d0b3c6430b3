"""How an op runs: devices, memory, compilers, launches and clocks."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from gpubench.errors import Unsupported
from gpubench.model import Device

if TYPE_CHECKING:
    from gpubench.backends.base import Backend

# Each module has `list_devices()` and `open_device(device)`, and imports its library as it loads.
_REMEDIES = {
    "cpu": "Reinstall NumPy.",
    "cuda": "For an NVIDIA GPU, install gpubench's cuda12 or cuda13 extra, as fits the driver.",
    "opencl": "Reinstall pyopencl.",
    "webgpu": "Reinstall wgpu.",
}


def list_devices(backend: str) -> list[Device]:
    """At least one device. Raises Unsupported with the cause and the fix where there is none."""
    devices: list[Device] = _module(backend).list_devices()
    return devices


def open_device(device: Device) -> "Backend":
    backend: Backend = _module(device.backend).open_device(device)
    return backend


def _module(backend: str) -> ModuleType:
    try:
        return import_module(f"gpubench.backends.{backend}")
    except ModuleNotFoundError as error:
        raise Unsupported(f"{error.name} is not installed. {_REMEDIES[backend]}") from error
    except (ImportError, OSError) as error:
        cause = " ".join(str(error).replace("=", "").split())[-300:]
        raise Unsupported(f"Its library does not load ({cause}). {_REMEDIES[backend]}") from error
