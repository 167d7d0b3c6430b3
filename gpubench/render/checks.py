"""What `gpubench verify` prints."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from gpubench.messages import Done
from gpubench.model import Device, Flag, Result, Status
from gpubench.render.console import plain
from gpubench.render.tables.layout import counted, label, print_wrapped

_STYLES = {Status.OK: "green", Status.SKIPPED: "yellow"}
_INDENT = " " * 9


class Check(NamedTuple):
    device: Device
    key: str
    done: Done


def print_checks(checks: Sequence[Check], console: Console) -> None:
    for device, group in groupby(checks, lambda check: check.device):
        kind = " (CPU)" if device.device_type == "cpu" and device.backend != "cpu" else ""
        title = f"{device.backend}{kind} · {device.name} {device.device_id}"
        print_wrapped(label(title, "bold"), console)
        _print_device(list(group), console)
        console.print()
    counts = Counter(check.done.result.status for check in checks)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])
    console.print(f"{counted(len(checks), 'case')}: {tally or 'none ran'}")


def _print_device(checks: Sequence[Check], console: Console) -> None:
    """Cases that share a reason stand together above it, so that it is said once."""
    by_reason: dict[str, list[Check]] = {}
    for check in checks:
        by_reason.setdefault(check.done.result.reason, []).append(check)
    for reason, alike in by_reason.items():
        for check in alike:
            _print_case(check, console)
        if reason:
            print_wrapped(plain(reason.expandtabs(4)), console, Text(_INDENT))


def _print_case(check: Check, console: Console) -> None:
    result = check.done.result
    status = Text(result.status.ljust(len(_INDENT)), _STYLES.get(result.status, "bold red"))
    line, finding = status + label(check.key), label(_finding(result), "dim")
    if finding and line.cell_len + 2 + finding.cell_len <= console.width:
        line, finding = line + Text("  ") + finding, Text()
    console.print(line, soft_wrap=True)
    for text in filter(None, [finding, plain(result.note)]):
        print_wrapped(text, console, Text(_INDENT))
    for name, array in check.done.arrays.items():
        console.print(label(f"  {name} ="))
        for row in array.splitlines():
            console.print(plain(f"    {row}"), soft_wrap=True)


def _finding(result: Result) -> str:
    if Flag.UNCHECKED in result.flags:
        return "unchecked: the op has no reference"
    if result.max_error is None or result.tolerance is None:
        return ""
    sampled = ", sampled" if Flag.SAMPLED_CHECK in result.flags else ""
    return f"error {result.max_error:.2g}, tolerance {result.tolerance:.2g}{sampled}"
