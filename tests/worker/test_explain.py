"""Measuring a case for `--explain`: real launches, with NVML's and CUPTI's answers made up."""

import sys
from enum import IntEnum
from functools import cache
from types import SimpleNamespace

import pynvml
import pytest

from gpubench.activity import Activity, KernelUse
from gpubench.backends import list_devices
from gpubench.errors import Unsupported
from gpubench.messages import Explain, Job, Open
from gpubench.model import Case, Flag
from gpubench.worker import explain
from gpubench.worker.explain import cupti, nvml
from gpubench.worker.explain.occupancy import with_occupancy
from gpubench.worker.explain.repeater import Repeater, Window
from gpubench.worker.nvml import Peaks
from gpubench.worker.runner import CaseRunner
from tests.workers import require_backends

COUNTERS = ("dram_bytes", "sm_active", "occupancy", "tensor_active", "energy_j")


@cache
def runner():
    require_backends("opencl")
    return CaseRunner(Open(list_devices("opencl")[0], timed=False))


class Collector:
    """As cupti.pm_sampling's. Between idle margins, it saw 10 busy samples of 1 ms."""

    most_metrics, margin_percent, percent, busy, fault = 99, 0.0, 50.0, 10, None

    def __init__(self, _index):
        self.start = self.stop = self.disable = lambda: None

    def enable(self):
        if self.fault:
            raise self.fault

    def configure(self, *, metrics, hardware_buffer_size, sampling_interval):
        if len(metrics) > self.most_metrics:
            raise ValueError("not in one pass")
        self._metrics = metrics

    def decode(self, max_samples):
        def sample(moved, percent, nanoseconds=10**6):
            values = [moved if "bytes" in name else percent for name in self._metrics]
            return SimpleNamespace(
                start_timestamp=5, end_timestamp=5 + nanoseconds, metric_values=values
            )

        margin, outlier = sample(0, self.margin_percent), sample(1e15, 99, 10**18)
        samples = [outlier, margin, *[sample(3e6, self.percent)] * self.busy, margin]
        return type("CounterData", (list,), {"metrics": self._metrics})(samples)


@pytest.fixture
def gpu(monkeypatch):
    """Each window is 100 operations in 10 ms, at 200 W. GPM reads `gpm` percent for everything."""
    state = SimpleNamespace(gpm=40.0, flags=[], collector=type("Own", (Collector,), {}), freed=[])
    real_run = Repeater.run

    def run(self, _least_s):
        assert real_run(self, 0).operations
        return Window(100, 0.01, self._timed_s)

    def metrics_get(request):
        for metric in request.metrics[: request.numMetrics]:
            metric.value = state.gpm
            if metric.metricId == pynvml.NVML_GPM_METRIC_SM_OCCUPANCY:
                metric.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name in (name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")):
        monkeypatch.setattr(pynvml, name, unsupported)
    for name, answer in {
        "QueryDeviceSupport": lambda _: SimpleNamespace(isSupportedDevice=state.gpm is not None),
        "SampleAlloc": pynvml.c_nvmlGpmSample_t,
        "SampleGet": lambda *_: None,
        "SampleFree": state.freed.append,
        "MetricsGet": metrics_get,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlGpm{name}", answer)
    monkeypatch.setattr(nvml, "mean_watts", lambda _: 200.0)
    monkeypatch.setattr(Repeater, "run", run)
    monkeypatch.setattr(explain, "handle_of", lambda _: "card")
    monkeypatch.setattr(cupti, "cuda_index", lambda _: 0)
    monkeypatch.setattr(cupti, "load_cupti", lambda *_: None)
    monkeypatch.setitem(
        sys.modules, "cupti.pm_sampling", SimpleNamespace(Collector=state.collector)
    )
    meter = SimpleNamespace(start=lambda: None, stop=lambda: {"flags": state.flags})
    monkeypatch.setattr(runner().context, "meters", [meter])
    return state


def explained(time_s=1e-4, use_cupti=True, op="add", shape=(64,), **params):
    params = tuple(sorted((params | {"cache": "warm"}).items()))
    case = Case(op, "opencl", "kernel", "float32", shape, params)
    result = runner().run(Job(case, 60, 0.01, explain=Explain(time_s, use_cupti))).result
    assert result.status == "ok", result.reason
    return result


def counters(result):
    return [getattr(result, name) for name in COUNTERS]


def test_the_best_source_gives_each_figure_for_one_operation(gpu, monkeypatch):
    monkeypatch.setattr(runner().context, "peaks", Peaks(memory_gb_per_s=4.0))
    result = explained()
    assert Activity.from_text(result.activity).dram_active == 0.75
    assert (result.explained_by, result.explain_note, result.kernels) == ("cupti gpm", "", 1)
    assert counters(result) == pytest.approx([300_000, 0.5, 0.5, 0.5, 0.02])
    assert len(gpu.freed) == 2


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"fault": PermissionError()}, cupti.PERMISSION),
        ({"fault": RuntimeError("no\nnvperf")}, "CUPTI failed: RuntimeError: no nvperf"),
        ({"most_metrics": 3}, cupti.REFUSED),
        ({"busy": 5}, cupti.INCOMPLETE),
        ({"percent": float("nan")}, cupti.INCOMPLETE),
        ({"percent": 130}, cupti.INCOMPLETE),
        ({"percent": 0}, explain.SAW_NOTHING),
    ],
)
def test_without_cupti_gpm_serves_and_guesses_nothing(change, note, gpu):
    for name, value in change.items():
        setattr(gpu.collector, name, value)
    result = explained()
    assert result.explained_by == "gpm" and result.explain_note.startswith(note)
    assert counters(result) == pytest.approx([None, 0.4, None, 0.4, 0.02])


def test_with_no_source_there_is_one_hint_and_still_energy(gpu, monkeypatch):
    gpu.gpm = None
    monkeypatch.setitem(sys.modules, "cupti.pm_sampling", None)
    result = explained()
    assert (result.explained_by, result.explain_note) == ("", cupti.INSTALL)
    assert counters(result) == pytest.approx([None, None, None, None, 0.02])


def test_metrics_that_need_a_second_pass_stay_empty(gpu):
    gpu.gpm, gpu.collector.most_metrics = None, 4
    result = explained()
    assert result.dram_bytes == 300_000
    assert Activity.from_text(result.activity).cache_active is None


@pytest.mark.parametrize("sign", ["NVML's list", "a busy margin", "idle gaps", "an idle GPU"])
def test_figures_that_are_not_the_cases_own_are_withheld(sign, gpu):
    gpu.flags = [Flag.CONTENDED] * (sign == "NVML's list")
    gpu.collector.margin_percent = 30 * (sign == "a busy margin")
    if sign == "an idle GPU":
        gpu.gpm = gpu.collector.percent = 0.0
    result = explained(5e-5 if sign == "idle gaps" else 1e-4)
    notes = {"idle gaps": explain.OFF_PACE, "an idle GPU": explain.SAW_NOTHING}
    assert (result.explained_by, result.explain_note) == ("", notes.get(sign, explain.SHARED))
    assert counters(result) == [None] * 5
    assert Activity.from_text(result.activity).dram_active is None


def test_an_update_in_place_gets_no_energy_and_cupti_can_be_left_out(gpu):
    result = explained(use_cupti=False, op="matmul", shape=(4, 4, 4), beta=1.0)
    assert (result.explained_by, result.explain_note) == ("gpm", explain.IN_PLACE)
    assert result.energy_j is None


def test_only_a_throttled_gpu_may_be_much_slower_than_it_was_timed():
    assert [Window(10, 1.25, 0.1).kept_pace(each) for each in (False, True)] == [False, True]
    assert not Window(10, 0.5, 0.1).kept_pace(True)


def test_power_is_read_between_the_counters_steps():
    steps = [(0.07 + 0.1 * step, 9000 + 30_000 * step) for step in range(5)]
    assert nvml.mean_watts(steps) == pytest.approx(300)
    assert nvml.mean_watts(steps[:3]) is None
    assert nvml.mean_watts([*steps, (0.6, 0)]) is None


def test_the_energy_meter_notes_each_step_and_ends_with_the_counter(monkeypatch):
    readings = iter([5, 5, 8, 8, 8, 11])
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(readings, None)
    )
    with nvml.EnergyMeter("card") as meter:
        meter._thread.join()
    assert [millijoules for _, millijoules in meter._steps] == [8, 11]


def test_a_slow_reading_of_the_energy_counter_does_not_change_the_power(monkeypatch):
    clock = SimpleNamespace(s=0.0)

    def counter(_):  # 300 W, in steps of 0.1 s
        step = int(clock.s * 10)
        clock.s += 0.016 if step == 4 else 0.001
        return 30_000 * step if step < 5 else None

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", counter)
    monkeypatch.setattr(nvml, "perf_counter", lambda: clock.s)
    monkeypatch.setattr(nvml, "_POLL_S", 0)
    with nvml.EnergyMeter("card") as meter:
        meter._thread.join()
    assert meter.watts == pytest.approx(300, rel=0.005)


def traced(monkeypatch, *records):
    callbacks, enabled = [], set()
    module = SimpleNamespace(
        ActivityKind=IntEnum("Kind", {"MEMCPY": 1, "MEMSET": 2, "CONCURRENT_KERNEL": 10}),
        activity_register_callbacks=lambda _, completed: callbacks.append(completed),
        activity_enable=enabled.add,
        activity_disable=enabled.remove,
        activity_flush_all=lambda _: callbacks[0](list(records)),
    )
    monkeypatch.setattr(cupti, "_module", lambda _: module)
    launches = cupti.trace(lambda: None)
    assert not enabled
    return launches


def record(name, nanoseconds, kind=10, start=100):
    sides = {f"{part}_{axis}": 2 for part in ("grid", "block") for axis in "xyz"}
    memory = {"static_shared_memory": 1, "dynamic_shared_memory": 2, "local_memory_per_thread": 0}
    times = {"start": start, "end": start + nanoseconds}
    return SimpleNamespace(
        kind=kind, name=name, registers_per_thread=32, **sides, **memory, **times
    )


def test_a_trace_gives_each_kernels_launches_and_share(monkeypatch):
    operation = [record("a", 100), record("b", 700), record("a", 50), record("", 150, kind=1)]
    kernels = explain._merged(traced(monkeypatch, *operation * 2), operations=2)
    assert kernels[0] == KernelUse("b", 1, pytest.approx(0.7), 8, 8, 32, 3, 0)
    assert {each.name: each.launches for each in kernels} == {"b": 1, "a": 2, "(copy)": 1}
    assert traced(monkeypatch, *operation, record("lost", 0, start=0)) == []


# The groups that an H100's SM holds are from NVIDIA's calculator, cuda_occupancy.h.
@pytest.mark.parametrize(
    ("registers", "threads", "shared", "groups", "held", "limit"),
    [
        (72, 96, 20000, 9999, 9, "registers"),
        (168, 128, 0, 9999, 3, "registers"),
        (72, 128, 49152, 9999, 4, "shared memory"),
        (16, 32, 0, 9999, 32, "group size"),
        (16, 32, 0, 132, 1, "grid"),
    ],
)
def test_the_most_occupancy_and_its_limit(registers, threads, shared, groups, held, limit):
    found = with_occupancy(KernelUse("k", 1, 1, groups, threads, registers, shared), (9, 0), 132)
    assert (found.most_occupancy, found.limited_by) == (held * threads / 2048, limit)


def test_no_occupancy_without_the_registers_or_for_an_unknown_gpu():
    assert with_occupancy(KernelUse("k", 1, 1, 9, 32, None, 0), (9, 0), 132).most_occupancy is None
    assert with_occupancy(KernelUse("k", 1, 1, 9, 32, 16, 0), (99, 0), 132).most_occupancy is None


def test_cupti_samples_only_the_cases_own_gpu(monkeypatch):
    def identity(buffer, index):
        buffer.raw = bytes([index]) * 16

    def count(pointer):
        pointer._obj.value = 2

    driver = SimpleNamespace(
        cuInit=lambda _: 0, cuDeviceGetCount=count, cuDeviceGetUuid_v2=identity
    )
    monkeypatch.setattr(cupti.ctypes, "CDLL", lambda _: driver)
    assert cupti.cuda_index("GPU-01010101-0101-0101-0101-010101010101") == 1
    with pytest.raises(Unsupported, match="MIG"):
        cupti.cuda_index("MIG-01010101-0101-0101-0101-010101010101")
