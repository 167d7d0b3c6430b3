"""CUDA programs, traced by CUPTI on a real GPU."""

import importlib.util
import json
import re

import pytest

from gpubench.profiler import cuda
from tests.profiler.scripts import profile


def needs(*modules):
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(absent or not cuda.installed(), reason=f"needs CUDA and {modules}")


pytestmark = [pytest.mark.gpu, needs("cupti", "cupy")]

SPIN = """
        import cupy as cp
        import gpubench

        def spinner(name):
            kernel = cp.RawKernel('''extern "C" __global__ void %s(long long ns) {
                long long start, now;
                asm volatile("mov.u64 %%0, %%%%globaltimer;" : "=l"(start));
                do asm volatile("mov.u64 %%0, %%%%globaltimer;" : "=l"(now));
                while (now - start < ns);
            }''' % name, name)
            kernel.compile()
            return lambda ms: kernel((1,), (1,), (cp.int64(ms * 1e6),))

        spin = spinner("spin")
"""


def seconds(row):
    return float(row["time_s"])


def idle_note(rows):
    return rows["(total)", "cuda"]["note"].replace("\\n", "\n")  # as the CSV escapes it


def shares(line):
    return {cause: int(share) for share, cause in re.findall(r"(\d+)% ([a-z ]+)", line)}


def test_kernels_copies_memsets_and_graphs_are_recorded_through_an_exception(tmp_path):
    source = """
        import numpy as np
        x = cp.empty(2**20, cp.uint8)
        x.set(np.ones(2**20, np.uint8))
        x.data.memset(0, x.nbytes)
        x.get()
        in_graph = spinner("in_graph")
        with cp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            with gpubench.region("captured"), gpubench.region("captured", stream=stream):
                in_graph(1)
                in_graph(1)
                __import__("time").sleep(1.2)  # past a periodic flush
            graph = stream.end_capture()
            for _ in range(3):
                graph.launch(stream)
            stream.synchronize()
        for _ in range(10):
            spin(20)
        raise ValueError("with kernels still running")
    """
    result, rows = profile(tmp_path, SPIN + source)
    assert result.returncode == 1
    assert "with kernels still running" in result.stderr
    assert "Region 'captured' was entered while a CUDA graph" in result.stderr
    assert {name: row["samples"] for (name, _), row in rows.items()} == {
        "spin": "10",
        "in_graph": "6",
        "copy host to device (pageable)": "1",
        "copy device to host (pageable)": "1",
        "memset": "1",
        "(total)": "19",
    }
    assert rows["memset", "cuda"]["bytes"] == str(2**20)
    assert seconds(rows["spin", "cuda"]) == pytest.approx(0.02, rel=0.01)
    total = rows["(total)", "cuda"]
    assert (total["reason"], total["dropped_samples"]) == ("The script ended with status 1.", "0")
    assert total["device_id"].startswith("GPU-")


@needs("torch")
def test_regions_time_their_own_work_and_add_nothing_to_the_total(tmp_path):
    source = """
        import torch
        mine, theirs = cp.cuda.Stream(), torch.cuda.Stream()
        on_theirs = cp.cuda.ExternalStream(theirs.cuda_stream)
        for name, inside, given in [
            ("cupy", mine, mine),
            ("null", cp.cuda.Stream.null, cp.cuda.Stream.null),
            ("torch", on_theirs, theirs),
            ("none", mine, None),
        ]:
            for _ in range(5):
                with inside:
                    spin(10)
                    with gpubench.region(name, stream=given):
                        spin(10)
            cp.cuda.Device().synchronize()
    """
    result, rows = profile(tmp_path, SPIN + source, options=["--trace", "t.json"])
    assert result.returncode == 0, result.stderr
    for name in ("cupy", "null", "torch"):
        assert rows[name, "cuda"]["clock"] == "device"
        assert seconds(rows[name, "cuda"]) == pytest.approx(0.01, rel=0.02)
    assert seconds(rows["none", "cpu"]) == pytest.approx(0.01, rel=0.05)
    assert seconds(rows["(total)", "cuda"]) == pytest.approx(0.4, rel=0.01)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    kernels = [event["ts"] for event in events if event["name"] == "spin"]
    for region in (event for event in events if event.get("cat") == "region"):
        assert min(abs(region["ts"] - start) for start in kernels) < 1000


def test_forked_and_spawned_processes_are_traced_too(tmp_path):
    source = """
        import multiprocessing, os, sys
        import cupy as cp

        def work():
            x = cp.zeros(10, cp.float32)
            for _ in range(5):
                x += x

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                process = multiprocessing.get_context(method).Process(target=work)
                process.start()
                process.join()
            work()
            with multiprocessing.get_context("fork").Pool(2) as loaders:  # as a DataLoader does
                loaders.map(abs, range(4))
            if (child := os.fork()) == 0:
                sys.exit()
            os.waitpid(child, 0)
            work()
    """
    result, rows = profile(tmp_path, source)
    assert rows["cupy_add__float32_float32_float32", "cuda"]["samples"] == "20", result.stderr
    assert rows["(total)", "cuda"]["status"] == "ok"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_workers_and_a_sudden_exit_lose_no_kernel(tmp_path, method):
    source = """
        import multiprocessing, os, sys
        import cupy as cp

        def work(_):
            x = cp.zeros(10, cp.float32)
            for _ in range(5):
                x += x

        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                pool.map(work, range(4))
            work(0)
            os._exit(0)
    """
    result, rows = profile(tmp_path, source, method)
    assert rows["cupy_add__float32_float32_float32", "cuda"]["samples"] == "25", result.stderr
    assert rows["(total)", "cuda"]["status"] == "ok"


def test_kernels_before_and_after_an_exec_are_kept(tmp_path):
    source = """
        import os, sys
        for _ in range(3):
            spin(1)
        if "again" not in sys.argv:
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
    """
    result, rows = profile(tmp_path, SPIN + source)
    assert rows["spin", "cuda"]["samples"] == "6", result.stderr
    assert rows["(total)", "cuda"]["status"] == "ok"


def test_each_gap_gets_the_cause_that_the_program_gave_it(tmp_path):
    """CuPy launches through the driver, and waits and copies through the runtime."""
    source = """
        import ctypes, time
        sleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
        driver = ctypes.CDLL("libcuda.so.1")
        late, queued, waited, copied = map(spinner, ["late", "queued", "waited", "copied"])
        x = cp.empty(8, cp.uint8)

        def hold_up_the_stream(ms):
            assert not driver.cuLaunchHostFunc(None, sleep, ctypes.c_void_p(ms * 1000))

        spin(1)
        with gpubench.region("load"):
            time.sleep(0.5)
        late(1)
        hold_up_the_stream(400)
        queued(1)
        hold_up_the_stream(300)
        cp.cuda.Device().synchronize()
        waited(1)
        hold_up_the_stream(200)
        x.get()
        copied(1)
    """
    result, rows = profile(tmp_path, SPIN + source, options=["--trace", "t.json"])
    note = idle_note(rows)
    overall, *gaps = note.splitlines()
    assert [re.sub(r".* from |\d+% |(?<=[a-z]), \d.*|\.$", "", gap) for gap in gaps] == [
        "spin to late, in [load]: host late to launch",
        "late to queued: launched but not started",
        "queued to waited: host waiting",
    ], note + result.stderr
    assert 12 <= shares(overall)["host copying"] <= 16, note
    assert "cause not traced" not in note
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"waiting", "copying", "allocating"} <= {event["name"] for event in events}


@needs("torch")
@pytest.mark.parametrize("cause", ["host late to launch", "launched but not started"])
def test_gaps_between_small_kernels_are_the_hosts_unless_it_runs_ahead(tmp_path, cause):
    """PyTorch launches through the runtime, and a graph's kernels share one launch."""
    source = """
        import sys, torch
        x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
        x.add_(1)
        if "late" in sys.argv[1]:
            for _ in range(100_000):
                x.add_(1)
        else:
            with torch.cuda.graph(graph):
                for _ in range(1000):
                    x.add_(1)
            for _ in range(500):
                graph.replay()
        x.cpu()
    """
    result, rows = profile(tmp_path, source, cause)
    note = idle_note(rows)
    found = shares(note.splitlines()[0])
    assert cause in found and "cause not traced" not in found, note + result.stderr
    assert (found.get("host late to launch", 0) >= 40) == ("late" in cause), note
    assert "late" not in cause or found.get("launched but not started", 0) < 20, note


def test_a_crash_keeps_all_but_the_last_second(tmp_path):
    source = """
        import os, time
        spin(1)
        cp.cuda.Device().synchronize()
        time.sleep(2)
        os.abort()
    """
    result, rows = profile(tmp_path, SPIN + source)
    assert result.returncode == 134
    assert rows["spin", "cuda"]["samples"] == "1"
    assert "last records may be missing" in rows["(total)", "cuda"]["reason"]


@needs("torch")
def test_a_script_with_its_own_profiler_runs_and_the_gap_is_reported(tmp_path):
    source = """
        import torch
        x = torch.ones(10, device="cuda")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as own:
            x.add_(1)
            torch.cuda.synchronize()
        print("saw", sum("elementwise" in event.name for event in own.events()))
        x.mul_(2)
    """
    result, rows = profile(tmp_path, source)
    assert result.returncode == 0, result.stderr
    assert "saw 1" in result.stdout
    (total,) = (row for (name, _), row in rows.items() if name == "(total)")
    assert total["status"] == "error"
    assert "torch.profiler" in total["reason"]


def test_threads_that_launch_while_holding_the_gil_do_not_deadlock(tmp_path):
    source = """
        import ctypes, faulthandler, threading
        import cupy as cp

        faulthandler.dump_traceback_later(20, exit=True)
        driver, x = ctypes.PyDLL("libcuda.so.1"), cp.empty(8, cp.uint8)

        def launch():
            cp.cuda.Device(0).synchronize()
            for _ in range(50_000):
                driver.cuMemsetD8Async(ctypes.c_void_p(x.data.ptr), 0, ctypes.c_size_t(8), None)

        for _ in range(2):
            threading.Thread(target=launch).start()
    """
    result, rows = profile(tmp_path, source)
    assert result.returncode == 0, result.stderr
    assert rows["memset", "cuda"]["samples"] == "100000"
