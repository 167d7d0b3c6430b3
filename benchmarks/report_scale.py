"""Times `gpubench report` on profiles of 10,000 rows, each with 200 raw samples.

python benchmarks/report_scale.py
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.profiles import row, write_profile

ROWS, MOST_SECONDS, MOST_BYTES = 10_000, 10, 15e6
BACKENDS = ("cpu", "cuda", "opencl", "webgpu")
OPS = ("add", "subtract", "multiply", "scale", "copy", "triad", "sum", "dot", "upload", "download")


def rows(sizes: int, rounds: int, hosts: int) -> list[dict[str, object]]:
    rng = np.random.default_rng(1)
    elements = np.geomspace(1024, 2**28, sizes).astype(int)
    axes = itertools.product(OPS, BACKENDS, elements, range(1, rounds + 1), range(hosts))
    made = []
    for op, backend, count, number, host in axes:
        time_s = (2e-6 + count * (1e-9 if backend == "cpu" else 4e-12)) * rng.normal(1, 0.01)
        samples = (time_s * rng.normal(1, 0.01, 200)).tolist()
        columns = {"round": number, "host": f"node{host}", "samples": 200, "samples_s": samples}
        made.append(row(op, backend, count, float(time_s), **columns))
    assert len(made) == ROWS
    return made


def main(folder: Path) -> int:
    profiles = {
        "10,000 distinct cases": rows(sizes=250, rounds=1, hosts=1),
        "2,000 cases, 5 rounds": rows(sizes=50, rounds=5, hosts=1),
        "200 cases, 50 hosts": rows(sizes=5, rounds=1, hosts=50),
    }
    output = folder / "report.html"
    holds = []
    for name, made in profiles.items():
        profile = write_profile(folder / "profile.csv", made)
        for label, options in (("", []), (", --baseline", ["--baseline", profile])):
            command = [sys.executable, "-m", "gpubench", "report", profile, "-o", output, *options]
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds, size = time.perf_counter() - start, output.stat().st_size
            holds.append(seconds < MOST_SECONDS and size < MOST_BYTES)
            verdict = "holds" if holds[-1] else "MISSED"
            print(f"{name + label:34} {seconds:5.1f} s {size / 1e6:5.1f} MB  {verdict}", flush=True)
    print(f"Target: under {MOST_SECONDS} s and {MOST_BYTES / 1e6:.0f} MB")
    return 0 if all(holds) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
