"""OpenCL, through PyOpenCL."""

from gpubench.backends.opencl.backend import OpenClBackend as open_device
from gpubench.backends.opencl.devices import list_devices

__all__ = ["list_devices", "open_device"]
