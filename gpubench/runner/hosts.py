"""Where workers run, and how one is asked something. `cluster` adds hosts beyond this one."""

import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Protocol

from gpubench.errors import GpubenchError
from gpubench.messages import Refusal, Request
from gpubench.runner.numa import neighbourhood
from gpubench.runner.process import Death, Overhear, Reply, WorkerProcess
from gpubench.runner.threads import Stopped

# Imports from a cold network file system and a driver's first start can take minutes.
STARTUP_TIMEOUT_S = 180.0
_POLL_S = 0.1


class WorkerFault(GpubenchError):
    """A request got no answer of the kind that it asked for."""


class Refused(WorkerFault):
    pass


class Crashed(WorkerFault):
    pass


class TimedOut(WorkerFault):
    pass


class HostLost(GpubenchError):
    pass


class Worker(Protocol):
    def send(self, request: Request) -> None: ...

    def poll(self, seconds: float) -> Reply | Death | None: ...

    def close(self) -> None: ...


class Host(Protocol):
    """Any call on a host or its workers may raise HostLost."""

    name: str

    def numa_node(self, pci: str) -> int | None: ...

    def start(self, tree: Path | None = None, pci: str = "") -> Worker:
        """A worker whose working directory is `tree`, on the CPUs nearest to that card."""


class LocalHost:
    def __init__(self, overhear: Overhear | None = None) -> None:
        self._overhear = overhear
        self.name = os.environ.get("GPUBENCH_HOST", "").strip() or socket.gethostname()

    def numa_node(self, pci: str) -> int | None:
        return neighbourhood(pci).node

    def start(self, tree: Path | None = None, pci: str = "") -> Worker:
        return WorkerProcess(tree, neighbourhood(pci).cpus, self._overhear)


def ask(worker: Worker, request: Request, timeout_s: float, stop: threading.Event) -> Any:
    """The worker's answer. Raises a WorkerFault, or Stopped once `stop` is set."""
    deadline = time.monotonic() + timeout_s
    worker.send(request)
    while (outcome := worker.poll(min(_POLL_S, timeout_s))) is None:
        if stop.is_set():
            raise Stopped
        if time.monotonic() > deadline:
            raise TimedOut(f"No answer within {timeout_s:g} s.")
    if isinstance(outcome, Death):
        # A batch system that cancels a job signals every process: that is no crash.
        if stop.wait(_POLL_S):
            raise Stopped
        raise Crashed(outcome.reason)
    if isinstance(outcome.message, Refusal):
        raise Refused(outcome.message.reason)
    return outcome.message
