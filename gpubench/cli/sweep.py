"""What `run` and `verify` share: the flags that choose cases, and the way to a schedule."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpubench.errors import GpubenchError
from gpubench.render.console import print_error, print_warning

if TYPE_CHECKING:
    from gpubench.plan.sweep import Plan, Selection
    from gpubench.runner.schedule import Schedule


def _option(flag: str, metavar: str, description: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=description, rich_help_panel="Cases")


ConfigArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[CONFIG | PRESET]",
        help="A YAML config, or a preset of `gpubench list`. With neither this nor --op: quick.",
        show_default=False,
    ),
]
OpOption = Annotated[
    list[str] | None, _option("--op", "X", "An op, a group, or FILE.py:NAME. Filters a config.")
]
BackendOption = Annotated[
    list[str] | None, _option("--backend", "X", "cpu, cuda, opencl, webgpu; vulkan, metal, rocm.")
]
DeviceOption = Annotated[
    list[str] | None,
    _option("--device", "X", "all, an index of `gpubench devices`, a UUID, or part of a name."),
]
ImplOption = Annotated[list[str] | None, _option("--impl", "X", "kernel, library, or your own.")]
DtypeOption = Annotated[list[str] | None, _option("--dtype", "X", "Such as float32 or bfloat16.")]
SizeOption = Annotated[list[str] | None, _option("--size", "X", "Such as 1M, 128MB or 4x3x5.")]
CaseOption = Annotated[str | None, _option("--case", "KEY", "Exactly one case, by its key.")]
TimeoutOption = Annotated[str | None, _option("--timeout", "SECONDS", "For one case.")]


def plan_cases(config: str | None, selection: "Selection") -> "Plan":
    from gpubench.plan.sweep import make_plan
    from gpubench.runner.discovery import describe_ops

    plan = make_plan(config, selection, describe_ops)
    print_remarks(plan.notes)
    return plan


def announce(schedule: "Schedule") -> None:
    """Say what will be missing, before the work and not after it."""
    print_remarks(schedule.notes, schedule.problems)
    if not schedule.tasks:
        raise GpubenchError("No case has a device to run on.")


def print_remarks(notes: Sequence[str], problems: Sequence[str] = ()) -> None:
    for note in notes:
        print_warning(note)
    for problem in problems:
        print_error(problem)
