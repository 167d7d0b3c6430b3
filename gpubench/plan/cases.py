"""A case with everything that the run needs to know of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpubench.model import DATA, Case


@dataclass(frozen=True)
class CaseLimits:
    threshold: float | None = None  # 0.05 is 5%
    min_gb_per_s: float | None = None
    min_gflop_per_s: float | None = None
    max_time_s: float | None = None


@dataclass(frozen=True)
class PlannedCase:
    case: Case
    family: str
    size_bytes: int  # of one operand, the largest
    seed: int
    api: str | None  # vulkan, metal or rocm, where the backend is held to one
    required: bool  # its backend was asked for by name
    devices: tuple[str, ...]  # `best`, `all`, an index, a UUID or part of a name
    rounds: int | None
    timeout_s: float
    budget_s: float
    limits: CaseLimits = CaseLimits()


def collapsed(cases: Iterable[PlannedCase]) -> list[PlannedCase]:
    """Each case once, with the most that any of its sweeps asks for."""
    by_key: dict[str, list[PlannedCase]] = {}
    for new in cases:
        kept = by_key.setdefault(new.case.key, [])
        for index, old in enumerate(kept):
            if old.api == new.api or None in (old.api, new.api):
                kept[index] = _merged(old, new)
                break
        else:
            kept.append(new)
    return [each for kept in by_key.values() for each in kept]


def in_running_order(cases: list[PlannedCase]) -> list[PlannedCase]:
    """Family by family, small before large, and cases that share their inputs side by side."""
    families = list(dict.fromkeys(each.family for each in cases))
    places = {family: place for place, family in enumerate(families)}

    def place(each: PlannedCase) -> tuple[object, ...]:
        case = each.case
        data = str(dict(case.params).get(DATA.name, ""))
        return places[each.family], each.size_bytes, case.shape, case.dtype, each.seed, data

    return sorted(cases, key=place)


def _merged(old: PlannedCase, new: PlannedCase) -> PlannedCase:
    return replace(
        old,
        api=old.api or new.api,
        required=old.required or new.required,
        devices=tuple(dict.fromkeys(old.devices + new.devices)),
        rounds=max(old.rounds or 0, new.rounds or 0) or None,
        timeout_s=max(old.timeout_s, new.timeout_s),
        budget_s=max(old.budget_s, new.budget_s),
    )
