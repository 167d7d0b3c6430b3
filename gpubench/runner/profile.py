"""The profile that a run is writing: which tasks it holds already, and its rows as a table."""

import tempfile
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import pandas as pd

from gpubench.errors import InputError
from gpubench.model import Result
from gpubench.runner.outputs import Output
from gpubench.runner.resume import obstacle
from gpubench.runner.tasks import IDENTITY, Task, git_commit, make_row
from gpubench.store.reader import RAW_SAMPLES, read_profiles
from gpubench.store.writer import ProfileWriter


class Profile:
    """For the tasks of one tree."""

    def __init__(self, output: Output, tasks: Sequence[Task], config: str, parallel: bool) -> None:
        self.path = output.path
        with ExitStack() as files:
            self._writers = _open(output, files)
            self.resumed = self._writers[0].existing
            self._stamp = {
                "run_id": self.resumed[0]["run_id"] if self.resumed else uuid.uuid4().hex[:12],
                "git_commit": git_commit(tasks[0].tree),
                "config": config,
                "parallel": parallel,
            }
            if cause := obstacle(self.resumed, tasks, self._stamp):
                raise InputError(f"Cannot resume {output.path}. {cause}, or start anew with -o.")
            self.close = files.pop_all().close
        self._held = {(tuple(row[name] for name in IDENTITY), row["round"]) for row in self.resumed}

    def holds(self, task: Task) -> bool:
        return (task.identity, task.round) in self._held

    def add(self, task: Task, result: Result, started: datetime) -> None:
        row = make_row(task, result, started) | self._stamp
        for writer in self._writers:
            writer.append(row)
        self._held.add((task.identity, task.round))

    def frame(self, *, samples: bool = False) -> pd.DataFrame:
        """Read back, so that the run decides on just what `compare` and `show` will see."""
        without = () if samples else RAW_SAMPLES
        return read_profiles(self._writers[-1].path, without=without, warn=lambda _: None)


def _open(output: Output, files: ExitStack) -> list[ProfileWriter]:
    """The last can be read back, as /dev/null or a pipe cannot."""
    writers = []
    if output.path is not None:
        writer = ProfileWriter(output.path, force=output.force, resume=output.resume)
        writers.append(files.enter_context(closing(writer)))
    if output.path is None or not output.path.is_file():
        folder = files.enter_context(tempfile.TemporaryDirectory(prefix="gpubench-"))
        writers.append(files.enter_context(ProfileWriter(Path(folder, "profile.csv"))))
    return writers
