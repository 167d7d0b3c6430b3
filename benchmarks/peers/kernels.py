"""Our kernels against PyTorch, CuPy, cuBLAS, CLBlast and clpeak."""

import re
import shutil
import subprocess
from contextlib import ExitStack

from benchmarks.peers import clblast
from benchmarks.peers.rig import NAMES, interleaved, ratio_line
from gpubench.dtypes import storage
from gpubench.ops.builtin import OPS
from gpubench.ops.builtin.matmul.cublas import gemm
from gpubench.ops.problem import Problem

GIB = 1 << 30
ARITHMETIC = ["add", "subtract", "multiply", "scale", "copy", "triad", "sum", "dot"]
LOGICAL = ["logical_and", "logical_or", "logical_xor", "logical_not"]


def torch_peers(torch):
    def logical(function):
        # PyTorch's own result is one byte an element, and it has no uint32 arithmetic.
        return lambda *arrays: function(*(array.view(torch.int32) for array in arrays[:-1]))

    return {name: logical(getattr(torch, name)) for name in LOGICAL} | {
        "add": lambda a, b, out: torch.add(a, b, out=out),
        "subtract": lambda a, b, out: torch.sub(a, b, out=out),
        "multiply": lambda a, b, out: torch.mul(a, b, out=out),
        "scale": lambda a, out: torch.mul(a, 3.0, out=out),
        "copy": lambda a, out: out.copy_(a),
        "triad": lambda a, b, out: torch.add(a, b, alpha=3.0, out=out),
        "sum": lambda a: a.sum(dtype=torch.float32),
        "dot": lambda a, b: torch.dot(a, b),
    }


def cupy_peer(problem):
    if problem.op.name == "sum" and problem.dtype == "float32":
        return lambda a: a.sum()
    return problem.op.impls["cuda", "library"].function


def streaming(rig):
    for dtype, names in (("float32", ARITHMETIC), ("float16", ARITHMETIC), ("uint32", LOGICAL)):
        shape = (GIB // storage(dtype).itemsize,)
        drawn = Problem(OPS[names[0]], shape, dtype, {}).draw(rig.data)  # it has the most inputs
        for name in names:
            problem = Problem(OPS[name], shape, dtype, {})
            inputs = {each: drawn[each] for each in problem.op.inputs}
            with ExitStack() as stack:
                yield from streaming_lines(rig, problem, rig.rings(stack, problem, inputs), inputs)


def streaming_lines(rig, problem, rings, inputs):
    name = problem.op.name
    contenders = rig.ours(rings, inputs)
    if "cuda" in rings:
        contenders["CuPy"] = rig.peer(rings["cuda"], cupy_peer(problem), "cupy")
    if rig.torch:
        contenders["PyTorch"] = rig.peer(rings["cuda"], torch_peers(rig.torch)[name], "torch")
    own_bytes = {"PyTorch": problem.bytes - 3 * GIB // 4} if name in LOGICAL else {}
    rates = {
        who: own_bytes.get(who, problem.bytes) / s / 1e9
        for who, s in interleaved(contenders).items()
    }
    peers = {who: rate for who, rate in rates.items() if who not in rings}
    for backend in rings:
        work = f"{name} {problem.dtype}, 1 GiB, {NAMES[backend]}"
        yield ratio_line(work, rates[backend], peers, 0.99 if backend == "cuda" else 0.97, "GB/s")


def transpose(rig):
    for shape, target in (((16384, 16384), 0.93), ((10000, 12001), 0.75)):
        rates, peers = transpose_rates(rig, shape)
        for backend, rate in rates.items():
            work = f"transpose {shape[0]}×{shape[1]}, {NAMES[backend]}"
            yield ratio_line(work, rate, peers, target, "GB/s")


def transpose_rates(rig, shape):
    """Ours by backend, and the peer's by its name."""
    problem = Problem(OPS["transpose"], shape, "float32", {})
    inputs = problem.draw(rig.data)
    with ExitStack() as stack:
        rings = rig.rings(stack, problem, inputs)
        contenders = rig.ours(rings, inputs)
        if "cuda" in rings:
            contenders["cudaMemcpy"] = rig.peer(
                rings["cuda"],
                lambda a, out: out.data.copy_from_device_async(a.data, a.nbytes),
                "cupy",
            )
        rates = {who: problem.bytes / s / 1e9 for who, s in interleaved(contenders).items()}
    return {backend: rates.pop(backend) for backend in rings}, rates


def matmul(rig):
    if "cuda" in rig.contexts:
        yield from cublas_against_torch(rig)
    forms = [(4096, {}), (1024, {}), (4097, {})]
    forms += [
        (4096, dict.fromkeys(turned, True))
        for turned in (["trans_a"], ["trans_b"], ["trans_a", "trans_b"])
    ]
    for side, params in forms:
        plain = (side, params) == (4096, {})
        targets = {"opencl": 0.85, "webgpu": 0.70} if plain else {"opencl": 0.60, "webgpu": 0.45}
        problem = Problem(OPS["matmul"], (side,) * 3, "float32", params)
        inputs = problem.draw(rig.data)
        with ExitStack() as stack:
            rings = rig.rings(stack, problem, inputs)
            portable = {backend: ring for backend, ring in rings.items() if backend in targets}
            contenders = rig.ours(portable, inputs)
            if "cuda" in rings:
                contenders["cuBLAS"] = rig.peer(rings["cuda"], gemm, "cupy")
            rates = {who: problem.flops / s / 1e12 for who, s in interleaved(contenders).items()}
            peers = {who: rate for who, rate in rates.items() if who not in targets}
            for backend in portable:
                work = f"matmul float32 {' '.join([str(side), *params])}, {NAMES[backend]}"
                yield ratio_line(work, rates[backend], peers, targets[backend], "TFLOP/s")
            if plain and "opencl" in rings:
                yield clblast.line(rig.contexts["opencl"], rings["opencl"])


def cublas_against_torch(rig):
    for dtype in ("float64", "float32", "tf32", "float16", "bfloat16"):
        problem = Problem(OPS["matmul"], (4096,) * 3, dtype, {})
        inputs = problem.draw(rig.data)
        with ExitStack() as stack:
            rings = rig.rings(stack, problem, inputs, ["cuda"])
            contenders = rig.ours(rings, inputs, "library")
            if torch := rig.torch:
                torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
                contenders["PyTorch"] = rig.peer(rings["cuda"], torch_mm(torch), "torch")
            # These run into the power limit, so each turn starts from an idle card.
            seconds = interleaved(contenders, rest_s=0.25)
        rates = {who: problem.flops / s / 1e12 for who, s in seconds.items()}
        target = 0.99 if dtype in ("float64", "float32") else 0.96
        yield ratio_line(f"matmul {dtype} 4096, CUDA", rates.pop("cuda"), rates, target, "TFLOP/s")


def torch_mm(torch):
    return lambda a, b, c: torch.mm(a, b, out=c)


def flops(rig):
    problem = Problem(OPS["peak_flops"], (1 << 24,), "float32", {})
    inputs = problem.draw(rig.data)
    with ExitStack() as stack:
        seconds = interleaved(rig.ours(rig.rings(stack, problem, inputs), inputs))
    reachable = "opencl" in seconds and shutil.which("clpeak")
    peers = clpeak(rig.contexts["opencl"].backend.device.name) if reachable else {}
    for backend, s in seconds.items():
        work = f"peak_flops float32, {NAMES[backend]}"
        yield ratio_line(work, problem.flops / s / 1e12, peers, 0.98, "TFLOP/s")


def clpeak(name):
    """Its best float32 rate on the first device of this name, in TFLOP/s."""
    for platform in range(4):  # its loader may number the platforms differently from ours
        command = ["clpeak", "--compute-sp", "-p", str(platform), "-d", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if name in next((line for line in process.stdout if "Device:" in line), ""):
                rates = re.findall(r"float\d*\s*:\s*([\d.]+)", process.stdout.read())
                return {"clpeak": max(map(float, rates)) / 1000} if rates else {}
            process.kill()
    return {}
