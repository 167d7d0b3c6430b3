"""Runs the gate for real on configs/ci.yaml: unchanged it must pass, with more work it must fail.

python benchmarks/gate_check.py
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpubench.errors import ExitCode

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
DEFINITION = "def softsign_in_place(x, out):\n"
# Enough to stand out on a shared machine, whose own speed may halve from one round to the next.
MORE_WORK = DEFINITION + "    for _ in range(19):\n        once(x, out)\n    once(x, out)\n\n\n"


def gate(tree: Path, expected: ExitCode, *args: str) -> bool:
    print(f"$ gpubench {' '.join(args)}", flush=True)
    code = subprocess.run([sys.executable, "-m", "gpubench", *args], cwd=tree).returncode
    print(f"exit {code}, expected {int(expected)}\n", flush=True)
    return code == expected


def main(folder: Path) -> int:
    base, branch = folder / "base", folder / "branch"
    for tree in (base, branch):
        tree.mkdir()
        for name in ("ci.yaml", "ci_op.py"):
            shutil.copy(CONFIGS / name, tree)
    # The sides take turns, so a machine that slows down meanwhile slows both.
    unchanged = gate(
        branch, ExitCode.OK, "run", "ci.yaml", "--against", "../base", "-o", "same.csv"
    )

    op = branch / "ci_op.py"
    source = op.read_text(encoding="utf-8")
    op.write_text(source.replace(DEFINITION, MORE_WORK + "def once(x, out):\n"), encoding="utf-8")
    red = ExitCode.REGRESSION
    caught = gate(branch, red, "run", "ci.yaml", "--baseline", "same.csv", "-o", "slow.csv")
    agrees = gate(branch, red, "compare", "same.csv", "slow.csv")
    return 0 if unchanged and caught and agrees else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
