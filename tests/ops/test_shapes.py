"""Matmul and transpose at random shapes.

A CPU device takes a second to compile a kernel, and minutes over shapes at which a GPU's tiles are
chosen. So it runs a few given tiles at many small shapes, and a GPU runs what it chooses itself.
"""

import random
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gpubench.backends import open_device
from gpubench.model import Status
from gpubench.ops.builtin import OPS
from gpubench.ops.builtin.matmul import tensor, tiled
from gpubench.ops.builtin.matmul.plan import Product, Variant, cut
from gpubench.ops.builtin.transpose import tiling
from gpubench.ops.problem import Problem
from tests.ops.gpu_plans import run

seeded = settings(
    derandomize=True, max_examples=12, deadline=None, database=None, phases=[Phase.generate]
)
opened = cache(open_device)


def odd(least, most):
    return st.integers(least // 2, most // 2).map(lambda half: 2 * half + 1)


def quads(least, most):
    return st.integers(least // 4, most // 4).map(lambda count: 4 * count)


def tiles_of(*sides):
    return lambda product: tiled.variant(product, tiled.Tile(*sides))


def thin_of(m, n, lanes):
    defines = {"A_IS_LARGE": m >= n, "LANES": lanes, "UNROLL": 2}
    return lambda _: Variant("thin", m, n, 2 * lanes, 32, defines)


# Each has shapes that all compile to one kernel.
PRODUCTS = {
    "unaligned": (tiles_of(32, 32, 8, 4, 4), (odd(33, 99), odd(33, 99), odd(1, 99)), False, False),
    "aligned": (tiles_of(32, 32, 8, 4, 4), (quads(32, 99),) * 2 + (quads(4, 99),), True, True),
    "short": (tiles_of(32, 32, 8, 4, 4), (odd(1, 31), odd(1, 31), odd(1, 99)), False, False),
    "tall": (thin_of(8, 4, 8), (st.integers(1, 99), st.integers(1, 4), odd(1, 299)), False, False),
    "wide": (thin_of(2, 32, 4), (st.integers(1, 2), st.integers(1, 99), odd(1, 299)), True, False),
}


@pytest.mark.backends("opencl", "webgpu")
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_product_is_correct_however_its_tiles_are_split(device, kind):
    backend = opened(device)
    variant_of, sides, trans_a, trans_b = PRODUCTS[kind]

    @seeded
    @given(st.tuples(*sides), st.floats(0, 1), st.integers(1, 20), st.sampled_from([0.0, 0.5]))
    def check(shape, share_whole, slices, beta):
        params = {"alpha": -2.0, "beta": beta, "trans_a": trans_a, "trans_b": trans_b}
        product = Product(*shape, not trans_a, trans_b, "float32", backend.limits)
        variant = variant_of(product)
        plan = cut(product, variant, int(share_whole * variant.tiles(product)), slices)
        problem = Problem(OPS["matmul"], shape, "float32", params)
        assert not run(backend, backend.limits, problem, lambda: plan.launches("a", "b", -2, beta))

    check()


@pytest.mark.backends("opencl", "webgpu")
@pytest.mark.parametrize("tile", [tiling.Tile(16, 11, 8, 32), tiling.Tile(13, 8, 1, 32)], ids=str)
def test_a_transpose_is_correct_with_tiles_of_any_shape(device, tile):
    backend = opened(device)

    @seeded
    @given(st.tuples(st.integers(1, 150), st.integers(1, 50)))
    def check(shape):
        problem = Problem(OPS["transpose"], shape, "float32", {})
        launch = tiling.launch_of(tile, *shape, 4, backend.limits)
        assert not run(backend, backend.limits, problem, lambda: launch)

    check()


@pytest.mark.backends("opencl")
def test_a_transpose_is_correct_in_groups_narrower_than_the_usual_tile(device):
    backend = opened(device)
    limits = replace(backend.limits, is_cpu=False, max_group=24)
    assert not run(backend, limits, Problem(OPS["transpose"], (37, 50), "float32", {}))


def log_uniform(rng, low, high):
    return round(low * (high / low) ** rng.random())


def any_form(rng):
    form = {name: rng.random() < 0.5 for name in ("trans_a", "trans_b")}
    return form | {"layout": rng.choice(["row", "column"]), "beta": rng.choice([0.0, 0.5])}


@pytest.fixture
def gpu(checker):
    if checker.device.device_type != "gpu":
        pytest.skip("a CPU device chooses other tiles")
    return checker


@pytest.mark.backends("cuda", "opencl", "webgpu")
@pytest.mark.parametrize("seed", range(8))
def test_a_gpu_multiplies_any_shape(gpu, seed):
    rng = random.Random(seed)
    sides = [log_uniform(rng, 1, 1000), log_uniform(rng, 100, 3000), log_uniform(rng, 100, 3000)]
    shape = tuple(sides[seed % 3 :] + sides[: seed % 3])
    result = gpu.run("matmul", shape, "float32", "kernel", **any_form(rng))
    assert result.status is Status.OK, (shape, result.reason)


@pytest.mark.backends("cuda", "opencl", "webgpu")
@pytest.mark.parametrize("short_side", [3, 45, 77, 150, 333])
def test_a_gpu_transposes_any_shape(gpu, short_side):
    long_side = (1 << 20) // short_side + random.Random(short_side).randrange(1, 999) | 1
    dtype = "float32" if gpu.device.backend == "webgpu" or short_side > 50 else "float16"
    for shape in ((short_side, long_side), (long_side, short_side)):
        result = gpu.run("transpose", shape, dtype, "kernel")
        assert result.status is Status.OK, (shape, result.reason)


@pytest.mark.backends("cuda", "opencl")
@pytest.mark.parametrize(
    "shape", [(5, 7, 3), (301, 203, 1001), (1400, 1403, 520), (2048, 2048, 1024)], ids=str
)
@pytest.mark.parametrize("form", range(4))
def test_tensor_cores_multiply_any_shape_and_form(gpu, shape, form):
    params = {"trans_a": form >= 2, "trans_b": form % 2 == 1, "beta": 0.5 * (form == 1)}
    dtype = tensor.DTYPES[(form + shape[0]) % 2]
    result = gpu.run("matmul", shape, dtype, "kernel", **params)
    assert result.status is Status.OK, result.reason
    has_them = opened(gpu.device).limits.compute_capability >= 80
    assert ("tensor-core" if has_them else "portable") in result.note


@pytest.mark.backends("opencl")
@pytest.mark.parametrize("tile", tensor.TILES[1:], ids=lambda tile: f"{tile.m}x{tile.n}")
@pytest.mark.parametrize("n", [296, 299])
@pytest.mark.parametrize("is_split", [False, True])
def test_tensor_cores_write_whole_and_split_tiles_up_to_the_edges(device, tile, n, is_split):
    backend = opened(device)
    product = Product(271, n, 200, True, False, "bfloat16", backend.limits)
    if not tensor.can_run(product):
        pytest.skip("this device has no tensor cores")
    variant = tensor.variant(product, tile)
    problem = Problem(OPS["matmul"], (271, n, 200), "bfloat16", {"alpha": -2.0, "beta": 0.5})
    plan = cut(product, variant, 2, 3 if is_split else 1)
    launches = tensor.launches(plan, "a", "b", -2, 0.5)
    assert not run(backend, backend.limits, problem, lambda: launches)
