"""`memory_test`, with faults planted between its launches, and on simulated GPUs' memories."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from gpubench.analysis.compare import GateOptions, compare
from gpubench.analysis.fleet import FleetOptions, assess_fleet
from gpubench.analysis.health import assess_health
from gpubench.backends.base import Limits
from gpubench.errors import Unsupported
from gpubench.messages import Job, Open
from gpubench.model import Case, Flag, Status
from gpubench.ops.builtin.memory_test.patterns import Kind, patterns
from gpubench.ops.builtin.memory_test.tester import MemoryFault, MemoryTester, buffer_bytes
from gpubench.store.reader import read_profiles
from gpubench.worker import memory_testing
from gpubench.worker.runner import CaseRunner
from tests.cli_runner import gpubench
from tests.profiles import frame_of, row
from tests.workers import require_backends

MIB, GIB = 1 << 20, 1 << 30
PATTERNS = patterns(42)
with_kernels = pytest.mark.backends("cuda", "opencl", "webgpu")


@cache
def _runner(device):
    return CaseRunner(Open(device, timed=False))


class Rig:
    """Runs the op in this process. `between(pattern)` is called once a pattern is written."""

    def __init__(self, device, monkeypatch):
        self.runner = _runner(device)
        self.context, self.backend = self.runner.context, self.runner.context.backend
        self.between, self.verifies = lambda pattern: None, lambda calls: calls
        launch, run = MemoryTester._launch, MemoryTester.run

        def spy(tester, pattern):
            self.buffers, self._pattern = tester.buffers, pattern
            return run(tester, pattern)

        def in_halves(tester, calls):
            count = len(tester.buffers)
            if writes := calls[:-count]:
                launch(tester, writes)
                self.between(self._pattern)
            return launch(tester, self.verifies(calls[-count:]))

        monkeypatch.setattr(MemoryTester, "run", spy)
        monkeypatch.setattr(MemoryTester, "_launch", in_halves)

    def run(self, size=4 * MIB):
        case = Case("memory_test", self.backend.device.backend, "kernel", "uint8", (size,))
        return self.runner.run(Job(case, 60, 0.01)).result

    def span(self, address, nbytes):
        start = max(start for start in self.buffers if start <= address)
        return self.buffers[start].part(address - start, nbytes)

    def flip(self, address, bits):
        word = np.empty(1, np.uint32)
        self.backend.download(self.span(address, 4), word.view(np.uint8))
        self.backend.upload(self.span(address, 4), (word ^ np.uint32(bits)).view(np.uint8))


@pytest.fixture
def rig(device, monkeypatch):
    return Rig(device, monkeypatch)


@with_kernels
def test_a_flipped_bit_is_found_with_its_address(rig):
    rig.between = lambda pattern: pattern.name == "walking bits 2" and rig.flip(0x2A5A5C, 0x20)
    result = rig.run()
    assert (result.status, result.max_error, result.tested_bytes) == (Status.WRONG, 1, 4 * MIB)
    assert result.reason == (
        "1 bad word of 1,048,576 in the pattern 'walking bits 2': at address 0x2a5a5c, "
        "expected 0x01010101 and found 0x01010121; the wrong bits are 0x00000020"
    )


@with_kernels
def test_every_bad_word_is_counted_to_both_ends(rig):
    size = 3 * MIB + 48
    planted = {0: 1, MIB: 2, MIB + 4: 4, size - 4: 1 << 31}

    def plant(pattern):
        for address, bits in planted.items() if pattern == PATTERNS[-1] else ():
            rig.flip(address, bits)

    rig.between = plant
    reason = rig.run(size).reason
    assert reason.startswith("4 bad words") and "'random 2, inverted': at address 0x0," in reason
    assert reason.endswith("0x80000007")


@with_kernels
def test_two_addresses_of_one_cell_are_found(rig):
    rig.between = lambda _: rig.backend.copy(rig.span(64, 8), rig.span(2 * MIB + 64, 8))
    reason = rig.run().reason
    assert "'own address': at address 0x40, expected 0x00000040 and found 0x00200040" in reason


@with_kernels
def test_a_kernel_that_skips_a_buffer_is_no_pass_and_blames_no_memory(rig):
    rig.verifies = lambda calls: calls[1:]
    result = rig.run()
    assert (result.status, result.tested_bytes) == (Status.WRONG, None)
    assert "counted 786,432 words of 1,048,576" in result.reason


@with_kernels
def test_a_test_that_cannot_see_its_own_flipped_bit_is_no_pass(rig, monkeypatch):
    monkeypatch.setattr(rig.backend, "upload", lambda *_: None)
    result = rig.run(4096)
    assert result.status is Status.WRONG and "at address 0xffc on purpose" in result.reason


@with_kernels
def test_the_kernels_write_what_the_host_expects_beyond_4_gib(rig):
    backend, start, found = rig.backend, 75 * GIB, np.empty(64, np.uint32)
    with ExitStack() as stack:
        tester = MemoryTester(backend, stack, 1, short_submissions=False)
        tester.buffers = {start: backend.alloc(found.nbytes)}
        stack.callback(backend.free, tester.buffers[start])
        for pattern in PATTERNS:
            tester.run(pattern)
            backend.download(tester.buffers[start], found.view(np.uint8))
            assert found.tolist() == [pattern.word(start + 4 * i) for i in range(found.size)]
        rig.between = lambda _: rig.flip(start + 12, 1)
        with pytest.raises(MemoryFault, match="0x12c000000c, expected 0x00000012 and found"):
            tester.run(PATTERNS[0])


def test_the_patterns_walk_through_every_bit_and_follow_the_seed():
    words = [each.word(4096) for each in PATTERNS if each.kind is Kind.WALKING and not each.flip]
    assert sum(words) == 0xFFFFFFFF and {word.bit_count() for word in words} == {4}
    random = [PATTERNS[-1], PATTERNS[-3], patterns(43)[-1]]
    assert len({each.word(address) for each in random for address in (0, 4, 1 << 32)}) == 9


@with_kernels
def test_a_gpu_with_a_display_gets_one_buffer_a_submission(rig, monkeypatch):
    lengths, run = [], rig.backend.run
    monkeypatch.setattr(rig.context, "may_drive_display", True)
    monkeypatch.setattr(rig.backend, "run", lambda calls: (lengths.append(len(calls)), run(calls)))
    assert rig.run(2 * MIB).status is Status.OK
    assert set(lengths) == {1}


@with_kernels
@pytest.mark.parametrize("short", ["device", "host"])
def test_a_size_that_cannot_be_allocated_is_skipped_and_freed(rig, monkeypatch, short):
    held, alloc, free = [], rig.backend.alloc, rig.backend.free

    def limited(nbytes):
        if short == "device" and len(held) > 2:
            raise MemoryError
        held.append(alloc(nbytes))
        return held[-1]

    monkeypatch.setattr(rig.backend, "alloc", limited)
    monkeypatch.setattr(rig.backend, "free", lambda span: (held.pop(), free(span)))
    if short == "host":
        monkeypatch.setattr(memory_testing, "host_free_bytes", lambda: MIB if held[2:] else GIB)
    result = rig.run()
    assert (result.status, held) == (Status.SKIPPED, [])
    assert "Only 2 MiB of 4 MiB" in result.reason


@pytest.mark.backends("opencl")
def test_with_no_size_the_time_is_for_one_gib_whatever_is_free(rig, monkeypatch):
    monkeypatch.setattr(rig.runner, "_timed", True)
    monkeypatch.setattr(MemoryTester, "run", lambda tester, _: len(tester.buffers) * 1e-3)
    monkeypatch.setattr(MemoryTester, "prove_detection", lambda *_: None)
    for nbytes in (2 * MIB, 5 * MIB):
        extent = memory_testing.Extent(nbytes, MIB, None)
        monkeypatch.setattr(memory_testing, "choose_extent", lambda *_, extent=extent: extent)
        result = rig.run(1)
        assert (result.time_s, result.tested_bytes) == (pytest.approx(1.024), nbytes)
        assert (result.bytes, result.gb_per_s, result.wall_s) == (None, None, result.time_s)


def gpu(total, free, *, display=False, **limits):
    limits = replace(Limits("cuda", False, frozenset(), 1 << 40), **limits)
    backend = SimpleNamespace(limits=limits, device=SimpleNamespace(memory_bytes=total))
    return SimpleNamespace(backend=backend, free_bytes=lambda: free, may_drive_display=display)


@pytest.mark.parametrize(
    ("context", "size", "expected"),
    [
        (gpu(80 * GIB + MIB, 80 * GIB), None, 76 * GIB),
        (gpu(4 * GIB, 3 * GIB, display=True), None, 2560 * MIB),
        (gpu(80 * GIB, 30 * GIB), None, "Needs at least 40 GiB, and may take 28.5 GiB"),
        (gpu(80 * GIB, 30 * GIB), GIB + 1, GIB + 16),
        (gpu(80 * GIB, 30 * GIB), 29 * GIB, "Try a smaller size"),
        (gpu(16 * GIB, 16 * GIB), None, 12 * GIB),  # OpenCL, without NVML
        (gpu(None, None), None, "give a size"),  # WebGPU, without NVML
        (gpu(None, None), 4 * GIB, 4 * GIB),
        (gpu(None, None), 5 * GIB, "half of the host's free memory"),
        (gpu(None, None, shares_host_memory=True), None, 4 * GIB),
        (gpu(32 * GIB, 32 * GIB, shares_host_memory=True), 5 * GIB, "may take 4 GiB"),
        (gpu(2 * GIB, 2 * GIB, shares_host_memory=True), None, 1536 * MIB),
        (gpu(None, None, shares_host_memory=True, is_cpu=True), None, 64 * MIB),
    ],
)
def test_how_much_is_tested_with_8_gib_free_on_the_host(context, size, expected, monkeypatch):
    monkeypatch.setattr(memory_testing, "host_free_bytes", lambda: 8 * GIB)
    if isinstance(expected, str):
        with pytest.raises(Unsupported, match=expected):
            memory_testing.choose_extent(context, size)
    else:
        assert memory_testing.choose_extent(context, size).wanted == expected


def test_memory_that_the_driver_keeps_on_the_host_does_not_count():
    def coverage(free_now):
        extent = memory_testing.Extent(76 * GIB, 40 * GIB, 80 * GIB)
        return memory_testing._coverage(gpu(81 * GIB, free_now), extent, 76 * GIB, has_size=True)

    whole, spilled = coverage(4 * GIB), coverage(60 * GIB)
    assert (whole.note, whole.flags) == ("Tested 76 GiB, 95% of the 80 GiB free.", ())
    assert (spilled.tested_bytes, spilled.flags) == (20 * GIB, (Flag.WEAK_CHECK,))


def test_buffers_are_powers_of_two_within_the_devices_limits():
    limits = gpu(None, None).backend.limits
    assert buffer_bytes(76 * GIB, limits) == GIB
    assert buffer_bytes(76 * GIB, replace(limits, max_buffer_bytes=GIB - 1)) == 512 * MIB
    assert buffer_bytes(76 * GIB, replace(limits, max_binding_bytes=128 * MIB)) == 128 * MIB


FLIP_A_BIT = """
import os
if os.environ.get("GPUBENCH_WORKER") == "opencl" and os.path.exists("faulty"):
    import numpy as np
    from gpubench.ops.builtin.memory_test.tester import MemoryTester
    launch = MemoryTester._launch
    def flipping(tester, calls):
        launch(tester, calls[:1])
        tester._backend.upload(tester.buffers[0].part(8, 4), np.array([9], "u4").view("u1"))
        return launch(tester, calls[1:])
    MemoryTester._launch = flipping
"""


def test_the_command_says_what_was_covered_and_exits_3_on_a_fault(tmp_path, monkeypatch):
    require_backends("opencl")
    (tmp_path / "sitecustomize.py").write_text(FLIP_A_BIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    words = ("run", "--op", "memory_test", "--size", "1MB", "--backend", "opencl", "-o")
    passed = gpubench(*words, "ok.csv", cwd=tmp_path)
    assert passed.returncode == 0 and "Tested 1 MiB" in passed.stdout
    assert read_profiles(tmp_path / "ok.csv")["tested_bytes"].tolist() == [MIB]
    (tmp_path / "faulty").touch()
    failed = gpubench(*words, "wrong.csv", cwd=tmp_path)
    assert failed.returncode == 3 and "address 0x8," in " ".join(failed.stdout.split())


def node(number, tested_bytes, **cells):
    cells |= {"host": f"n{number}", "device_id": f"GPU-{number}", "tested_bytes": tested_bytes}
    cells |= dict.fromkeys(["bytes", "flops", "input_bytes", "output_bytes"])
    return [
        row("memory_test", shape="1", dtype="uint8", time_s=8e-4, round=turn, **cells)
        for turn in (1, 2, 3)
    ]


def test_verdicts_do_not_depend_on_how_much_was_free():
    before, after = frame_of(node(1, 76 * GIB)), frame_of(node(1, 50 * GIB))
    assert compare(before, after, GateOptions()).exit_code == 0
    fleet = frame_of([each for n in (1, 2, 3) for each in node(n, (40 + 10 * n) * GIB)])
    assert assess_fleet(fleet, FleetOptions()).counts["pass"] == 3


def test_bad_words_make_a_gpu_unhealthy_and_a_broken_test_does_not():
    rows = [*node(1, GIB), *node(2, GIB, status="wrong"), *node(3, None, status="wrong")]
    good, bad, broken = assess_health(frame_of(rows)).values()
    assert "1 GiB of memory tested" in good.passed
    assert (bad.condition, broken.condition) == ("unhealthy", "unknown")


@with_kernels
def test_a_gpu_is_covered_to_90_percent_within_30_seconds(rig, tmp_path):
    device = rig.backend.device
    if device.kind != "discrete" or not device.uuid:
        pytest.skip("needs a GPU whose free memory is reported")
    free, path = rig.context.free_bytes(), tmp_path / "profile.csv"
    where = ("--backend", device.backend, "--device", device.uuid)
    done = gpubench("run", "--op", "memory_test", *where, "--timeout", "30", "-o", path)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert read_profiles(path)["tested_bytes"].item() >= 0.9 * free

    address = free * 9 // 10 // 4 * 4
    rig.between = lambda pattern: pattern == PATTERNS[-1] and rig.flip(address, 1 << 17)
    reason = rig.run(1).reason
    assert reason.startswith("1 bad word of") and f"at address {address:#x}," in reason
