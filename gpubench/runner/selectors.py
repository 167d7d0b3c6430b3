"""What `--device` and a config's `devices` mean."""

from collections.abc import Sequence

from gpubench.model import Device
from gpubench.plan.names import ALL, BEST


def is_index(selector: str) -> bool:
    """A longer number, such as 4090, is part of a name."""
    return selector.isascii() and selector.isdecimal() and len(selector) <= 2


def select(selector: str, devices: Sequence[Device], numbers: dict[Device, int]) -> list[Device]:
    """Among one backend's devices, which come best first."""
    if selector == BEST:
        return list(devices[:1])
    if selector == ALL:
        return [device for device in devices if device.device_type == "gpu"] or list(devices)
    if is_index(selector):
        return [device for device in devices if numbers[device] == int(selector)]
    return [device for device in devices if _answers_to(device, selector.casefold())]


def _answers_to(device: Device, text: str) -> bool:
    # A UUID may be cut short, but not so far that it could be taken for a model's number.
    uuid, start = device.uuid.casefold().removeprefix("gpu-"), text.removeprefix("gpu-")
    by_uuid = bool(start) and uuid.startswith(start) and (start != text or len(start) >= 8)
    by_pci = text.count(":") > 0 and bool(device.pci) and device.pci.endswith(text[-12:])
    return by_uuid or by_pci or text in device.name.casefold()
