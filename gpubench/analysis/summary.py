"""A profile's rounds, combined into one row for each case on each card."""

import numpy as np
import pandas as pd

from gpubench.analysis.rows import CARD, MAD_TO_SIGMA, WORST_FIRST
from gpubench.model import Status

_TIMES = ["time_s", "wall_s", "first_call_s", "noise"]
_RATES = ["gb_per_s", "gflop_per_s"]


def combine_rounds(frame: pd.DataFrame) -> pd.DataFrame:
    """One row for each case, api and card, in the order of their first rows.

    A case that failed in any round has that round's status and reason, and no times or rates.
    Otherwise its times, rates and `noise` are medians over the rounds, its flags are those of any
    round, `max_error` is the largest, and the other columns are the first round's. Added:

    rounds                  how many rounds the case has
    time_min_s, time_max_s  its quickest and slowest round
    spread                  `noise`, or the spread between rounds where that is larger
    """
    frame = frame.reset_index(drop=True)
    group = frame.groupby(["case", "api", *CARD], sort=False).ngroup()
    severity = frame["status"].map({status.value: rank for rank, status in enumerate(WORST_FIRST)})
    cases = frame.loc[severity.astype(int).groupby(group).idxmin()].reset_index(drop=True)

    is_ok = cases["status"] == Status.OK.value
    timed = frame[is_ok.to_numpy()[group.to_numpy()] & (frame["status"] == Status.OK.value)]
    case_of = group[timed.index]
    rounds = timed.groupby(case_of)
    deviation = (timed["time_s"] / rounds["time_s"].transform("median") - 1).abs()
    between = (MAD_TO_SIGMA * deviation.groupby(case_of).median()).where(rounds.size() > 1)

    cases[_TIMES] = rounds[_TIMES].median().reindex(cases.index)
    # The rate at the median time, which for an even number of rounds is not the median rate.
    cases[_RATES] = 1 / (1 / timed[_RATES]).groupby(case_of).median().reindex(cases.index)
    return cases.assign(
        flags=_all_flags(frame["flags"], group).reindex(cases.index, fill_value=""),
        max_error=rounds["max_error"].max().reindex(cases.index).fillna(cases["max_error"]),
        samples_s=cases["samples_s"].where(is_ok, ""),
        rounds=group.value_counts(),
        time_min_s=rounds["time_s"].min(),
        time_max_s=rounds["time_s"].max(),
        spread=np.fmax(cases["noise"], between.reindex(cases.index)),
    )


def _all_flags(flags: "pd.Series[str]", group: "pd.Series[int]") -> "pd.Series[str]":
    found: dict[int, dict[str, None]] = {}
    for number, text in zip(group[flags != ""], flags[flags != ""], strict=True):
        found.setdefault(number, {}).update(dict.fromkeys(text.split()))
    return pd.Series({number: " ".join(names) for number, names in found.items()}, dtype=str)
