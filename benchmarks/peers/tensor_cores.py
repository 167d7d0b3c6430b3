"""Our tensor-core kernel against cuBLAS, and the 8-bit library products against PyTorch."""

from contextlib import ExitStack
from statistics import median

from benchmarks.peers.rig import NAMES, interleaved, ratio_line
from gpubench.ops.builtin import OPS
from gpubench.ops.builtin.matmul.cublas import gemm
from gpubench.ops.problem import Problem

KERNEL_TARGETS = {"cuda": 0.65, "opencl": 0.50}
REST_S = 0.25  # these run into the power limit, so each turn starts from an idle card


def kernels(rig):
    rig.cuda()
    for dtype in ("float16", "bfloat16"):
        problem = Problem(OPS["matmul"], (4096,) * 3, dtype, {})
        inputs = problem.draw(rig.data)
        with ExitStack() as stack:
            rings = rig.rings(stack, problem, inputs, KERNEL_TARGETS)
            contenders = rig.ours(rings, inputs) | {"cuBLAS": rig.peer(rings["cuda"], gemm, "cupy")}
            rates = rates_of(problem, contenders)
        peers = {"cuBLAS": rates.pop("cuBLAS")}
        for backend, rate in rates.items():
            work = f"matmul {dtype} 4096, kernel, {NAMES[backend]}"
            yield ratio_line(work, rate, peers, KERNEL_TARGETS[backend], "TFLOP/s")


def eight_bits(rig):
    rig.cuda()
    for dtype, unit in (("float8_e4m3fn", "TFLOP/s"), ("int8", "TOP/s")):
        problem = Problem(OPS["matmul"], (8192,) * 3, dtype, {"trans_b": True})
        inputs = problem.draw(rig.data)
        with ExitStack() as stack:
            rings = rig.rings(stack, problem, inputs, ["cuda"])
            contenders = rig.ours(rings, inputs, "library")
            if rig.torch:
                name, function = torch_peer(rig.torch, dtype)
                contenders[name] = rig.peer(rings["cuda"], function, "torch")
            # Even after a rest, the power limit slows many of these turns by a tenth.
            rates = rates_of(problem, contenders, choose=min)
        yield ratio_line(f"matmul {dtype} 8192 trans_b, CUDA", rates.pop("cuda"), rates, 0.96, unit)


def torch_peer(torch, dtype):
    if dtype == "int8":
        return "torch._int_mm", lambda a, b, c: torch._int_mm(a, b.T, out=c)
    one = torch.ones((), device="cuda")
    return "torch._scaled_mm", lambda a, b, c: torch._scaled_mm(
        a, b.T, one, one, out_dtype=c.dtype, out=c
    )


def rates_of(problem, contenders, choose=median):
    seconds = interleaved(contenders, REST_S, choose)
    return {who: problem.flops / s / 1e12 for who, s in seconds.items()}
