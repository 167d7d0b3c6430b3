"""When to stop warming up, and when to stop sampling."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from gpubench.backends.base import Reading

FEWEST_SAMPLES = 3  # even past the budget
MOST_SAMPLES = 200
_STEADY_SAMPLES = 10
_STEADY_ERROR = 0.004  # of the median, relative
_NOISY_SPREAD = 0.10
_NOISY_ERROR = 0.02
_WINDOW = 3
_STILL_FALLING = 0.99
_MOST_DROPPED = 5
_SHORTEST_LAUNCH_S = 1e-7  # no device starts and ends a kernel in less


class ImpossibleClock(Exception):
    """Most of the device clock's samples cannot be true."""


@dataclass(frozen=True)
class Samples:
    seconds: tuple[float, ...]
    dropped: int
    elapsed_s: float

    @property
    def median(self) -> float:
        return median(self.seconds)

    @property
    def noise(self) -> float:
        return _spread(self.seconds)

    @property
    def noisy(self) -> bool:
        return self.noise > _NOISY_SPREAD or _error_of_median(self.seconds) > _NOISY_ERROR


def seconds_each(reading: Reading, count: int) -> float | None:
    """One operation's time; None for a device time that is too short, or longer than the host's."""
    if reading.device_s is None:
        return reading.host_s / count
    possible = count * _SHORTEST_LAUNCH_S <= reading.device_s <= reading.host_s * 1.02 + 2e-6
    return reading.device_s / count if possible else None


def sample(
    take: Callable[[], float | None], budget_s: float, now: Callable[[], float] = time.perf_counter
) -> Samples:
    """Warm up until times stop falling, then sample until the median is steady."""
    start = now()
    dropped = kept = 0

    def next_sample() -> float:
        nonlocal dropped, kept
        while (seconds := take()) is None:
            dropped += 1
            if dropped >= _MOST_DROPPED and dropped > kept:
                raise ImpossibleClock
        kept += 1
        return seconds

    warming = [next_sample()]
    while now() - start < budget_s / 2 and not _levelled(warming):
        warming.append(next_sample())
    seconds: list[float] = []
    while len(seconds) < FEWEST_SAMPLES or (
        len(seconds) < MOST_SAMPLES and now() - start < budget_s and not _steady(seconds)
    ):
        seconds.append(next_sample())
    return Samples(tuple(seconds), dropped, now() - start)


def _levelled(seconds: Sequence[float]) -> bool:
    if len(seconds) < 2 * _WINDOW:
        return False
    return median(seconds[-_WINDOW:]) >= _STILL_FALLING * median(seconds[-2 * _WINDOW : -_WINDOW])


def _steady(seconds: Sequence[float]) -> bool:
    return len(seconds) >= _STEADY_SAMPLES and _error_of_median(seconds) <= _STEADY_ERROR


def _spread(seconds: Sequence[float]) -> float:
    """1.4826·MAD / median: the relative standard deviation, unmoved by a few strays."""
    middle = median(seconds)
    return 1.4826 * median(abs(value - middle) for value in seconds) / middle


def _error_of_median(seconds: Sequence[float]) -> float:
    return 1.2533 * _spread(seconds) / math.sqrt(len(seconds))
