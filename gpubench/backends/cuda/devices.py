"""Finds CUDA devices, and says why where there are none."""

import uuid

import cupy
from cupy.cuda import runtime

from gpubench.errors import Unsupported
from gpubench.model import Device


def list_devices() -> list[Device]:
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise Unsupported(_why_none(error)) from error
    return [_describe(ordinal) for ordinal in range(count)]


def version_text(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _why_none(error: Exception) -> str:
    # With no driver at all, CUDA's own message blames an old one.
    driver = runtime.driverGetVersion()
    if not driver:
        return "No NVIDIA driver is installed. Install one if this machine has an NVIDIA GPU."
    if "InsufficientDriver" in str(error):
        return (
            f"The driver supports CUDA {version_text(driver)}, too old for this CuPy "
            f"{cupy.__version__}. Update it, or install the cuda12 extra instead of cuda13."
        )
    return f"CUDA finds no device ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."


def _describe(ordinal: int) -> Device:
    properties = runtime.getDeviceProperties(ordinal)
    # CuPy passes the UUID as a C string: cut at a zero byte, or running on past its end.
    raw = properties.get("uuid", b"")[:16]
    api = "rocm" if runtime.is_hip else "cuda"
    driver = runtime.driverGetVersion()
    return Device(
        backend="cuda",
        api=api,
        ordinal=ordinal,
        name=properties["name"].decode(),
        kind="integrated" if properties.get("integrated") else "discrete",
        driver=f"HIP {driver}" if runtime.is_hip else f"CUDA {version_text(driver)}",
        uuid=f"GPU-{uuid.UUID(bytes=raw)}" if len(raw) == 16 and api == "cuda" else "",
        pci=runtime.deviceGetPCIBusId(ordinal).lower(),
        memory_bytes=properties["totalGlobalMem"],
    )
