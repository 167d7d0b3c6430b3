"""Whether `run --explain` is right and quick, with Nsight Compute as the peer.

python -m benchmarks.explain [--parts causes,peer,energy] [--ncu PATH] [--keep FOLDER]

It needs an H100, the cupti13 extra and permission to read counters. `peer` includes `causes`.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import gpubench
from benchmarks.explain import peer
from benchmarks.explain.cases import BEYOND_THE_CACHE, CAUSES, COPY, CUBLAS_HALF, write_config
from gpubench.analysis.bottlenecks import diagnose
from gpubench.analysis.rounds import combine_rounds

Verdicts = Iterator[tuple[str, bool]]


def run(config: Path, profile: Path, *flags: str) -> tuple[pd.DataFrame, float]:
    """The cases by key, and the run's seconds."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "gpubench", "run", config, "-o", profile, *flags]
    with profile.with_suffix(".txt").open("w") as printed:
        if code := subprocess.run(words, stdout=printed).returncode:
            print(f"{profile.name}: exit {code}", file=sys.stderr)
    seconds = time.perf_counter() - start
    return combine_rounds(gpubench.load(profile)).cases.set_index("case", drop=False).rename_axis(
        None
    ), seconds


def causes(plain: pd.DataFrame, cases: pd.DataFrame, added_s: float) -> Verdicts:
    found, right, false_advice = diagnose(cases), 0, 0
    for case, cause in CAUSES.items():
        if (diagnosis := found.get(case.key)) is None:
            print(f"{case.key}: not explained")
            continue
        right += cause in diagnosis.causes if cause else not diagnosis.causes
        false_advice += bool(diagnosis.causes) and not cause
        named, source = ", ".join(diagnosis.causes) or "none", cases["explained_by"][case.key]
        print(f"{case.key}: {named} (known: {cause or 'none'}), from {source}")
    yield f"the right cause for {right} of {len(CAUSES)} (target 11)", right >= 11
    yield f"advice for {false_advice} well-tuned kernels (target 0)", not false_advice
    each_s = added_s / len(CAUSES)
    yield f"{each_s:.2f} s added to a case (target 1.5)", each_s < 1.5
    change = (cases["time_s"] / plain["time_s"] - 1).abs().median(skipna=False)
    yield f"time_s differs by {change:.1%} in the median case (target 1%)", change < 0.01


def against_peer(cases: pd.DataFrame, ncu: str, folder: Path) -> Verdicts:
    agreed = 0
    profiled = peer.profile(
        ncu, list(CAUSES), [peer.TIME, *peer.SHARES.values()], folder / "sol.log"
    )
    for case, kernels in zip(CAUSES, profiled, strict=True):
        ours, theirs = cases["bound_by"][case.key], peer.bound_by(kernels)
        # It looks at one kernel at a time, and so calls a tiny one latency-bound.
        agreed += ours.replace("launch", "latency") == theirs
        print(f"{case.key}: bound by {ours or 'nothing known'}; Nsight Compute: {theirs}")
    yield f"bound_by agrees on {agreed} of {len(CAUSES)} (target 10)", agreed >= 10
    # Alone, this metric takes one pass, so no replay disturbs the cache.
    profiled = peer.profile(ncu, list(BEYOND_THE_CACHE), [peer.BYTES], folder / "bytes.log")
    for case, kernels in zip(BEYOND_THE_CACHE, profiled, strict=True):
        error = cases["dram_bytes"][case.key] / kernels[peer.BYTES].sum() - 1
        yield f"{case.key}: dram_bytes is off by {error:+.1%} (target 5%)", abs(error) <= 0.05


def energy(folder: Path) -> Verdicts:
    config = write_config(folder / "energy.yaml", [COPY, CUBLAS_HALF])
    run(config, timed := folder / "energy.csv", "--force")
    copies = (shutil.copy(timed, folder / f"energy{number}.csv") for number in range(5))
    # Resuming explains the rows in a new process, without checking and timing them again.
    runs = [run(config, copy, "--resume", "--explain")[0]["energy_j"] for copy in copies]
    for key, joules in pd.concat(runs, axis="columns").iterrows():
        spread = (joules / joules.median() - 1).abs().max(skipna=False)
        text = f"{key}: {joules.median():.4g} J, five runs within {spread:.1%} (target 3%)"
        yield text, spread <= 0.03


def verdicts(parts: set[str], ncu: str, folder: Path) -> Verdicts:
    if parts & {"causes", "peer"}:
        config = write_config(folder / "cases.yaml", list(CAUSES))
        # Whichever run came first would also pay for compiling the kernels.
        run(config, folder / "plain.csv", "--force")
        cases, explained_s = run(config, folder / "explained.csv", "--force", "--explain")
        plain, plain_s = run(config, folder / "plain.csv", "--force")
        yield from causes(plain, cases, explained_s - plain_s)
        if "peer" in parts:
            yield from against_peer(cases, ncu, folder)
    if "energy" in parts:
        yield from energy(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="causes,peer,energy")
    parser.add_argument("--ncu", default="ncu")
    parser.add_argument("--keep", metavar="FOLDER", type=Path)
    flags = parser.parse_args()
    parts = set(flags.parts.split(","))
    if not parts <= {"causes", "peer", "energy"}:
        parser.error("--parts takes causes, peer and energy")
    if "peer" in parts and not shutil.which(flags.ncu):
        parser.error("Nsight Compute was not found. Give --ncu, or leave out the part `peer`.")
    if not shutil.which("nvidia-smi"):
        parser.error("This needs an NVIDIA GPU.")
    all_hold = True
    with tempfile.TemporaryDirectory() as scratch:
        (folder := flags.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for text, holds in verdicts(parts, flags.ncu, folder):
            print(f"{'holds ' if holds else 'MISSED'} {text}", flush=True)
            all_hold &= holds
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
