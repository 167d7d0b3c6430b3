"""Times CUDA work without Python's launch cost: queued behind a hold, in a graph if it can be."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from gpubench.backends.base import Backend, Batch, Call, Reading, host_batch
from gpubench.model import Flag

_PATIENCE_CYCLES = 200_000_000  # 0.1 s at 2 GHz; far below a display's watchdog at any clock
_IDLE_WAIT_S = 15e-6  # more than a wait on an idle device takes


class Timer:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._flags = cupyx.zeros_pinned(2, np.int32)
        self._hold = cupy.RawKernel(Path(__file__).with_name("hold.cu").read_text(), "hold")
        self._hold.compile()
        self._start, self._stop = cupy.cuda.Event(), cupy.cuda.Event()

    def batch(self, backend: Backend, calls: Sequence[Call]) -> Batch:
        """The most exact way to time these calls that is still true to them."""
        first = partial(backend.run, calls[:1])
        if self._stalls(first):
            return host_batch(backend, calls, Flag.SYNCHRONIZES)
        if self._outlasts_the_stream(first):
            return host_batch(backend, calls, Flag.OTHER_STREAM)
        enqueue = partial(backend.run, calls)
        if graph := self._capture(enqueue):
            return Batch(partial(self._held, graph), replayed=True)
        if len(calls) > 1 and self._stalls(enqueue):  # more launches than the driver will queue
            return host_batch(backend, calls, Flag.LAUNCH_BOUND)
        return Batch(partial(self._held, enqueue))

    def _held(self, enqueue: Callable[[], None]) -> Reading:
        self._flags[:] = 0
        began = time.perf_counter()
        self._hold((1,), (1,), (np.uint64(self._flags.ctypes.data), np.int64(_PATIENCE_CYCLES)))
        try:
            self._start.record(self._stream)
            enqueue()
            self._stop.record(self._stream)
        finally:
            self._flags[0] = 1
        self._stop.synchronize()
        host_s = time.perf_counter() - began
        return Reading(host_s, cupy.cuda.get_elapsed_time(self._start, self._stop) / 1000)

    def _stalls(self, enqueue: Callable[[], None]) -> bool:
        # Twice, since a first allocation or a busy host can outlast the hold once.
        for _ in range(2):
            self._held(enqueue)
            if not self._flags[1]:
                return False
        return True

    def _outlasts_the_stream(self, enqueue: Callable[[], None]) -> bool:
        """Whether the device is still at work once our stream is done."""
        for _ in range(3):
            self._stream.synchronize()
            start = time.perf_counter()
            runtime.deviceSynchronize()
            if time.perf_counter() - start < _IDLE_WAIT_S:
                return False
            enqueue()
        runtime.deviceSynchronize()
        return True

    def _capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        # What the calls allocate stays theirs for as long as the graph may write to it.
        pool = cupy.cuda.MemoryPool()
        self._stream.begin_capture()
        try:
            with cupy.cuda.using_allocator(pool.malloc):
                enqueue()
            graph = self._stream.end_capture()
        except Exception:  # each library has its own way to refuse a capture
            with suppress(RuntimeError):
                self._stream.end_capture()
            return None
        graph.upload(self._stream)
        return partial(_replay, graph, self._stream, pool)


def _replay(graph: Any, stream: Any, pool_kept_alive: Any) -> None:
    graph.launch(stream)
