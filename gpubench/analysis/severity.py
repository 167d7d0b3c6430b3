"""What a case's `verdict`, `status` and `floor` mean for the exit code."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from gpubench.analysis.change import Verdict
from gpubench.errors import ExitCode
from gpubench.model import Status


def exit_codes(
    cases: pd.DataFrame, strict: bool = False, allow_missing: Iterable[str] = ()
) -> np.ndarray:
    verdict = cases["verdict"]
    missing = (verdict == Verdict.MISSING).to_numpy(copy=True)
    globs = [glob for pattern in allow_missing for glob in (pattern, f"{pattern}/*")]
    missing[missing] = [
        not any(key == glob or fnmatchcase(key, glob) for glob in globs)
        for key in cases.loc[missing, "case"].tolist()
    ]
    slow = [Verdict.SLOWER, Verdict.UNCLEAR] if strict else [Verdict.SLOWER]
    return np.select(
        [
            cases["status"] == Status.WRONG,
            missing | (verdict == Verdict.FAILED) | (cases["floor"] == "unmeasured"),
            verdict.isin(slow) | (cases["floor"] == "missed"),
        ],
        [ExitCode.WRONG, ExitCode.INCOMPLETE, ExitCode.REGRESSION],
        ExitCode.OK,
    )


def is_notable(cases: pd.DataFrame) -> pd.Series:
    return ~cases["verdict"].isin([Verdict.SAME, Verdict.NEW]) | (cases["exit_code"] > 0)


def worst_first(cases: pd.DataFrame) -> pd.DataFrame:
    rank = cases["verdict"].map({verdict: rank for rank, verdict in enumerate(Verdict)})
    passes, right = cases["exit_code"] == ExitCode.OK, cases["status"] != Status.WRONG
    order = np.lexsort((-cases["change"].abs(), rank, right, passes))
    return cases.iloc[order].reset_index(drop=True)
