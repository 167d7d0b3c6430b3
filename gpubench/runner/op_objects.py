"""Ops given to the Python API as objects. A worker can only import them from their files."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpubench.errors import InputError
from gpubench.model import OpInfo
from gpubench.ops.op import Op
from gpubench.runner.discovery import describe_ops


class OpObjects:
    def __init__(self) -> None:
        self._by_source: dict[str, Op] = {}

    def named(self, value: Any) -> Any:
        """A config's value, with each op in it replaced by what a config would call it."""
        if isinstance(value, Mapping):
            return {
                key: self.named(item) if key in ("op", "ops", "sweep", "sweeps") else item
                for key, item in value.items()
            }
        if isinstance(value, list | tuple | set):
            return [self.named(item) for item in value]
        if not isinstance(value, Op):
            return value
        if value.traits.builtin:
            return value.name
        self._by_source[source := _source_of(value)] = value
        return source

    def describe(self, sources: Sequence[str]) -> list[OpInfo]:
        """Refuses to time the op of a file in place of one that has since become another."""
        described = describe_ops(sources)
        for source, theirs in zip(sources, described, strict=True):
            ours = self._by_source.get(source)
            if ours and ours.describe().impls != theirs.impls:
                raise InputError(
                    f"{ours.name} has other impls here than in {source}, from which workers "
                    "import it. Add its impls in that file, and reload it after a change."
                )
        return described


def _source_of(op: Op) -> str:
    module = sys.modules.get(op.reference.__module__)
    members = vars(module) if module else {}
    file = Path(members.get("__file__") or "")
    name = next((name for name, member in members.items() if member is op), None)
    if name is None or not file.is_file():
        raise InputError(
            f"Workers import an op from the top level of a file, and {op.name} is not there. "
            "Move it to one (in a notebook, with `%%writefile my_ops.py`), and pass "
            f'ops="my_ops.py:{op.name}".'
        )
    return f"{file.resolve()}:{name}"
