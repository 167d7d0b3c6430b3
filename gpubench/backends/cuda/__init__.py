"""CUDA, or ROCm, through CuPy."""

from gpubench.backends.cuda.backend import CudaBackend as open_device
from gpubench.backends.cuda.devices import list_devices

__all__ = ["list_devices", "open_device"]
