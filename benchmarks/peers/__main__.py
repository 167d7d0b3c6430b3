"""gpubench beside its peers, with targets: `python -m benchmarks.peers [SECTION]...`."""

import sys
import time
import traceback

from benchmarks.peers import kernels, sweeps, timers, transfers
from benchmarks.peers.rig import Absent, Line, Rig

# The trace comes after all other timing in this process, since CUPTI stays attached.
SECTIONS = {
    "streaming": kernels.streaming,
    "transpose": kernels.transpose,
    "matmul": kernels.matmul,
    "flops": kernels.flops,
    "transfers": transfers.transfers,
    "cold": timers.cold,
    "timers": timers.against_a_trace,
    "sweeps": sweeps.sweeps,
}


def lines_of(section, rig):
    try:
        yield from SECTIONS[section](rig)
    except Absent as absent:
        yield Line(section, f"{absent} is absent")
    except Exception as error:
        traceback.print_exc()
        yield Line(section, f"failed: {type(error).__name__}", holds=False)


def main(sections):
    if unknown := set(sections) - set(SECTIONS):
        sys.exit(f"No section {unknown.pop()}. Choose from {', '.join(SECTIONS)}.")
    rig = Rig()
    print(rig.heading(), "\n\n| work | measured | target | holds |\n|---|---|---|---|")
    if not rig.stations:
        return 4
    verdicts = []
    for section in sections or SECTIONS:
        start = time.perf_counter()
        for line in lines_of(section, rig):
            print(line, flush=True)
            verdicts.append(line.holds)
        print(f"{section}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    held, missed = verdicts.count(True), verdicts.count(False)
    print(f"\n{held} hold, {missed} are missed, {verdicts.count(None)} could not be measured.")
    return 1 if missed else 0 if held else 4


sys.exit(main(sys.argv[1:]))
