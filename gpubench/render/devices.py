"""What `gpubench devices` prints."""

import json
from collections.abc import Mapping
from itertools import groupby

from rich.console import Console
from rich.text import Text

from gpubench.model import Device, Result, Status
from gpubench.render.console import plain
from gpubench.render.tables.layout import label, print_columns, print_heading, print_wrapped
from gpubench.units import format_bytes

_KINDS = {"discrete": "GPU", "integrated": "integrated GPU", "cpu": "CPU"}


def print_devices(
    numbers: Mapping[Device, int],
    probes: Mapping[Device, Result],
    absent: Mapping[str, str],
    console: Console,
) -> None:
    """A card once, and under it each backend that reaches it."""
    lines = {device: _backend_line(device, probes[device]) for device in numbers}
    for number, group in groupby(sorted(numbers, key=numbers.__getitem__), numbers.__getitem__):
        devices = list(group)
        print_wrapped(_title(devices[0]), console, Text(f"{number:>2}  ", "bold"))
        if ids := " · ".join(filter(None, [devices[0].uuid, devices[0].pci])):
            print_wrapped(label(ids, "dim"), console, Text("    "))
        print_columns([lines[device] for device in devices], console, like=list(lines.values()))
    if absent:
        print_heading("Not available", console)
        rows = [[Text(f"    {name}", "cyan"), plain(reason)] for name, reason in absent.items()]
        print_columns(rows, console)


def devices_json(
    host: str,
    numbers: Mapping[Device, int],
    probes: Mapping[Device, Result],
    absent: Mapping[str, str],
) -> str:
    devices = [
        {
            "index": number,
            "backend": device.backend,
            "api": device.api,
            "name": device.name,
            "device_type": device.device_type,
            "device_id": device.device_id,
            "pci": device.pci,
            "driver": device.driver,
            "memory_bytes": device.memory_bytes,
            "status": probes[device].status,
            "reason": probes[device].reason,
        }
        for device, number in sorted(numbers.items(), key=lambda item: item[1])
    ]
    unavailable = [{"backend": backend, "reason": reason} for backend, reason in absent.items()]
    return json.dumps({"host": host, "devices": devices, "unavailable": unavailable}, indent=2)


def _title(device: Device) -> Text:
    facts = [_KINDS[device.kind], format_bytes(device.memory_bytes) if device.memory_bytes else ""]
    return label(device.name, "bold") + Text("".join(f" · {fact}" for fact in facts if fact))


def _backend_line(device: Device, probe: Result) -> list[Text]:
    works = probe.status == Status.OK
    api = "" if device.api == device.backend else device.api
    details = " · ".join(filter(None, [api, device.driver and f"driver {device.driver}"]))
    return [
        Text(f"    {device.backend}", "cyan"),
        Text(probe.status, "green" if works else "bold red"),
        label(details, "dim") if works else plain(probe.reason),
    ]
