"""Keeps a GPU at its top clock, which a driver lowers while the host prepares the next case.

On an H100 under Vulkan it sinks from 1,980 to 345 MHz within seconds, and short batches do not
raise it again. A fixed chain of arithmetic shows the clock on any GPU, with no vendor's library.
"""

import time
from collections.abc import Callable

_PLATEAU_S = 0.1
_MOST_SPINNING_S = 2.0
_SAME = 1.02
_LAGGING = 1.10


class Pacer:
    """`glance` gives the seconds of one launch of that chain, and `spin` of a long batch."""

    def __init__(
        self,
        glance: Callable[[], float],
        spin: Callable[[], float],
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._glance, self._spin, self._now = glance, spin, now
        self._best = self._goal = self._warm_up()

    def catch_up(self) -> None:
        if self._pace() <= _SAME * self._goal:
            return
        start = self._now()
        while self._now() - start < _MOST_SPINNING_S:
            self._spin()
            if (pace := self._pace()) <= _SAME * self._goal:
                return
        self._goal = pace  # a hot device gets no faster for being kept busy

    def lagging(self) -> bool:
        return self._pace() > _LAGGING * self._best

    def _pace(self) -> float:
        pace = self._glance()
        if pace > _SAME * self._goal:  # another process may have cut in
            pace = min(pace, self._glance())
        if pace < self._goal / _SAME:
            self._best, self._goal = min(self._best, pace), pace
        return pace

    def _warm_up(self) -> float:
        """Spin until the time stops falling."""
        start = improved = self._now()
        best = self._spin()
        while self._now() - improved < _PLATEAU_S and self._now() - start < _MOST_SPINNING_S:
            if (pace := self._spin()) < best / _SAME:
                best, improved = pace, self._now()
        return min(self._glance(), self._glance())
