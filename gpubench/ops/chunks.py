"""Host work on large arrays, in pieces that fit a cache, on all cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

CHUNK = 1 << 18  # elements; NumPy drops the GIL for long enough at this size


def chunks(count: int, step: int = CHUNK) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def in_parallel(work: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    # The threads end with the call, so none is about while a case is timed.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        return list(pool.map(work, items))
