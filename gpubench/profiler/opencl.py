"""The clock of a PyOpenCL queue."""

from typing import Any

import pyopencl as cl

from gpubench.backends.opencl import devices
from gpubench.model import Device
from gpubench.worker.nvml import identify

_ZERO = bytes(4)


def retained(queue: Any) -> Any:
    """A handle of our own, which stays usable after the program's `with queue:` has ended."""
    return cl.CommandQueue.from_int_ptr(queue.int_ptr)


def _as_listed(handle: Any) -> Device:
    """With the name and the ids that it has in a run."""
    handles = devices.all_devices()
    ordinal = handles.index(handle) if handle in handles else 0  # a sub-device is not listed
    return identify([devices.describe(ordinal, handle)])[0]


class QueueClock:
    def __init__(self, queue: Any) -> None:
        self.device = _as_listed(queue.device)
        self.key = f"opencl:{queue.device.int_ptr}"
        self._queue = retained(queue)
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._stamper = None
        if not queue.properties & profiling:
            self._stamper = cl.CommandQueue(queue.context, queue.device, profiling)
            self._word = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, len(_ZERO))
        unordered = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._may_overtake = bool(unordered) or self._stamper is not None  # work may pass a stamp

    def stamp(self) -> Any:
        event = cl.enqueue_marker(self._queue)  # NVIDIA gives a barrier's event no times
        if self._stamper is not None:
            # Nor have any of this queue's, so a tiny command on another queue takes the time.
            self._queue.flush()
            event = cl.enqueue_fill_buffer(self._stamper, self._word, _ZERO, 0, len(_ZERO), [event])
            self._stamper.flush()
        if self._may_overtake:
            cl.enqueue_barrier(self._queue, wait_for=[event])
        self._queue.flush()
        return event

    def reached(self, stamp: Any) -> bool:
        return bool(stamp.command_execution_status <= cl.command_execution_status.COMPLETE)

    def wait(self, stamp: Any) -> None:
        stamp.wait()

    def between(self, first: Any, second: Any) -> int:
        return int(second.profile.end - first.profile.end)
