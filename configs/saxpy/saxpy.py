"""One op in CUDA C, OpenCL C, WGSL and NumPy."""

import gpubench


@gpubench.op(flops=lambda n: 2 * n)
def saxpy(x, y, *, a=2.0):
    """a * x + y"""
    return a * x + y


@saxpy.on("cpu")
def _(x, y, out, *, a):
    out[...] = a * x + y


saxpy.kernel("cuda", "saxpy.cu")
saxpy.kernel("opencl", "saxpy.cl")
saxpy.kernel("webgpu", "saxpy.wgsl")
