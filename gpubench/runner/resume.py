"""Whether a run may add to the rows of an earlier one, and how long that one had been going."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from gpubench.runner.tasks import IDENTITY, Row, Task

_SAME_COMMAND = "Repeat the command that began it"


def obstacle(rows: Sequence[Row], tasks: Sequence[Task], stamp: Row) -> str | None:
    """Why the rows and the tasks would not make one profile. `stamp` is on each new row."""
    by_identity = {task.identity: task for task in tasks}
    hosts = {task.target.host.name for task in tasks}
    keys = {task.planned.case.key for task in tasks}
    # A cluster's host may still be down.
    here = [row for row in rows if row["host"] in hosts]
    if rows and not here:
        return f"It was begun on {rows[0]['host']}, not on {min(hosts)}. Resume it there"
    for row in here:
        task = by_identity.get(tuple(row[column] for column in IDENTITY))
        if task is None:
            device = f" on {row['device']} {row['device_id']}".rstrip() * (row["case"] in keys)
            return f"It holds {row['case']}{device}, which this run does not. {_SAME_COMMAND}"
        for column, now in _settings(task, stamp).items():
            if row[column] != now:
                was, now = (str(value).lower() or "none" for value in (row[column], now))
                return f"Its rows have {column} {was}, and this run has {now}. {_SAME_COMMAND}"
    return None


def seconds_spent(rows: Sequence[Row], longest_gap_s: float) -> float:
    """The time from row to row, without the pauses between a run and its resumption."""
    times = sorted(datetime.fromisoformat(row["started"]).timestamp() for row in rows)
    gaps = (later - earlier for earlier, later in pairwise(times))
    return sum(gap for gap in gaps if gap <= longest_gap_s)


def _settings(task: Task, stamp: Row) -> Row:
    """What decides a measurement beyond its case's key."""
    device, planned = task.target.device, task.planned
    settings = {
        "api": device.api,
        "driver": device.driver,
        "seed": planned.seed,
        "budget_s": planned.budget_s,
        "parallel": stamp["parallel"],
    }
    return settings | ({"git_commit": stamp["git_commit"]} if planned.case.source else {})
