"""Smooths a signal with OpenCL, with regions around each stage.

gpubench profile --trace trace.json configs/profile_regions.py 20
"""

import sys

import numpy as np
import pyopencl as cl

import gpubench

SOURCE = """
kernel void smooth(global const float *x, global float *out, ulong n) {
    size_t i = get_global_id(0);
    out[i] = (x[(i + n - 1) % n] + x[i] + x[(i + 1) % n]) / 3;
}
"""
COUNT = 2**20

queue = cl.CommandQueue(cl.create_some_context(interactive=False))
smooth = cl.Program(queue.context, SOURCE).build().smooth


@gpubench.region("make signal")
def make_signal():
    return np.random.default_rng(42).random(COUNT, np.float32)


signal = make_signal()
x, out = (cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, signal.nbytes) for _ in range(2))
with gpubench.region("upload", bytes=signal.nbytes, queue=queue):
    cl.enqueue_copy(queue, x, signal)
with gpubench.region("all passes", queue=queue):
    for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 20):
        with gpubench.region("smooth", bytes=2 * signal.nbytes, flops=3 * COUNT, queue=queue):
            smooth(queue, (COUNT,), None, x, out, np.uint64(COUNT))
        x, out = out, x
with gpubench.region("download", bytes=signal.nbytes, queue=queue):
    cl.enqueue_copy(queue, signal, x)
print(f"deviation after smoothing: {signal.std():.3f}")
