"""A real Dask cluster, on loopback only."""

import json
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from gpubench.runner import cluster
from tests.cli_runner import environment
from tests.runner.rigs import (
    FRUGAL,
    assert_all_end,
    command,
    descendants,
    rows_of,
    started,
    wait_until,
    write_op,
)

distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
HANG_ON_CUE = """
if x.size == 3 and "HANGS" in os.environ:
    open(os.environ["HANGS"], "w").close()
    time.sleep(600)
"""


@contextmanager
def dask(folder, *args, **variables):
    process = subprocess.Popen(
        [sys.executable, "-m", "dask", *args, *LOOPBACK],
        cwd=folder,
        env=environment(DASK_TEMPORARY_DIRECTORY=str(folder), **FRUGAL, **variables),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def dask_worker(folder, address, name, **variables):
    return dask(folder, "worker", address, "--no-nanny", GPUBENCH_HOST=name, **variables)


def wait_for_workers(address, count):
    with distributed.Client(address, set_as_default=False) as client:
        wait_until(lambda: len(client.nthreads()) == count)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """With one worker, on the host `alpha`."""
    folder = tmp_path_factory.mktemp("cluster")
    card = folder / "scheduler.json"
    with dask(folder, "scheduler", "--port", "0", "--scheduler-file", str(card)):
        wait_until(lambda: card.exists() and card.read_text().rstrip().endswith("}"))
        address = json.loads(card.read_text())["address"]
        with dask_worker(folder, address, "alpha"):
            yield address


def test_a_host_killed_in_mid_run_is_incomplete_until_resumed(scheduler, tmp_path):
    project, cue = tmp_path / "project", tmp_path / "hanging"
    config = write_op(project, HANG_ON_CUE, sizes=[1, 2, 3, 4])
    (project / "sibling.py").touch()
    (project / "ops.py").write_text("import sibling" + (project / "ops.py").read_text())
    arguments = ("run", config, "--scheduler", scheduler, "-o", "r.csv")

    with ExitStack() as processes:
        beta = processes.enter_context(dask_worker(tmp_path, scheduler, "beta", HANGS=str(cue)))
        wait_for_workers(scheduler, 2)
        run = processes.enter_context(started(*arguments, cwd=project))
        wait_until(lambda: cue.exists() or run.poll() is not None)
        family = descendants(beta.pid)
        ours = [psutil.Process(run.pid), *family]
        assert not [c for p in ours for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        (worker,) = (process for process in family if "gpubench.worker" in process.cmdline())
        assert worker.cwd() != str(project)
        beta.kill()
        _, stderr = run.communicate(timeout=120)
    assert_all_end(family)
    assert run.returncode == 4
    assert "beta is incomplete" in stderr
    rows = rows_of(project / "r.csv")
    assert Counter((row["host"], row["status"]) for row in rows) == {
        ("alpha", "ok"): 4,
        ("beta", "ok"): 2,
    }

    wait_for_workers(scheduler, 1)
    with dask_worker(tmp_path, scheduler, "beta"):
        wait_for_workers(scheduler, 2)
        assert command(*arguments, "--resume", cwd=project).returncode == 0
    wait_for_workers(scheduler, 1)
    finished = rows_of(project / "r.csv")
    assert finished[:6] == rows
    assert [(row["host"], row["shape"]) for row in finished[6:]] == [("beta", "3"), ("beta", "4")]


def test_another_version_of_gpubench_is_refused(scheduler, tmp_path, monkeypatch):
    wait_for_workers(scheduler, 1)
    monkeypatch.setattr(cluster, "__version__", "99.0")
    done = command("run", "--op", "add", "--scheduler", scheduler, cwd=tmp_path)
    assert done.returncode == 4
    assert "alpha has gpubench version" in done.stderr
    assert "99.0" in done.stderr


@pytest.mark.parametrize("listens", [False, True])
def test_a_closed_or_silent_port_is_a_quick_and_clear_error(tmp_path, monkeypatch, listens):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        done = command("run", "--op", "add", "--scheduler", address, cwd=tmp_path)
    assert done.returncode == 4
    assert f"Cannot reach a Dask scheduler at {address}" in done.stderr
    assert not list(tmp_path.iterdir())
