"""Writes a script, profiles it with the real command, and reads what that wrote."""

import csv
import textwrap

from tests.cli_runner import gpubench


def write_script(folder, source, name="script.py"):
    (folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
    return folder / name


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def profile(folder, source, *arguments, options=(), env=None):
    """The command's result, and its rows by name and backend."""
    write_script(folder, source)
    command = ["profile", "-o", "p.csv", *options, "script.py", *arguments]
    result = gpubench(*command, cwd=folder, env=env)
    assert (folder / "p.csv").exists(), result.stderr
    return result, {(row["op"], row["backend"]): row for row in read_rows(folder / "p.csv")}
