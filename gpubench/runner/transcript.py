"""What a worker prints, request by request."""

import contextlib
import os
import queue
import threading
from collections import deque
from typing import IO

_MOST_LINES = 1000
_LINE_BYTES = 300
_DIVIDER = b"\x00gpubench\n"
_DUMP_HEADS = ("Stack (most recent call first)", "Current thread 0x")
_LAST_LINES = 5
_WAIT_S = 5.0


class Transcript:
    """Give `pipe` to the worker. It is read all the time, so that printing never blocks."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self.pipe = os.fdopen(writing, "wb", buffering=0)
        self._parts: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(os.fdopen(reading, "rb"),), daemon=True).start()

    def take(self) -> str:
        """The latest lines since the last call. A divider of our own shows where they end."""
        with contextlib.suppress(OSError, ValueError, queue.Empty):
            self.pipe.write(b"\n" + _DIVIDER)
            return self._parts.get(timeout=_WAIT_S).decode(errors="replace").rstrip()
        return ""

    def _read(self, pipe: IO[bytes]) -> None:
        lines: deque[bytes] = deque(maxlen=_MOST_LINES)
        with pipe:
            while line := pipe.readline(_LINE_BYTES):
                if line == _DIVIDER:
                    self._parts.put(b"".join(lines))
                    lines.clear()
                else:
                    lines.append(line)


def last_words(printed: str) -> list[str]:
    """Of Python's stack dump after a crash, only the innermost frame says anything to a user."""
    lines = [line.rstrip()[:_LINE_BYTES] for line in printed.splitlines() if line.strip()]
    dump = next((at for at, line in enumerate(lines) if line.startswith(_DUMP_HEADS)), len(lines))
    frames = [line for line in lines[dump:] if line.startswith("  File ")]
    return (lines[:dump] + frames[:1])[-_LAST_LINES:]
