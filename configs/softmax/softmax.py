"""A Triton softmax beside PyTorch's. Needs torch and triton."""

import numpy as np
import torch
import triton
import triton.language as tl

import gpubench


@gpubench.op(shapes=lambda rows, cols: {"x": (rows, cols), "out": (rows, cols)})
def softmax(x):
    """the softmax of each row"""
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@softmax.on("cuda", name="torch", arrays="torch")
def _(x):
    return torch.softmax(x, dim=1)


@triton.jit
def row_softmax(x, out, cols, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + lanes
    row = tl.load(x + at, mask=lanes < cols, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + at, powers / tl.sum(powers), mask=lanes < cols)


@softmax.on("cuda", name="triton", arrays="torch", params={"warps": [4, 8]})
def _(x, out, *, warps):
    rows, cols = x.shape
    row_softmax[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), num_warps=warps)
