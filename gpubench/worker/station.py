"""An open device, with all that lasts from case to case."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import cast

import numpy as np

from gpubench.backends import open_device
from gpubench.backends.base import Batch, KernelBackend
from gpubench.model import Device, Flag, Result
from gpubench.ops.elementwise import add
from gpubench.ops.impls import FunctionImpl, Impl, KernelImpl
from gpubench.ops.peak import peak_flops
from gpubench.ops.problem import Problem
from gpubench.worker.bench import Bench, Compiler, FunctionBench, KernelBench
from gpubench.worker.nvml import card_of
from gpubench.worker.rates import Peaks, peaks_of
from gpubench.worker.ring import Porter, Ring, RingSize
from gpubench.worker.telemetry import Telemetry
from gpubench.worker.timing import Clock, Workload, clock_agrees, time_workload, timed

_WARM_UP_S = 0.1  # with the clock check after it, time for a GPU to reach its top clocks
_CLOCK_CHECK_S = 0.03


class Station:
    def __init__(self, device: Device) -> None:
        card = card_of(device)
        self._telemetry = None if card is None else Telemetry(card)
        self.backend = open_device(device)
        if self._telemetry:
            self._telemetry.note_opened()
        self.peaks = Peaks() if card is None else peaks_of(card)
        self.porter = Porter(self.backend)
        self.clock = Clock()
        self._compiler = Compiler(cast(KernelBackend, self.backend))

    def free_bytes(self) -> int | None:
        by_nvml = self._telemetry.free_bytes() if self._telemetry else None
        return min(filter(None, (self.backend.free_bytes(), by_nvml)), default=None)

    def observed(self, result: Result, since: float) -> Result:
        return self._telemetry.added_to(result, since) if self._telemetry else result

    def time(self, workload: Workload, budget_s: float, distrust: Flag | None = None) -> Result:
        """`distrust` is a reason to use the host's clock."""
        since = time.time()
        clock = replace(self.clock, distrusted=distrust or self.clock.distrusted)
        return self.observed(time_workload(self.backend, workload, budget_s, clock), since)

    def bench(self, ring: Ring, impl: Impl) -> Bench:
        if isinstance(impl, KernelImpl):
            return KernelBench(ring, impl, self._compiler)
        return FunctionBench(ring, cast(FunctionImpl, impl))

    @contextmanager
    def rehearsal(self, problem: Problem, impl: Impl) -> Iterator[Bench]:
        """A case that has run once on filler data, to learn about the device rather than the op."""
        inputs = {item.name: np.full(item.shape, 0.5, item.dtype) for item in problem.inputs}
        with self.memory() as stack:
            bench = self.bench(Ring(self.porter, stack, problem, inputs, RingSize()), impl)
            bench.run_once()
            yield bench

    @contextmanager
    def memory(self) -> Iterator[ExitStack]:
        """Frees a case's buffers once the device is done with them."""
        stack = ExitStack()
        try:
            yield stack
        except Exception:
            with suppress(Exception):  # a lost context fails again, and would hide the first cause
                self.backend.wait()
                stack.close()
            raise
        self.backend.wait()
        stack.close()

    def warm_up(self) -> None:
        """Raise the device's clocks, check its timer, and learn what the least launch costs."""
        name = self.backend.device.backend
        if name != "cpu" and not self._spin():
            self.clock = Clock(Flag.CLOCK_MISMATCH)
        impl = add.impls[name, "library" if name == "cpu" else "kernel"]
        with self.rehearsal(Problem(add, (1,), "float32", {}), impl) as bench:
            least = time_workload(self.backend, bench, 0.02, self.clock)
        self.clock = Clock(self.clock.distrusted, least.time_s or 0.0)

    def _spin(self) -> bool:
        """Keep the device busy for a while, and say whether its clock agrees with the host's."""
        impl = peak_flops.impls[self.backend.device.backend, "kernel"]
        count = 1 << 10
        while True:
            with self.rehearsal(Problem(peak_flops, (count,), "float32", {}), impl) as bench:
                once_s = min(timed(bench.run_once) for _ in range(2))
                if once_s > 2e-3 or count >= 1 << 22:
                    repeats = math.ceil(_CLOCK_CHECK_S / once_s)
                    return self._agrees(self.backend.batch([*bench.calls(0)] * repeats))
            count *= 16

    def _agrees(self, batch: Batch) -> bool:
        start = time.perf_counter()
        while not self.backend.limits.is_cpu and time.perf_counter() - start < _WARM_UP_S:
            batch.run()
        return clock_agrees(batch.run)
