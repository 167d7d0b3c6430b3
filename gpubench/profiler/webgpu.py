"""The clock of a wgpu queue, whose device must have the `timestamp-query` feature."""

from dataclasses import dataclass
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import libf

from gpubench.backends.webgpu.devices import list_devices
from gpubench.model import Device
from gpubench.worker.nvml import identify

_TICK_BYTES = 8


@dataclass
class _Stamp:
    buffer: Any
    ticks: int | None = None


def _as_listed(info: Any) -> Device:
    """With the name and the ids that it has in a run. Adapters of one model look alike."""
    api = info["backend_type"].lower()
    alike = [d for d in list_devices() if d.name == info["device"] and api.startswith(d.api)]
    return identify(alike or [Device("webgpu", api, 0, info["device"], "discrete")])[0]


class QueueClock:
    def __init__(self, queue: Any) -> None:
        self._queue, self._device = queue, queue._device
        self.device = _as_listed(self._device.adapter.info)
        self.key = f"webgpu:{self.device.api}:{self.device.name}"
        self._queries = None
        if "timestamp-query" in self._device.features:
            self._queries = self._device.create_query_set(type="timestamp", count=1)
            self._tick_ns: float = libf.wgpuQueueGetTimestampPeriod(queue._internal)

    @property
    def has_timestamps(self) -> bool:
        return self._queries is not None

    def stamp(self) -> _Stamp:
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        buffer = self._device.create_buffer(size=_TICK_BYTES, usage=usage)
        encoder = self._device.create_command_encoder()
        writes = {"query_set": self._queries, "end_of_pass_write_index": 0}
        encoder.begin_compute_pass(timestamp_writes=writes).end()
        encoder.resolve_query_set(self._queries, 0, 1, buffer, 0)
        self._queue.submit([encoder.finish()])
        return _Stamp(buffer)

    def reached(self, stamp: _Stamp) -> bool:
        return stamp.ticks is not None  # there is no asking without waiting

    def wait(self, stamp: _Stamp) -> None:
        self._ticks(stamp)

    def between(self, first: _Stamp, second: _Stamp) -> int:
        return round((self._ticks(second) - self._ticks(first)) * self._tick_ns)

    def _ticks(self, stamp: _Stamp) -> int:
        if stamp.ticks is None:
            stamp.ticks = int.from_bytes(self._queue.read_buffer(stamp.buffer), "little")
        return stamp.ticks
