"""`run --against`: the same tasks, with the user's ops taken from another tree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gpubench.errors import InputError
from gpubench.model import Case, OpInfo
from gpubench.runner.discovery import describe_ops
from gpubench.runner.tasks import Task


def tasks_in_tree(tasks: Sequence[Task], tree: Path, warn: Callable[[str], None]) -> list[Task]:
    """`tree` stands for the working directory. Cases that it cannot run are left out, as new."""
    here, there = Path.cwd().resolve(), tree.resolve()
    if not there.is_dir():
        raise InputError(
            f"--against: {tree} is not a folder. Check out the merge base there, as with "
            f"`git worktree add {tree} main`."
        )
    sources = list(dict.fromkeys(filter(None, (task.planned.case.source for task in tasks))))
    if not sources:
        raise InputError(
            "--against compares two versions of your own ops, and the built-in ones are the same "
            "on both sides. Name an op file, as in --op ops.py:saxpy, or use --baseline."
        )
    theirs = _describe_theirs(sources, here, there, warn)
    for source, ours in zip(sources, describe_ops(sources), strict=True):
        if source in theirs:
            _refuse_shared_files(ours, theirs[source], here, there)
    moved = ((task, _their_case(task.planned.case, theirs)) for task in tasks)
    result = [
        replace(task, planned=replace(task.planned, case=case), tree=there)
        for task, case in moved
        if case
    ]
    if not any(task.planned.case.source for task in result):
        raise InputError(f"--against: the ops in {tree} have none of this run's impls and params.")
    return result


def _describe_theirs(
    sources: Sequence[str], here: Path, there: Path, warn: Callable[[str], None]
) -> dict[str, OpInfo]:
    """By our source. One that fails there is no baseline: a change may add an op, or mend it."""
    moved = {source: _their_source(source, here, there) for source in sources}
    try:
        return dict(zip(moved, describe_ops(list(moved.values()), there), strict=True))
    except InputError:
        pass
    found, failures = {}, []
    for source, theirs in moved.items():
        try:
            (found[source],) = describe_ops([theirs], there)
        except InputError as error:
            failures.append(f"{theirs} gives no baseline. {error}")
    if not found:
        raise InputError(f"--against: {failures[0]}\n{there} must be laid out as {here} is.")
    for failure in failures:
        warn(failure)
    return found


def _their_source(source: str, here: Path, there: Path) -> str:
    file, _, name = source.rpartition(":")
    if _tree_of(file, here, there) != here or here == there:
        raise InputError(
            f"--against: both sides would run {file}, so nothing could differ. Run from the top "
            "of the tree that holds your ops, and name another checkout of it."
        )
    return f"{there / Path(file).relative_to(here)}:{name}"


def _refuse_shared_files(ours: OpInfo, theirs: OpInfo, here: Path, there: Path) -> None:
    strays = [file for file in theirs.files if _tree_of(file, here, there) == here]
    strays += [file for file in ours.files if _tree_of(file, here, there) == there]
    if strays:
        raise InputError(
            f"--against: both sides of {ours.name} would use {strays[0]}, so a change to it could "
            "not show. Each tree must import its own files: a package that is installed in "
            "editable mode, on PYTHONPATH or behind a link comes from one tree for both."
        )


def _tree_of(file: str, *trees: Path) -> Path | None:
    """The nearest, since one tree may lie inside the other."""
    return next((folder for folder in Path(file).resolve().parents if folder in trees), None)


def _their_case(case: Case, theirs: dict[str, OpInfo]) -> Case | None:
    if case.source is None:
        return case
    if (op := theirs.get(case.source)) is None or op.name != case.op:
        return None
    for impl in op.impls:
        known = {param.name for param in op.params} | impl.params.keys()
        is_the_impl = (impl.backend, impl.name) == (case.backend, case.impl)
        if is_the_impl and known.issuperset(dict(case.params)):
            return replace(case, source=op.source)
    return None
