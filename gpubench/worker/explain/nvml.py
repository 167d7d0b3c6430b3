"""NVML's counters (GPM, from Hopper on) and its energy meter. Each measures a `with` block."""

import threading
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any, Self

import pynvml

from gpubench.worker.meters import Figures
from gpubench.worker.nvml import query

# Each figure is the largest of these NVML_GPM_METRIC_ percentages.
_GPM_METRICS = {
    "sm_active": ["SM_UTIL"],
    "occupancy": ["SM_OCCUPANCY"],
    "tensor_active": ["ANY_TENSOR_UTIL"],
    "dram_active": ["DRAM_BW_UTIL"],
    "alu_active": ["FP64_UTIL", "FP32_UTIL", "FP16_UTIL", "INTEGER_UTIL"],
}
_POLL_S = 0.002
_FEWEST_STEPS = 4


def compute_capability(gpu: Any) -> tuple[int, int]:
    """Zeros where it is not known."""
    found = gpu is not None and query(pynvml.nvmlDeviceGetCudaComputeCapability, gpu)
    return found or (0, 0)


def count_sms(gpu: Any) -> int:
    """For WebGPU, which does not tell. Zero where it is not known."""
    if (capability := compute_capability(gpu)) < (7, 0):
        return 0
    cores: int = query(pynvml.nvmlDeviceGetNumGpuCores, gpu) or 0
    return cores // (64 if capability <= (8, 0) else 128)


class GpmMeter:
    """`figures` stays empty where the GPU or its driver has no GPM."""

    def __init__(self, gpu: Any) -> None:
        self.figures: Figures = {}
        self._gpu, self._samples = gpu, ExitStack()
        self._first = None

    def __enter__(self) -> Self:
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlGpmQueryDeviceSupport(self._gpu).isSupportedDevice:
                self._first = self._sample()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(pynvml.NVMLError), self._samples:
            if self._first is not None:
                self.figures = _gpm_figures(self._first, self._sample())

    def _sample(self) -> Any:
        sample = pynvml.nvmlGpmSampleAlloc()
        self._samples.callback(pynvml.nvmlGpmSampleFree, sample)
        pynvml.nvmlGpmSampleGet(self._gpu, sample)
        return sample


def _gpm_figures(first: Any, last: Any) -> Figures:
    wanted = [(figure, name) for figure, names in _GPM_METRICS.items() for name in names]
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(wanted)
    request.sample1, request.sample2 = first, last
    for metric, (_, name) in zip(request.metrics, wanted, strict=False):
        metric.metricId = getattr(pynvml, f"NVML_GPM_METRIC_{name}")
    pynvml.nvmlGpmMetricsGet(request)
    figures: Figures = {}
    for metric, (figure, _) in zip(request.metrics, wanted, strict=False):
        if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 105:  # or it is NaN
            figures[figure] = max(figures.get(figure, 0.0), min(metric.value / 100, 1.0))
    return figures if "sm_active" in figures else {}  # it shows whether the GPU was at work


class EnergyMeter:
    """The whole board's mean power, from the first step of the energy counter to the last.

    The counter moves about ten times a second, so readings at a block's two ends could be a sixth
    off. A thread watches it, since a reading between launches would leave the GPU idle.
    """

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self._steps: list[tuple[float, int]] = []  # when the counter moved, and to how many mJ
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    @property
    def watts(self) -> float | None:
        return mean_watts(self._steps)

    def _watch(self) -> None:
        last = query(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._gpu)
        while last is not None and not self._stopped.wait(_POLL_S):
            # Before the call, which can take 15 ms longer just when the counter moves.
            asked = perf_counter()
            now = query(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._gpu)
            if now not in (None, last):
                self._steps.append((asked, now))
            last = now


def mean_watts(steps: list[tuple[float, int]]) -> float | None:
    """None if the counter moved too seldom, or went back."""
    if len(steps) < _FEWEST_STEPS or steps != sorted(steps, key=lambda step: step[1]):
        return None
    (began, first), (ended, last) = steps[0], steps[-1]
    return (last - first) / 1000 / (ended - began)
