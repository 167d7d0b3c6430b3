"""Whole runs of the command: how long they take, and how much host memory a worker holds."""

import contextlib
import csv
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.peers.rig import Absent, Line
from gpubench.runner.devices import discover
from gpubench.runner.hosts import LocalHost

GIB = 1 << 30


def sweeps():
    if not discover([LocalHost()], ["cuda"])[0].devices("cuda"):
        raise Absent("CUDA")
    seconds, rows, memory = run(Path(__file__).with_name("sweep.yaml"), "results/peers-sweep.csv")
    correct = sum(row["status"] == "ok" for row in rows)
    figures = f"{seconds:.0f} s for {correct} correct cases"
    yield Line(
        "200 CUDA cases, start to finish", figures, "≤ 60 s", seconds <= 60 and correct == 200
    )

    largest = max(int(row["input_bytes"] or 0) + int(row["output_bytes"] or 0) for row in rows)
    limit, third = 4 * largest + 1.5 * GIB, len(memory) // 3
    figures = f"{max(memory) / GIB:.2f} GiB; {max(memory[:-third]) / GIB:.2f} before the last third"
    yield Line(
        "that worker's peak host memory", figures, f"≤ {limit / GIB:.1f} GiB", max(memory) <= limit
    )

    seconds, rows, _ = run("quick", "results/peers-quick.csv")
    correct = sum(row["status"] == "ok" for row in rows)
    backends = len({row["backend"] for row in rows})
    # NumPy has no fast float16 product, so `cpu` always skips that case.
    skipped = sum((row["backend"], row["status"]) == ("cpu", "skipped") for row in rows)
    is_whole = correct + skipped == len(rows) and backends == 4
    figures = f"{seconds:.1f} s for {correct} correct cases on {backends} backends"
    yield Line("`gpubench run`", figures, "≤ 45 s", seconds <= 45 and is_whole)


def run(config, profile):
    """Seconds, rows, and the largest worker's resident bytes over time."""
    start, memory = time.perf_counter(), []
    command = [sys.executable, "-m", "gpubench", "run", config, "--force", "-o", profile]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with contextlib.suppress(psutil.Error, ValueError):
                memory.append(max(child.memory_info().rss for child in parent.children()))
            time.sleep(0.05)
    seconds = time.perf_counter() - start
    with Path(profile).open(encoding="utf-8") as file:
        return seconds, list(csv.DictReader(file)), memory
