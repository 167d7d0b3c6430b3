"""Which physical card stands behind each device that the backends list."""

import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpubench.model import Device

_CENSUS = ("nvidia-smi", "--query-gpu=name,uuid,pci.bus_id", "--format=csv,noheader")
_CENSUS_TIMEOUT_S = 30
_API_RANKS = {"metal": 0, "vulkan": 1, "opengl": 3}  # any other is 2
_KINDS = ("discrete", "integrated", "cpu")


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str = ""
    pci: str = ""


def nvidia_cards() -> list[Card]:
    """All of the host's, for NVML also sees those that CUDA_VISIBLE_DEVICES hides."""
    try:
        census = subprocess.run(
            _CENSUS, capture_output=True, text=True, errors="replace", timeout=_CENSUS_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    lines = re.findall(r"^(.+), (GPU-\S+), (\S+)$", census.stdout, re.MULTILINE)
    # nvidia-smi pads the PCI domain to eight digits; everyone else to four.
    return [
        Card(name, uuid, re.sub(r"^0000(?=\w{4}:)", "", pci).lower()) for name, uuid, pci in lines
    ]


def model_of(name: str) -> str:
    """The name without what OpenGL adds to it, as in `Mesa Intel(R) UHD` or `H100/PCIe/SSE2`."""
    name = re.sub(r"^Mesa |(/(PCIe?|AGP|SSE2|integrated))+$", "", name)
    return re.sub(r"\s*\([^()]*(LLVM|DRM|RADV)[^()]*\)$", "", name).strip().casefold()


def identify(devices: Sequence[Device], census: Sequence[Card]) -> list[Device]:
    """Each device once a backend, with its card's ids wherever those are certain."""
    devices = _once_a_backend(devices)
    cards = list(census)
    for device in devices:
        if device.device_id and not any(_shares_id(device, card) for card in cards):
            cards.append(Card(device.name, device.uuid, device.pci))
    listed = Counter((device.backend, model_of(device.name)) for device in devices)
    return [
        _with_ids(device, cards, alone=listed[device.backend, model_of(device.name)] == 1)
        for device in devices
    ]


def number(devices: Sequence[Device]) -> dict[Device, int]:
    """A number for each card, which its devices share: the best first, then as first listed."""
    numbers: dict[object, int] = {}
    ranked = sorted(devices, key=lambda device: _KINDS.index(device.kind))
    return {
        device: numbers.setdefault(device.device_id or device, len(numbers)) for device in ranked
    }


def count_gpus(devices: Sequence[Device]) -> int:
    """How many distinct cards there are for certain: a GPU without an id may be any other."""
    gpus = {device for device in devices if device.device_type == "gpu"}
    identified = {gpu.device_id for gpu in gpus if gpu.device_id}
    return max([len(identified), *Counter(gpu.backend for gpu in gpus).values()])


def _once_a_backend(devices: Sequence[Device]) -> list[Device]:
    """wgpu lists a card once for each API. OpenGL is its last resort."""
    api_of: dict[tuple[str, str], str] = {}
    for device in sorted(devices, key=lambda device: _API_RANKS.get(device.api, 2)):
        api_of.setdefault((device.backend, model_of(device.name)), device.api)
    return [d for d in devices if api_of[d.backend, model_of(d.name)] == d.api]


def _shares_id(device: Device, card: Card) -> bool:
    if device.uuid and card.uuid:
        return device.uuid == card.uuid
    return bool(device.pci) and device.pci == card.pci


def _with_ids(device: Device, cards: Sequence[Card], *, alone: bool) -> Device:
    if device.device_id:
        matches = [card for card in cards if _shares_id(device, card)]
    elif alone and device.device_type == "gpu":
        matches = [card for card in cards if model_of(card.name) == model_of(device.name)]
    else:
        matches = []
    if len(matches) != 1:
        return device
    return replace(device, uuid=device.uuid or matches[0].uuid, pci=device.pci or matches[0].pci)
