"""The tiles of tensor.cl, the kernel for 16-bit products on NVIDIA's tensor cores."""

from dataclasses import dataclass

import numpy as np

from gpubench.ops.builtin.matmul.cost import Candidate, cheapest
from gpubench.ops.builtin.matmul.plan import Plan, Product, Variant
from gpubench.ops.impls import Launch, Scratch
from gpubench.units import ceil_div

DTYPES = ("float16", "bfloat16")
_SINCE = 80  # the compute capability that brought cp.async and bfloat16
_PACK = 8  # elements in the 16 bytes that one copy moves
_PAD_THREADS = 256
_BAND = 8  # the tiles of a wave then form a near square, whose operands stay in the cache
_OVERHEAD, _STEP_LATENCY = 192, 34_000  # as in cost.Candidate; two steps' copies overlap


@dataclass(frozen=True)
class Tile:
    """A group computes m x n results in steps of k, and each warp warp_m x warp_n of them."""

    m: int
    n: int
    k: int
    warp_m: int
    warp_n: int
    stages: int
    parts: int  # a step's copies start in so many parts, between its products
    speed: float = 1.0  # this and the next are as in cost.Candidate
    resident: int = 1

    @property
    def shared_bytes(self) -> int:
        return 2 * self.stages * self.k * (self.m + self.n)


# 64 x 64 results are the most that a warp has registers for. All tiles but the first fit in
# OpenCL's 48 KiB. The speeds are those of an H200 at 4096 x 4096 x 4096.
TILES = (
    Tile(128, 256, 64, 64, 64, stages=3, parts=4, speed=10.3, resident=1),
    Tile(128, 128, 32, 64, 64, stages=3, parts=1, speed=9.5, resident=2),
    Tile(64, 64, 64, 32, 32, stages=3, parts=2, speed=6.6, resident=4),
)


def can_run(product: Product) -> bool:
    return product.dtype in DTYPES and product.limits.compute_capability >= _SINCE


def plan(product: Product) -> Plan:
    room = max(product.limits.shared_bytes, product.limits.dynamic_shared_bytes)
    candidates = (
        Candidate(variant(product, tile), tile.speed, _OVERHEAD, tile.resident, _STEP_LATENCY)
        for tile in TILES
        if tile.shared_bytes <= room
    )
    return cheapest(product, candidates)


def variant(product: Product, tile: Tile) -> Variant:
    defines = {
        "TILE_K": tile.k,
        "WARP_M": tile.warp_m,
        "WARP_N": tile.warp_n,
        "STAGES": tile.stages,
        "PARTS": tile.parts,
        "C_PACKS": product.n % _PACK == 0,
    }
    threads = 32 * (tile.m // tile.warp_m) * (tile.n // tile.warp_n)
    dynamic_bytes = tile.shared_bytes if product.limits.language == "cuda" else 0
    return Variant("tensor", tile.m, tile.n, tile.k, threads, defines, _BAND, dynamic_bytes)


def launches(plan: Plan, a: str, b: str, alpha: float, beta: float) -> list[Launch]:
    """The plan's launches, after one that pads each operand whose lines are not whole packs."""
    product, padding = plan.product, []

    def aligned(name: str, side: int, along_k: bool) -> str | Scratch:
        lines, length = (side, product.k) if along_k else (product.k, side)
        if length % _PACK == 0:
            return name
        packs = lines * ceil_div(length, _PACK)
        copy = Scratch(f"padded_{name}", 16 * packs)
        args = (name, copy, np.uint32(lines), np.uint32(length))
        defines = plan.defines("pad", _PAD_THREADS)
        padding.append(Launch(ceil_div(packs, _PAD_THREADS), _PAD_THREADS, "pad", args, defines))
        return copy

    operands = aligned(a, product.m, product.a_along_k), aligned(b, product.n, product.b_along_k)
    return [*padding, *plan.launches(*operands, alpha, beta)]
