"""Each case's threshold, and the floors and ceilings that need no baseline."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

from gpubench.units import format_seconds, three_digits

if TYPE_CHECKING:
    from gpubench.plan.rules import Rules

DEFAULT_THRESHOLD = 0.05

# limit: the figure that it bounds, and how to write either
_FLOORS: dict[str, tuple[str, Callable[[float], str]]] = {
    "min_gb_per_s": ("gb_per_s", lambda rate: f"{three_digits(rate)} GB/s"),
    "min_gflop_per_s": ("gflop_per_s", lambda rate: f"{three_digits(rate)} GFLOP/s"),
    "max_time_s": ("time_s", format_seconds),
}


def with_limits(
    cases: pd.DataFrame, rules: "Rules | None", threshold: float | None
) -> pd.DataFrame:
    """A tally's cases under the limits in force, with `floor` (none, met, missed or unmeasured)
    and `floor_note`. A threshold that nothing sets stays NaN."""
    cases = cases.copy()
    if rules is not None:
        _apply_rules(cases, rules)
    if threshold is not None:
        cases["threshold"] = threshold
    _check_floors(cases)
    return cases


def _apply_rules(cases: pd.DataFrame, rules: "Rules") -> None:
    sizes = sizes_by_case(cases)
    limits = {key: rules.limits(key, size) for key, size in sizes.items()}
    for name in ("threshold", *_FLOORS):
        values = [getattr(limits[key], name) for key in cases["case"].tolist()]
        cases[name] = pd.Series(values, index=cases.index, dtype=float)


def sizes_by_case(*tallied: pd.DataFrame) -> dict[str, int | None]:
    sizes = pd.concat(tallied).groupby("case")["size_bytes"].max()
    return {str(key): None if pd.isna(size) else int(size) for key, size in sizes.items()}


def _check_floors(cases: pd.DataFrame) -> None:
    limited = has_floor(cases) & (cases["rounds"] > 0)
    missed = pd.Series(False, index=cases.index)
    unmeasured = missed.copy()
    notes = [""] * len(cases)
    for name, (figure, write) in _FLOORS.items():
        limit, value = cases[name].to_numpy(), cases[figure].to_numpy()
        ceiling = name.startswith("max")
        beyond = value > limit if ceiling else value < limit
        absent = limited & cases[name].notna() & cases[figure].isna()
        side = "above the ceiling" if ceiling else "below the floor"
        for row in beyond.nonzero()[0]:
            notes[row] += f" {write(value[row])} is {side} of {write(limit[row])}."
        for row in absent.to_numpy().nonzero()[0]:
            notes[row] += f" It has no {figure} to hold to {name}: narrow that rule."
        missed |= beyond
        unmeasured |= absent
    floor = pd.Series("none", index=cases.index).mask(limited, "met")
    cases["floor"] = floor.mask(missed, "missed").mask(unmeasured, "unmeasured")
    cases["floor_note"] = pd.Series([note.strip() for note in notes], cases.index, dtype=str)


def has_floor(cases: pd.DataFrame) -> pd.Series:
    return cases[list(_FLOORS)].notna().any(axis=1)
