"""Opens each backend's GPU in this process, and races contenders on gpubench's own timer."""

import importlib
import time
from dataclasses import dataclass
from statistics import median

from gpubench.backends import list_devices
from gpubench.errors import Unsupported
from gpubench.ops.data import DataCache
from gpubench.ops.impls import FunctionImpl
from gpubench.worker.device import DeviceContext
from gpubench.worker.nvml import identify
from gpubench.worker.reference import Reference
from gpubench.worker.ring import Ring, size_ring
from gpubench.worker.timing import Sampling, time_launches

NAMES = {"cuda": "CUDA", "opencl": "OpenCL", "webgpu": "WebGPU"}
BUDGET_S = 0.05


class Absent(Exception):
    """A peer or a backend that is not installed."""


@dataclass
class Line:
    work: str
    measured: str
    target: str = ""
    holds: bool | None = None

    def __str__(self):
        verdict = {True: "yes", False: "**no**", None: "-"}[self.holds]
        return f"| {self.work} | {self.measured} | {self.target} | {verdict} |"


def ratio_line(work, ours, peers, target, unit):
    """`peers` maps names to rates; the fastest one counts."""
    if not peers:
        return Line(work, f"{ours:,.1f} {unit}; its peer is absent", f"{target}×")
    name = max(peers, key=peers.get)
    digits = 0 if peers[name] > 200 else 1
    figures = f"{ours:,.{digits}f} {unit}; {name} {peers[name]:,.{digits}f}"
    ratio = ours / peers[name]
    return Line(work, f"{ratio:.3f}× ({figures})", f"{target}×", bool(ratio >= target))


def installed(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def interleaved(contenders, rest_s=0.0, choose=median):
    """Calls each function that returns seconds five times, in turn. `choose` picks its result."""
    turns = {name: [] for name in contenders}
    for _ in range(5):
        for name, take in contenders.items():
            time.sleep(rest_s)
            turns[name].append(take())
    return {name: choose(seconds) for name, seconds in turns.items()}


class Rig:
    def __init__(self):
        self.contexts, self.data = {}, DataCache()
        self.absent = []
        for backend, name in NAMES.items():
            try:
                gpus = [
                    device for device in identify(list_devices(backend)) if device.kind != "cpu"
                ]
            except Unsupported:
                gpus = []
            if gpus:
                self.contexts[backend] = DeviceContext(
                    min(gpus, key=lambda gpu: gpu.api == "opengl")
                )
                self.contexts[backend].warm_up()
            else:
                self.absent.append(f"{name} on a GPU")
        self.torch = installed("torch") if "cuda" in self.contexts else None
        if self.torch:
            self.contexts["cuda"].backend.import_library("torch")
            self.torch.backends.cuda.matmul.allow_tf32 = False
        else:
            self.absent.append("PyTorch")

    def heading(self):
        backends = [context.backend for context in self.contexts.values()]
        devices = {f"{backend.device.name}, driver {backend.device.driver}" for backend in backends}
        versions = [f"{n} {v}" for backend in backends for n, v in backend.versions.items()]
        absent = [f"Absent: {', '.join(self.absent)}."] if self.absent else []
        return " ".join(["; ".join([*devices, ", ".join(versions) or "No GPU"]) + ".", *absent])

    def cuda(self):
        if "cuda" not in self.contexts:
            raise Absent("CUDA")
        return self.contexts["cuda"]

    def rings(self, stack, problem, inputs, backends=NAMES):
        """The problem's arrays on each backend that has its dtype."""
        rings = {}
        for backend, context in self.contexts.items():
            limits = context.backend.limits
            if backend in backends and problem.dtype in limits.dtypes:
                size = size_ring(problem, limits, context.free_bytes() or 1 << 30)
                memory = stack.enter_context(context.memory())
                rings[backend] = Ring(context.pool, memory, problem, inputs, size)
        return rings

    def ours(self, rings, inputs, impl="kernel"):
        """Our contenders, each checked first."""
        contenders, checker = {}, None
        for backend, ring in rings.items():
            checker = checker or Reference(ring.problem, inputs)
            bound = self.contexts[backend].bind(ring, ring.problem.op.impls[backend, impl])
            bound.poison()
            bound.run_once()
            fault = checker.judge(bound.outputs(0)).fault
            assert not fault, f"{ring.problem.op.name} on {backend}: {fault}"
            contenders[backend] = self.timer(backend, bound)
        return contenders

    def peer(self, ring, function, arrays):
        """A peer's callable on the same CUDA buffers as ours."""
        bound = self.cuda().bind(ring, FunctionImpl("cuda", "peer", (), {}, function, arrays))
        bound.run_once()
        return self.timer("cuda", bound)

    def timer(self, backend, bound):
        return lambda: self.time(backend, bound, BUDGET_S).time_s

    def time(self, backend, bound, budget_s):
        """As a worker does it, less the telemetry."""
        context = self.contexts[backend]
        context.catch_up()
        return time_launches(context.backend, bound, Sampling(budget_s), context.clock)
