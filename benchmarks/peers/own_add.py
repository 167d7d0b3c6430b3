"""An add as a user would write it, in four ways."""

import cupy
import torch
import triton
import triton.language as tl

import gpubench


@gpubench.op
def add(x, y):
    return x + y


@triton.jit
def add_blocks(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


@add.on("cuda", name="Triton", arrays="torch")
def _(x, y, out):
    add_blocks[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)


add.on("cuda", name="CuPy")(lambda x, y, out: cupy.add(x, y, out=out))
add.on("cuda", name="PyTorch", arrays="torch")(torch.add)
add.kernel("cuda", "own_add.cu", name="CUDA C")
