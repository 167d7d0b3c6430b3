"""Which matmul kernels run for a shape on a device, with what tiles."""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from gpubench.backends.base import Limits
from gpubench.errors import Unsupported
from gpubench.model import Scalar
from gpubench.ops.impls import Launch, Scratch

# Kernels index with 32 bits, and this leaves room for grids that round up.
MAX_ELEMENTS = 2**31
# Mesa ends a loop after 65,535 iterations; this many elements of k are 32,768 steps at most.
MAX_SPAN = 2**18
# A shorter slice costs more in `combine` than it gains.
MIN_SPAN = 256
# WebGPU does not tell. Too high a guess costs a small GPU little; too low a one idles a large GPU.
ASSUMED_COMPUTE_UNITS = 128


@dataclass(frozen=True)
class Tile:
    """A group's m x n results, its step along k, and one thread's rows x columns results."""

    m: int
    n: int
    k: int
    rows: int
    columns: int

    @property
    def threads(self) -> int:
        return (self.m // self.rows) * (self.n // self.columns)

    def count(self, m: int, n: int) -> int:
        return _ceil_div(m, self.m) * _ceil_div(n, self.n)

    def fits(self, limits: Limits, real_bytes: int) -> bool:
        shared = 2 * self.k * (self.m + 4 + self.n + 4) * real_bytes
        return self.threads <= limits.max_group and shared <= limits.shared_bytes


GPU_TILES = (
    Tile(128, 128, 16, 8, 8),
    Tile(128, 128, 8, 8, 8),
    Tile(64, 64, 8, 8, 4),
    Tile(32, 32, 8, 4, 4),
)
CPU_TILES = (Tile(64, 64, 8, 8, 8), Tile(32, 32, 8, 4, 4))


@dataclass(frozen=True)
class _Grid:
    """The launch that multiplies, less its arrays."""

    entry: str
    groups: int
    slices: int
    slicing: int  # the kernel's argument after k
    defines: dict[str, Scalar]


def launches(
    m: int,
    n: int,
    k: int,
    *,
    dtype: str,
    limits: Limits,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    layout: str,
) -> list[Launch]:
    """The launches that compute C = alpha * op(A) * op(B) + beta * C on arrays a, b and c."""
    largest = max(m * k, k * n, m * n)
    if largest > MAX_ELEMENTS:
        raise Unsupported(
            f"The matmul kernel takes up to {MAX_ELEMENTS:,} (2^31) elements a matrix, "
            f"and this one has {largest:,}. Try a smaller size, or the library impl."
        )
    operands = ("a", "b")
    if layout == "column":  # a column-major C is the row-major product of B's and A's transposes
        operands, m, n, trans_a, trans_b = ("b", "a"), n, m, trans_b, trans_a
    real = np.float64 if dtype == "float64" else np.float32
    real_bytes = np.dtype(real).itemsize

    threads = min(256, limits.max_group)
    if tile := _choose_tile(m, n, limits, real_bytes):
        aligned = all(side % 4 == 0 for side in (m if trans_a else k, k if trans_b else n, n))
        grid = _tiled_grid(m, n, k, tile, limits, aligned)
    else:
        grid = _thin_grid(m, n, k, threads, limits)

    def multiply(target: str | Scratch, *scales: np.generic) -> Launch:
        defines = {"A_ALONG_K": not trans_a, "B_ALONG_K": trans_b, "SPLIT": grid.slices > 1}
        args = (*operands, target, *map(np.uint32, (m, n, k, grid.slicing)), *scales)
        group = tile.threads if tile else threads
        return Launch(grid.groups, group, grid.entry, args, grid.defines | defines)

    if grid.slices == 1:
        return [multiply("c", real(alpha), real(beta))]
    sums = Scratch("sums", grid.slices * m * n * real_bytes)
    combine = Launch(
        _ceil_div(m * n, threads),
        threads,
        "combine",
        (sums, "c", *map(np.uint32, (m, n, grid.slices)), real(alpha), real(beta)),
        {"THREADS": threads, "SPLIT": False, "A_ALONG_K": False, "B_ALONG_K": False},
    )
    return [multiply(sums, real(1), real(0)), combine]


def _choose_tile(m: int, n: int, limits: Limits, real_bytes: int) -> Tile | None:
    """The largest tile that keeps the device busy, else the smallest; None if C is too thin."""
    tiles = [
        tile
        for tile in (CPU_TILES if limits.is_cpu else GPU_TILES)
        if tile.m <= m and tile.n <= n and tile.fits(limits, real_bytes)
    ]
    busy = (tile for tile in tiles if tile.count(m, n) >= _compute_units(limits))
    return next(busy, tiles[-1] if tiles else None)


def _tiled_grid(m: int, n: int, k: int, tile: Tile, limits: Limits, aligned: bool) -> _Grid:
    tiles = tile.count(m, n)
    wanted = max(1, min(4 * _compute_units(limits) // tiles, k // MIN_SPAN))
    span = min(_ceil_div(k, wanted * tile.k) * tile.k, MAX_SPAN)
    slices = _ceil_div(k, span)
    defines: dict[str, Scalar] = {
        "THREADS": tile.threads,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "QUAD_ALIGNED": aligned,
    }
    return _Grid("tiled", tiles * slices, slices, span, defines)


def _thin_grid(m: int, n: int, k: int, threads: int, limits: Limits) -> _Grid:
    # At the square root of k, the loops of `thin` and `combine` are equally long.
    wanted = min(2048 * _compute_units(limits) // (m * n), isqrt(k)) if k > MIN_SPAN else 1
    slices = max(wanted, _ceil_div(k, 60_000))
    return _Grid("thin", _ceil_div(m * n * slices, threads), slices, slices, {"THREADS": threads})


def _compute_units(limits: Limits) -> int:
    return limits.compute_units or (8 if limits.is_cpu else ASSUMED_COMPUTE_UNITS)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
