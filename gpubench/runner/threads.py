"""Several things at once, all of which end when one fails or the caller is interrupted."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Stopped(Exception):
    """The run is ending; what was under way leaves no row."""


def map_at_once(
    work: Callable[[Item, threading.Event], Outcome],
    items: Sequence[Item],
    outer_stop: threading.Event | None = None,
) -> list[Outcome]:
    """`work` on each item in a thread of its own. It must end soon after its event is set.

    A signal is handled in the calling thread, which only waits: it cannot cut short the
    writing of a row or the closing of a worker.
    """
    stop = threading.Event()
    with ThreadPoolExecutor(max(len(items), 1)) as pool:
        try:
            futures = [pool.submit(work, item, stop) for item in items]
            pending = set(futures)
            while pending:
                done, pending = wait(pending, timeout=0.05, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if outer_stop and outer_stop.is_set():
                    raise Stopped
        finally:
            stop.set()
    return [future.result() for future in futures]
