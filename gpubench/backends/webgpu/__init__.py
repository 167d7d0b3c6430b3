"""WebGPU, through wgpu, on Vulkan, Metal, Direct3D 12 or OpenGL."""

from gpubench.backends.webgpu.backend import WebGpuBackend as open_device
from gpubench.backends.webgpu.devices import list_devices

__all__ = ["list_devices", "open_device"]
