"""Reaches NVIDIA's management library, which only reads here. Without it, nothing is known."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import pynvml

from gpubench.model import Device


def query(function: Callable[..., Any], *args: Any) -> Any:
    """The value, or None where this card or driver does not report it."""
    try:
        return function(*args)
    except pynvml.NVMLError:
        return None


@cache
def _cards() -> list[Any]:
    """Every card of the host: NVML ignores CUDA_VISIBLE_DEVICES."""
    query(pynvml.nvmlInit)
    count = query(pynvml.nvmlDeviceGetCount) or 0
    handles = (query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
    return [handle for handle in handles if handle is not None]


def card_of(device: Device) -> Any:
    """By UUID, else by PCI address, else by model where the host has only one such card."""
    if device.kind == "cpu":
        return None
    if device.uuid:
        found = [card for card in _cards() if query(pynvml.nvmlDeviceGetUUID, card) == device.uuid]
    elif device.pci:
        found = [card for card in _cards() if _pci_address(card) == device.pci]
    else:
        model = device.name.partition("/")[0]  # OpenGL adds /PCIe/SSE2
        found = [card for card in _cards() if query(pynvml.nvmlDeviceGetName, card) == model]
    return found[0] if len(found) == 1 else None


def drives_display(card: Any) -> bool:
    return bool(query(pynvml.nvmlDeviceGetDisplayActive, card))


def identify(devices: list[Device]) -> list[Device]:
    """Add what a backend's API left out, so that one card is known as one through all of them."""
    return [_identified(device, card_of(device)) for device in devices]


def _identified(device: Device, card: Any) -> Device:
    if card is None:
        return device
    memory = query(pynvml.nvmlDeviceGetMemoryInfo, card)
    return replace(
        device,
        uuid=query(pynvml.nvmlDeviceGetUUID, card) or "",
        pci=_pci_address(card),
        driver=query(pynvml.nvmlSystemGetDriverVersion) or device.driver,
        memory_bytes=device.memory_bytes or (memory.total if memory else None),
    )


def _pci_address(card: Any) -> str:
    info = query(pynvml.nvmlDeviceGetPciInfo, card)
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0" if info else ""
