"""A case's arrays on the device, in as many sets as keep the cache cold."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpubench.backends.base import POISON, Array, Backend, Limits, Span, padded
from gpubench.ops.chunks import chunks
from gpubench.ops.problem import Arrays, Operand, Problem

_GPU_RING_BYTES = 256 << 20  # four times a cache whose size the API may not tell
_CPU_RING_BYTES = 512 << 20  # at most, since it is host memory
_TILE_BYTES = 16 << 20  # of a device-side copy that fills a slab
_WINDOW_BYTES = 32 << 20  # of the host memory that transfers go through


@dataclass(frozen=True)
class RingSize:
    sets: int = 1
    evict_bytes: int = 0  # overwritten before each batch, for a ring too short to clear the cache
    resident: bool = False  # the data may well be served from the cache


def size_ring(problem: Problem, limits: Limits, room_bytes: int) -> RingSize:
    """`room_bytes` is the memory that more sets may take."""
    if "cache" not in problem.settings:
        return RingSize()
    strides = [padded(operand.nbytes, limits.alignment) for operand in problem.operands]
    one_set = sum(strides)
    cache = limits.cache_bytes or _GPU_RING_BYTES // 4
    if problem.settings["cache"] == "warm":
        return RingSize(resident=one_set < 2 * cache)
    cover = min(4 * cache, _CPU_RING_BYTES) if limits.is_cpu else max(4 * cache, _GPU_RING_BYTES)
    wanted = -(-cover // one_set)
    fitting = max(1, min(limits.max_buffer_bytes // max(strides), room_bytes // one_set))
    sets = min(wanted, fitting, 1024 if limits.is_cpu else 256)
    if (
        sets < wanted
        and not limits.is_cpu
        and cover <= min(room_bytes / 2, limits.max_buffer_bytes)
    ):
        return RingSize(min(sets, limits.batch_calls), evict_bytes=cover)
    return RingSize(sets, resident=sets * one_set < 2 * cache)


class Porter:
    """Moves arrays between host and device, through memory that lasts as long as the worker."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def upload(self, span: Span, array: Array) -> None:
        raw = _bytes_of(array)
        for part in chunks(span.nbytes, _WINDOW_BYTES):
            window = self._window[: part.stop - part.start]
            window[:] = raw[part]
            self.backend.upload(span.part(part.start, window.size), window, pinned=True)

    def download(self, span: Span, operand: Operand) -> Array:
        raw = np.empty(span.nbytes, np.uint8)
        for part in chunks(span.nbytes, _WINDOW_BYTES):
            raw[part] = self._fetch(span, part)
        return raw.view(operand.dtype).reshape(operand.shape)

    def holds(self, span: Span, array: Array) -> bool:
        raw = _bytes_of(array)
        parts = chunks(span.nbytes, _WINDOW_BYTES)
        return all(same_bytes(self._fetch(span, part), raw[part]) for part in parts)

    def poison(self, span: Span) -> None:
        self.repeat(span, self._poison)

    def repeat(self, span: Span, tile: Span) -> None:
        for part in chunks(span.nbytes, tile.nbytes):
            nbytes = part.stop - part.start
            self.backend.copy(span.part(part.start, nbytes), tile.part(0, nbytes))

    def _fetch(self, span: Span, part: slice) -> Array:
        window = self._window[: part.stop - part.start]
        self.backend.download(span.part(part.start, window.size), window, pinned=True)
        return window

    @cached_property
    def _window(self) -> Array:
        return self.backend.host_bytes(_WINDOW_BYTES, pinned=True)

    @cached_property
    def _poison(self) -> Span:
        span = self.backend.alloc(_TILE_BYTES)
        self.upload(span, np.full(_TILE_BYTES, POISON, np.uint8))
        return span


class Ring:
    """Each array has one slab, cut into sets.

    One buffer an array also makes WebGPU finish each dispatch before it starts the next.
    """

    def __init__(
        self, porter: Porter, stack: ExitStack, problem: Problem, inputs: Arrays, size: RingSize
    ) -> None:
        self.porter, self.problem, self.size = porter, problem, size
        self._backend, self._stack = porter.backend, stack
        self._slabs = {
            operand.name: self.alloc(self._stride(operand) * size.sets)
            for operand in problem.operands
        }
        self._originals: dict[str, Span] = {}
        self._evictor = self.alloc(size.evict_bytes) if size.evict_bytes else None
        self.load(inputs)

    def alloc(self, nbytes: int) -> Span:
        span = self._backend.alloc(nbytes)
        self._stack.callback(self._backend.free, span)
        return span

    def span(self, operand: Operand, index: int) -> Span:
        return self._slabs[operand.name].part(index * self._stride(operand), operand.nbytes)

    def load(self, inputs: Arrays) -> None:
        for operand in self.problem.inputs:
            self._load(operand, inputs[operand.name])
        self._backend.wait()

    def restore(self) -> None:
        """Put back the inputs that the op updates in place."""
        for operand in self.problem.outputs:
            if operand.read:
                self.porter.repeat(self._slabs[operand.name], self._originals[operand.name])

    def poison(self) -> None:
        for operand in self.problem.outputs:
            if not operand.read:
                self.porter.poison(self._slabs[operand.name])

    def evict(self) -> None:
        if self._evictor:
            self._backend.clear(self._evictor)

    def _stride(self, operand: Operand) -> int:
        return padded(operand.nbytes, self._backend.limits.alignment)

    def _load(self, operand: Operand, array: Array) -> None:
        stride, slab = self._stride(operand), self._slabs[operand.name]
        if self.size.sets == 1 and not operand.written:
            # A kernel that reads past the end finds poison there, not zeros.
            self.porter.poison(slab.part(stride - 256, 256))
            self.porter.upload(self.span(operand, 0), array)
            return
        tile = np.full((min(self.size.sets, -(-_TILE_BYTES // stride)), stride), POISON, np.uint8)
        tile[:, : operand.nbytes] = _bytes_of(array)
        if operand.name not in self._originals:
            self._originals[operand.name] = self.alloc(tile.nbytes)
        self.porter.upload(self._originals[operand.name], tile)
        self.porter.repeat(slab, self._originals[operand.name])


def same_bytes(first: Array, second: Array) -> bool:
    first, second = _bytes_of(first), _bytes_of(second)
    if first.size % 8 == second.size % 8 == 0:
        first, second = first.view(np.uint64), second.view(np.uint64)
    return np.array_equal(first, second)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
