"""Real workers and real parents, crashed, hung, interrupted and killed."""

import contextlib
import random
import signal
import time

import psutil
import pytest

from gpubench.store.reader import read_profiles
from tests.runner.rigs import (
    assert_all_end,
    command,
    descendants,
    posix_only,
    rows_of,
    started,
    wait_until,
    write_op,
)

pytestmark = posix_only

FAULTS = """
if x.size == 1: print("a stray print")
if x.size == 2: print("about to fall"); signal.raise_signal(11)
if x.size == 3: os.abort()
if x.size == 4: raise ValueError("no such luck")
if x.size == 5: time.sleep(600)
if x.size == 6: os._exit(0) if os.fork() else time.sleep(600)
"""

# The second case starts a process and hangs, for as long as there is a file named `hang`.
HANG_WITH_A_CHILD = """
if x.size == 2 and os.path.exists("hang"):
    subprocess.Popen(["sleep", "600"])
    open("hanging", "w").close()
    time.sleep(600)
"""


def test_a_segfault_abort_exception_or_hang_costs_one_row(tmp_path):
    config = write_op(tmp_path, FAULTS, sizes=range(1, 8), timeout=3)
    done = command("run", config, "-o", "r.csv", cwd=tmp_path, env={"PYTHONUNBUFFERED": ""})
    rows = rows_of(tmp_path / "r.csv")
    statuses = ["ok", "crashed", "crashed", "error", "timeout", "crashed", "ok"]
    assert (done.returncode, [row["status"] for row in rows]) == (4, statuses)
    causes = ["", "SIGSEGV", "SIGABRT", "no such luck", "--timeout", "status 0", ""]
    assert all(cause in row["reason"] for cause, row in zip(causes, rows, strict=True))
    assert "about to fall" in rows[1]["reason"]
    assert "stray" not in rows[1]["reason"] + done.stdout


def test_an_op_file_that_crashes_on_import_is_bad_input(tmp_path):
    (tmp_path / "ops.py").write_text("import os\nos.abort()\n")
    done = command("run", "--op", "ops.py:double", cwd=tmp_path)
    assert done.returncode == 2
    assert "SIGABRT" in done.stderr


@pytest.mark.parametrize(("number", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_an_ended_run_keeps_its_rows_and_leaves_no_process(tmp_path, number, code):
    config = write_op(tmp_path, HANG_WITH_A_CHILD, sizes=[1, 2])
    (tmp_path / "hang").touch()
    with started("run", config, "-o", "r.csv", cwd=tmp_path) as run:
        wait_until((tmp_path / "hanging").exists)
        family = descendants(run.pid)
        second = command("run", "--op=add", "--backend=cpu", "-or.csv", "--force", cwd=tmp_path)
        run.send_signal(getattr(signal, number))
        _, stderr = run.communicate(timeout=60)
    assert run.returncode == code
    assert len(family) >= 2
    assert_all_end(family)
    assert ("--resume -o r.csv" in stderr) == (number != "SIGKILL")
    assert second.returncode == 2
    assert "Another run is writing" in second.stderr
    assert [(row["op"], row["status"]) for row in rows_of(tmp_path / "r.csv")] == [("double", "ok")]


def test_a_run_killed_at_many_moments_is_resumed_without_loss_or_duplicates(tmp_path):
    dice = random.Random(8)
    config = write_op(tmp_path, "", sizes=range(1, 31), rounds=2)
    profile, kept, worker_kills = tmp_path / "r.csv", [], 0
    arguments = ("run", config, "-o", profile, "--resume")

    def wait_a_moment():
        count = len(rows_of(profile))
        wait_until(lambda: len(rows_of(profile)) > count or run.poll() is not None)
        time.sleep(dice.uniform(0, 0.02))

    for _ in range(3):
        with started(*arguments, cwd=tmp_path) as run:
            wait_a_moment()
            with contextlib.suppress(psutil.Error):
                for process in descendants(run.pid):
                    if "gpubench.worker" in process.cmdline():
                        process.kill()
                        worker_kills += 1
            wait_a_moment()
            wait_a_moment()
            family = descendants(run.pid) if run.poll() is None else []
            seen = rows_of(profile)
        assert_all_end(family)
        assert seen[: len(kept)] == kept
        kept = rows_of(profile)
        assert kept[: len(seen)] == seen
        assert len(read_profiles(profile)) == len(kept)

    command(*arguments, cwd=tmp_path)
    rows = rows_of(profile)
    assert rows[: len(kept)] == kept
    assert len(rows) == len({(row["case"], row["round"]) for row in rows}) == 60
    assert len({row["run_id"] for row in rows}) == 1
    assert worker_kills and sum(row["status"] != "ok" for row in rows) <= worker_kills
