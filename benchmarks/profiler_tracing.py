"""`gpubench profile` on PyOpenCL and wgpu programs: its times beside `gpubench run`, and its cost.

    python benchmarks/profiler_tracing.py [opencl] [webgpu] [--turns N]

Uses the device that `gpubench run` picks. Prints each figure with its target, and exits 1 if one
is missed. Every figure is the best of several turns, so that other work disturbs it less.
"""

import argparse
import csv
import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import gpubench  # noqa: E402

# The targets are hardest a little over 100 µs. On an H100 that is 2^18 elements for wgpu, and 2^21
# for OpenCL. On a CPU the smaller size is one group, as the time of two depends on whether they
# happen to get a thread each.
SIZES = {"gpu": (2**18, 2**21, 2**23), "cpu": (2**8, 2**12)}
BLOCKS, LAUNCHES = 8, 100
OPENCL = """
kernel void settle(global const float *x, global float *out, ulong n) {
    size_t i = get_global_id(0);
    if (i >= n) return;
    float a = 0, b = x[i];
    for (int step = 0; step < 2048; step++) a = a * 0.5f + b;
    out[i] = a;
}"""
WGSL = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<uniform> n: u32;
@compute @workgroup_size(256) fn settle(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= n { return; }
    var a = 0.0;
    let b = x[id.x];
    for (var step = 0; step < 2048; step++) { a = a * 0.5 + b; }
    out[id.x] = a;
}"""


@gpubench.op
def settle(x):
    """Bound by arithmetic, so that the cold cache of `gpubench run` makes no difference."""
    return 2 * x


settle.kernel("opencl", source=OPENCL)
settle.kernel("webgpu", source=WGSL)


def opencl_program(data, name, _api):
    import pyopencl as cl

    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    context = cl.Context([next(device for device in devices if device.name.strip() == name)])
    queue, kernel = cl.CommandQueue(context), cl.Program(context, OPENCL).build().settle
    x = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
    out, result = cl.Buffer(context, cl.mem_flags.READ_WRITE, data.nbytes), np.empty_like(data)

    def read():
        cl.enqueue_copy(queue, result, out)
        return result

    count = np.uint64(data.size)
    return lambda: kernel(queue, data.shape, (256,), x, out, count), queue.finish, read


def webgpu_program(data, name, api):
    """A submission for each dispatch, which is the costliest way to trace."""
    import wgpu

    device = next(
        adapter
        for adapter in wgpu.gpu.enumerate_adapters_sync()
        if adapter.info["device"] == name and adapter.info["backend_type"].lower().startswith(api)
    ).request_device_sync()
    module = device.create_shader_module(code=WGSL)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    buffers = [
        device.create_buffer_with_data(data=data, usage="STORAGE"),
        device.create_buffer(size=data.nbytes, usage="STORAGE|COPY_SRC"),
        device.create_buffer_with_data(data=np.array([data.size], np.uint32), usage="UNIFORM"),
    ]
    entries = [{"binding": at, "resource": {"buffer": each}} for at, each in enumerate(buffers)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def launch():
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(data.size // 256)
        work.end()
        device.queue.submit([encoder.finish()])

    queue = device.queue
    return launch, queue.on_submitted_work_done_sync, lambda: queue.read_buffer(buffers[1])


def loop(backend, size, name, api):
    """Prints the seconds of a launch in the fastest block, and a digest of the result."""
    data = np.random.default_rng(0).random(int(size), np.float32)
    program = opencl_program if backend == "opencl" else webgpu_program
    launch, wait, read = program(data, name, api)
    blocks = []
    for _ in range(BLOCKS):
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            launch()
        wait()
        blocks.append((time.perf_counter() - start) / LAUNCHES)
    print(min(blocks), hashlib.sha256(read()).hexdigest())


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.split()


def with_row(path, command, *arguments):
    """A command's words, and the kernel's row in the profile that it wrote."""
    words = python("-m", "gpubench", command, "--force", "-o", path, *arguments)
    with path.open(encoding="utf-8", newline="") as file:
        return words, next(row for row in csv.DictReader(file) if row["op"] == "settle")


def run(path, backend, size):
    options = ["--op", f"{__file__}:settle", "--backend", backend, "--size", size]
    return with_row(path, "run", *options)[1]


def checks(path, backend, size, device, turns):
    program = [__file__, "loop", backend, size, device["device"], device["api"]]
    by_run, alone, profiled, rows = [], [], [], []
    for _ in range(turns):
        by_run.append(float(run(path, backend, size)["time_s"]))
        alone.append(python(*program))
        words, row = with_row(path, "profile", *program)
        profiled.append(words)
        rows.append(row)
    calls, digests = {int(row["samples"]) for row in rows}, {each[1] for each in alone + profiled}
    yield "calls recorded", "/".join(map(str, calls)), "all", calls == {BLOCKS * LAUNCHES}
    yield "different results", len(digests) - 1, "0", len(digests) == 1
    run_s, traced_s = min(by_run), min(float(row["time_s"]) for row in rows)
    yield "time against gpubench run", *change(run_s, traced_s, 0.1, applies=run_s > 100e-6)
    alone_s, loop_s = (min(float(words[0]) for words in side) for side in (alone, profiled))
    is_gpu_bound = alone_s < 1.1 * traced_s
    figure, target, holds = change(alone_s, loop_s, 0.05, applies=is_gpu_bound)
    what = f"time added to a {'GPU' if is_gpu_bound else 'host'}-bound loop"
    yield what, figure, target, holds or loop_s < alone_s


def change(before_s, after_s, limit, applies):
    ratio = after_s / before_s - 1
    figure = f"{before_s * 1e6:,.0f} -> {after_s * 1e6:,.0f} us, {ratio:+.1%}"
    return figure, f"{limit:.0%}" if applies else "", abs(ratio) < limit or not applies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["opencl", "webgpu"])
    parser.add_argument("--turns", type=int, default=5)
    flags = parser.parse_args()
    held = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.csv")
        for backend in flags.backends:
            device = run(path, backend, 256)
            for size in SIZES[device["device_type"]]:
                print(f"{backend} on {device['device']}, {size:,} elements", flush=True)
                for what, figure, target, holds in checks(path, backend, size, device, flags.turns):
                    verdict = ("holds" if holds else "MISSED") if target else ""
                    print(f"  {what:<32} {figure:>30} {target:>4}  {verdict}".rstrip(), flush=True)
                    held &= holds
    sys.exit(not held)


if __name__ == "__main__":
    if sys.argv[1:2] == ["loop"]:
        loop(*sys.argv[2:])
    else:
        main()
