"""Which physical card stands behind each device that the backends list."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpubench.model import Device

_API_RANKS = {"metal": 0, "vulkan": 1, "opengl": 3}  # any other is 2
_KINDS = ("discrete", "integrated", "cpu")


def _model_of(name: str) -> str:
    """The name without what OpenGL adds to it, as in `Mesa Intel(R) UHD` or `H100/PCIe/SSE2`."""
    name = re.sub(r"^Mesa |(/(PCIe?|AGP|SSE2|integrated))+$", "", name)
    return re.sub(r"\s*\([^()]*(LLVM|DRM|RADV)[^()]*\)$", "", name).strip().casefold()


def identify(devices: Sequence[Device]) -> list[Device]:
    """Each device once a backend, with the ids that another backend knows its card by.

    Workers have asked NVML already. This serves other makers' cards, and hosts without NVML.
    """
    devices = _once_a_backend(devices)
    listed = Counter((device.backend, _model_of(device.name)) for device in devices)
    return [
        _with_ids(device, devices, alone=listed[device.backend, _model_of(device.name)] == 1)
        for device in devices
    ]


def number(devices: Sequence[Device]) -> dict[Device, int]:
    """A number for each card, which its devices share: the best first, then as first listed."""
    numbers: dict[object, int] = {}
    ranked = sorted(devices, key=lambda device: _KINDS.index(device.kind))
    return {
        device: numbers.setdefault(device.device_id or device, len(numbers)) for device in ranked
    }


def distinct_ids(devices: Iterable[Device]) -> dict[Device, str]:
    """Twins that have no id are told apart by their place, so that their rows are never pooled."""
    ids = {device: device.device_id for device in devices}
    alike = Counter((device.backend, device.name) for device in ids)
    twins = (device for device in ids if alike[device.backend, device.name] > 1)
    return ids | {twin: f"{twin.backend}#{twin.ordinal}" for twin in twins if not twin.device_id}


def count_gpus(devices: Sequence[Device]) -> int:
    """How many distinct cards there are for certain: a GPU without an id may be any other."""
    gpus = {device for device in devices if device.device_type == "gpu"}
    identified = {gpu.device_id for gpu in gpus if gpu.device_id}
    return max([len(identified), *Counter(gpu.backend for gpu in gpus).values()])


def _once_a_backend(devices: Sequence[Device]) -> list[Device]:
    """wgpu lists a card once for each API. OpenGL is its last resort."""
    api_of: dict[tuple[str, str], str] = {}
    for device in sorted(devices, key=lambda device: _API_RANKS.get(device.api, 2)):
        api_of.setdefault((device.backend, _model_of(device.name)), device.api)
    return [d for d in devices if api_of[d.backend, _model_of(d.name)] == d.api]


def _with_ids(device: Device, others: Sequence[Device], *, alone: bool) -> Device:
    if device.pci and not device.uuid:
        same = [other for other in others if other.pci == device.pci and other.uuid]
    # Vulkan lists the twins that CUDA_VISIBLE_DEVICES hides. OpenGL lists one card of any number.
    elif alone and not device.device_id and device.device_type == "gpu" and device.api != "opengl":
        same = [o for o in others if o.device_id and _model_of(o.name) == _model_of(device.name)]
    else:
        return device
    uuids, addresses = {other.uuid for other in same} - {""}, {other.pci for other in same} - {""}
    if len(uuids) > 1 or len(addresses) > 1:
        return device
    return replace(device, uuid=min(uuids, default=""), pci=min(addresses, default=device.pci))
