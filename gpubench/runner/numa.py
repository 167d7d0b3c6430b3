"""The CPUs nearest to a card, where the system says which."""

import os
from dataclasses import dataclass
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Neighbourhood:
    node: int | None = None
    cpus: frozenset[int] = frozenset()  # empty for any


def neighbourhood(pci: str, devices: Path = _PCI_DEVICES) -> Neighbourhood:
    if not pci or not hasattr(os, "sched_getaffinity"):
        return Neighbourhood()
    try:
        node = int((devices / pci / "numa_node").read_text())
        near = _parse_cpu_list((devices / pci / "local_cpulist").read_text())
    except (OSError, ValueError):
        return Neighbourhood()
    if node < 0:
        return Neighbourhood()
    # Never beyond what a batch system or `taskset` has granted.
    return Neighbourhood(node, near & os.sched_getaffinity(0))


def _parse_cpu_list(text: str) -> frozenset[int]:
    """Such as `0-15,32-47`."""
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return frozenset(cpu for ends in spans for cpu in range(int(ends[0]), int(ends[-1]) + 1))
