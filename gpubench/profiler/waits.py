"""Waits for all the work a program has queued, for regions that were given no queue.

Neither OpenCL nor WebGPU can wait for a whole device or list its queues, so a queue is noted
when it is made or first used.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpubench.profiler import cuda

Wait = Callable[[], None]

_waits: list[weakref.ref[Wait]] = []  # each queue keeps its own wait alive


def watch_opencl(pyopencl: Any) -> None:
    from gpubench.profiler.opencl import retained

    def wait_for(queue: Any) -> Wait:
        return functools.partial(retained(queue).finish)

    native = pyopencl._cl
    for name, enqueue in tuple(vars(native).items()):
        if name.lstrip("_").startswith("enqueue_"):
            setattr(native, name, _noting(enqueue, pyopencl.CommandQueue, wait_for))
            if getattr(pyopencl, name, None) is enqueue:
                setattr(pyopencl, name, getattr(native, name))


def watch_webgpu(wgpu: Any) -> None:
    # The class that submits comes later, with the adapter; its base is there already.
    wgpu.GPUQueue.__init__ = _noting(wgpu.GPUQueue.__init__, wgpu.GPUQueue, webgpu_wait)


def webgpu_wait(queue: Any) -> Wait:
    # The public on_submitted_work_done_sync sleeps between polls, which would count as work.
    return lambda: queue._device._poll_wait()


def _noting(
    function: Callable[..., Any], queue_type: type, wait_for: Callable[[Any], Wait]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        queue: Any = args[0] if args else kwargs.get("queue")
        if isinstance(queue, queue_type) and not hasattr(queue, "_gpubench_wait"):
            wait = vars(queue)["_gpubench_wait"] = wait_for(queue)
            _waits.append(weakref.ref(wait, _forget))
        return result

    return call


def _forget(reference: weakref.ref[Wait]) -> None:
    with suppress(ValueError):
        _waits.remove(reference)


def forget_all() -> None:
    """A forked process has none of its parent's driver threads, and would wait forever."""
    _waits.clear()


def wait_for_all() -> None:
    cuda.synchronize()
    for reference in tuple(_waits):
        if wait := reference():
            wait()
