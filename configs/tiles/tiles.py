"""A transpose whose tile size is a compile-time param, and so an axis of the sweep."""

import numpy as np

import gpubench


@gpubench.op(shapes=lambda rows, cols: {"x": (rows, cols), "out": (cols, rows)}, tolerance=0)
def turn(x):
    """a transpose through shared memory"""
    return x.T


def grid(rows, cols, *, TILE):
    return gpubench.Launch(
        groups=(-(-cols // TILE), -(-rows // TILE)),
        group=(TILE, 4),
        args=("x", "out", np.int32(rows), np.int32(cols)),
    )


turn.kernel("cuda", "turn.cu", params={"TILE": [8, 16, 32, 64]}, launch=grid)
turn.kernel("opencl", "turn.cl", params={"TILE": [8, 16, 32, 64]}, launch=grid)
