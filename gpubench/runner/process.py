"""A worker as the operating system sees it: its pipes, its last words, and its end."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import psutil

from gpubench import messages

# The worker is this very gpubench, whatever its working directory or its path holds.
_BOOT = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop()); import gpubench; del sys.path[0]; "
    "runpy.run_module(sys.argv.pop(), run_name='__main__')"
)
_PACKAGE_PARENT = Path(__file__).resolve().parents[2]
_WORKER = (sys.executable, "-P", "-c", _BOOT, "gpubench.worker", str(_PACKAGE_PARENT))

# A parent that is killed cannot clean up. This leader of the worker's process group waits for
# the parent's pipe to close, and then ends the group, with whatever users' code has started.
_GUARD = (sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1); os.killpg(0, 9)")

_DUMP_HEADS = (b"Stack (most recent call first)", b"Current thread 0x")
_LAST_LINES = 5
_LINE_BYTES = 300
_EXIT_WAIT_S = 10.0  # a process stuck in a driver may outlive even SIGKILL


@dataclass(frozen=True)
class Reply:
    message: object


@dataclass(frozen=True)
class Death:
    reason: str


class WorkerProcess:
    """Start and close it in one thread: Linux ends a worker with the thread that started it."""

    def __init__(self, tree: Path | None = None, cpus: frozenset[int] = frozenset()) -> None:
        pipe = subprocess.PIPE
        self._guard = None
        if os.name == "posix":
            self._guard = subprocess.Popen(_GUARD, stdin=pipe, process_group=0)
        self._process = subprocess.Popen(
            _WORKER,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=tree,
            process_group=self._guard.pid if self._guard else None,
        )
        if cpus:
            with contextlib.suppress(psutil.Error, OSError):
                psutil.Process(self._process.pid).cpu_affinity(sorted(cpus))
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._last_lines: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._listener = threading.Thread(target=self._read_stderr, daemon=True)
        self._listener.start()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def send(self, request: messages.Request) -> None:
        assert self._process.stdin
        self._last_lines.clear()
        with contextlib.suppress(OSError):  # `poll` tells of a dead worker
            messages.send(self._process.stdin, request)

    def poll(self, seconds: float) -> Reply | Death | None:
        """What became of the last request, or None if it is still being served."""
        # A process that the worker forked can hold its pipe open after its death.
        exited = self._process.poll() is not None
        try:
            return self._replies.get(timeout=seconds) or self._death()
        except queue.Empty:
            return self._death() if exited else None

    def close(self) -> None:
        """Returns once the device is free again."""
        family: list[psutil.Process] = []
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        if self._guard:
            with contextlib.suppress(OSError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        for process in filter(None, (self._guard, self._process)):
            assert process.stdin
            with contextlib.suppress(OSError):
                process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_WAIT_S)

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(Reply(messages.receive(pipe)))
        self._replies.put(None)

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            while line := pipe.readline(_LINE_BYTES):
                if line.startswith(_DUMP_HEADS):
                    break
                if line.strip():
                    self._last_lines.append(line)
            # Of Python's stack dump, only the innermost frame says anything to a user.
            frames = [line for line in pipe if line.startswith(b"  File ")]
            self._last_lines.extend(frames[:1])

    def _death(self) -> Death:
        try:
            cause = _describe_exit(self._process.wait(_EXIT_WAIT_S))
        except subprocess.TimeoutExpired:
            cause = "The worker closed its pipe."
        self._listener.join(0.5)
        lines = [line.decode(errors="replace").rstrip() for line in self._last_lines.copy()]
        return Death("\n".join([f"{cause} Its last output:", *lines]) if lines else cause)


def _describe_exit(status: int) -> str:
    if status > 0xFF:  # Windows reports a fault as an NTSTATUS
        return f"The worker exited with status 0x{status:08X}."
    if status >= 0:
        return f"The worker exited with status {status}."
    if -status not in set(signal.Signals):
        return f"The worker died of signal {-status}."
    name = signal.Signals(-status).name
    meaning = (
        "killed, perhaps for lack of memory" if name == "SIGKILL" else signal.strsignal(-status)
    )
    return f"The worker died of {name} ({cast(str, meaning).lower()})."
