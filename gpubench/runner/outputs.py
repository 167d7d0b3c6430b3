"""Where a run's profile goes."""

import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from gpubench.errors import InputError
from gpubench.plan.sweep import Plan
from gpubench.runner.hosts import LocalHost


@dataclass(frozen=True)
class Output:
    path: Path | None  # None keeps no file
    force: bool = False
    resume: bool = False


def output_path(typed: str | Path, plan: Plan, baseline: Path | None = None) -> Path:
    filled = str(typed).replace("{host}", _as_file_name(LocalHost().name))
    path = Path(os.path.expanduser(filled))  # noqa: PTH111, as Path's raises on an unknown user
    if os.path.isdir(path) or filled.endswith(("/", os.sep)):  # noqa: PTH112, likewise
        raise InputError(f"-o {typed} is a folder. Name a file, such as {path / 'run.csv'}.")
    op_files = {(planned.case.source or "").rpartition(":")[0] for planned in plan.cases}
    for read in filter(None, [plan.config, baseline, *op_files]):
        if os.path.exists(read) and os.path.realpath(read) == os.path.realpath(path):  # noqa: PTH110
            raise InputError(
                f"-o would write over {read}, which this run reads. Name another file."
            )
    return path


def dated_path(name: str) -> Path:
    """New even for runs that start in the same second, as under `srun`."""
    stem = f"{time.strftime('%Y-%m-%d_%H%M%S')}_{_as_file_name(name)[:40]}_{secrets.token_hex(2)}"
    return Path("results", f"{stem}.csv")


def baseline_path(path: Path) -> Path:
    """For the other tree's rows in `run --against`."""
    return path if path.exists() and not path.is_file() else path.with_suffix(".baseline.csv")


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)
