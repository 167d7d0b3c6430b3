"""The op that configs/ci.yaml guards. Put your own in its place."""

import numpy as np

import gpubench


@gpubench.op(flops=lambda n: 3 * n)
def softsign(x):
    """x / (1 + |x|)"""
    return x / (1 + np.abs(x))


@softsign.on("cpu")
def softsign_in_place(x, out):
    np.abs(x, out=out)
    out += 1
    np.divide(x, out, out=out)
