"""What short-lived workers tell the parent: each host's devices, and what op files define."""

import threading
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpubench.errors import InputError
from gpubench.messages import DescribeOps, ListDevices, Request
from gpubench.model import BACKENDS, Device, OpInfo
from gpubench.runner.cards import identify, number
from gpubench.runner.hosts import (
    STARTUP_TIMEOUT_S,
    Host,
    HostLost,
    LocalHost,
    Refused,
    WorkerFault,
    ask,
)
from gpubench.runner.threads import map_at_once


@dataclass(frozen=True)
class Inventory:
    host: Host
    numbers: dict[Device, int]  # best first; the numbers hold only if every backend was asked
    absent: dict[str, str]  # for each backend with no device, the cause and the fix
    numa_nodes: dict[str, int | None] = field(default_factory=dict)  # by PCI address
    lost: str = ""  # why the host could not be asked

    def devices(self, backend: str) -> list[Device]:
        return [device for device in self.numbers if device.backend == backend]


def discover(hosts: Sequence[Host], backends: Collection[str] = BACKENDS) -> list[Inventory]:
    return map_at_once(lambda host, stop: _take_inventory(host, backends, stop), hosts)


def describe_ops(sources: Sequence[str], tree: Path | None = None) -> list[OpInfo]:
    request = DescribeOps(tuple(sources))
    try:
        return list(_ask_once(LocalHost(), request, threading.Event(), tree)) if sources else []
    except Refused as refusal:
        raise InputError(str(refusal)) from None
    except WorkerFault as fault:
        raise InputError(f"Cannot import {', '.join(sources)}. {fault}") from None


def _take_inventory(host: Host, wanted: Collection[str], stop: threading.Event) -> Inventory:
    backends = [backend for backend in BACKENDS if backend in wanted]
    absent: dict[str, str] = {}

    def list_devices(backend: str, stop: threading.Event) -> list[Device]:
        try:
            return list(_ask_once(host, ListDevices(backend), stop))
        except Refused as refusal:
            absent[backend] = str(refusal)
        except WorkerFault as fault:
            absent[backend] = f"Listing its devices failed; check its driver. {fault}"
        return []

    try:
        listings = map_at_once(list_devices, backends, stop)
        numbers = number(identify([device for listing in listings for device in listing]))
        nodes = {pci: host.numa_node(pci) for pci in {device.pci for device in numbers} if pci}
    except HostLost as loss:
        return Inventory(host, {}, {}, lost=str(loss))
    reasons = {
        backend: absent.get(backend, "It lists no device; check its driver.")
        for backend, listing in zip(backends, listings, strict=True)
        if not listing
    }
    return Inventory(host, numbers, reasons, nodes)


def _ask_once(host: Host, request: Request, stop: threading.Event, tree: Path | None = None) -> Any:
    with closing(host.start(tree)) as worker:
        return ask(worker, request, STARTUP_TIMEOUT_S, stop)
