"""The conditions that a card ran under, and how two cards' conditions differ."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import mode

import pandas as pd

from gpubench.analysis.rows import has_flag
from gpubench.model import Flag

Settings = dict[str, str | float]

_TEXTS = {"driver": "driver", "api": "API", "blas": "BLAS"}
# Links and clocks drop while a card idles, so the highest reading is the one to go by.
_NUMBERS = {
    "power_limit_w": "power limit (W)",
    "pcie_generation": "PCIe generation",
    "pcie_width": "PCIe width",
    "sm_clock_mhz": "SM clock (MHz)",
    "memory_clock_mhz": "memory clock (MHz)",
    "threads": "threads",
}
_SWITCHES = {"on_battery": "on battery", "parallel": "run in parallel"}
# Where any row has one of these, its times mean something else, or less, than they did.
_FLAGS = {
    "throttled": [Flag.THROTTLED],
    "unchecked results": [Flag.UNCHECKED],
    "rates above the hardware's peak": [Flag.ABOVE_PEAK],
    "timed by the host": [Flag.CLOCK_MISMATCH, Flag.OTHER_STREAM],
}
_CLOCK_WANDER = 0.03


@dataclass(frozen=True)
class Difference:
    setting: str
    usual: str  # the baseline's value, or the peers'
    found: str


def settings_by_card(profile: pd.DataFrame, card: Sequence[Hashable]) -> dict[Hashable, Settings]:
    """What was recorded for each card, given the card of each row."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(card))}
    keys = list(numbers)
    rows = profile[[*_TEXTS, *_NUMBERS, *_SWITCHES, "versions"]].assign(
        card=[numbers[key] for key in card],
        **{name: has_flag(profile, *flags) for name, flags in _FLAGS.items()},
    )
    settings: dict[Hashable, Settings] = {key: {} for key in keys}
    for number, name, value in (*_texts(rows), *_numbers(rows)):
        settings[keys[number]][name] = value
    return settings


def usual_settings(cards: Sequence[Settings]) -> Settings:
    """The middle value of each number, and the commonest of each text."""
    values = defaultdict(list)
    for settings in cards:
        for name, value in settings.items():
            values[name].append(value)
    return {name: _usual(found) for name, found in values.items()}


def differences(usual: Mapping[str, str | float], found: Settings) -> list[Difference]:
    """A setting that only one side recorded is not known to differ."""
    return [
        Difference(name, _written(usual[name]), _written(value))
        for name, value in found.items()
        if name in usual and _differs(name, usual[name], value)
    ]


def _usual(values: list[str | float]) -> str | float:
    ordered = sorted(values)
    return mode(ordered) if isinstance(ordered[0], str) else ordered[len(ordered) // 2]


def _texts(rows: pd.DataFrame) -> Iterator[tuple[int, str, str]]:
    values = defaultdict(set)
    for column in (*_TEXTS, "versions"):
        for card, text in rows[["card", column]].drop_duplicates().itertuples(index=False):
            if column == "versions":
                for library, _, version in (item.partition("=") for item in text.split()):
                    values[card, f"{library} version"].add(version)
            elif text:
                values[card, _TEXTS[column]].add(text)
    for (card, name), texts in sorted(values.items()):
        yield card, name, ", ".join(sorted(texts))


def _numbers(rows: pd.DataFrame) -> Iterator[tuple[int, str, str | float]]:
    switches = _SWITCHES | {name: name for name in _FLAGS}
    names = _NUMBERS | switches
    highest = rows[list(names)].astype(float).groupby(rows["card"]).max()
    for column, name in names.items():
        recorded = highest[column].dropna()
        for card, value in zip(recorded.index.tolist(), recorded.tolist(), strict=True):
            yield card, name, ("yes" if value else "no") if column in switches else value


def _differs(name: str, usual: str | float, found: str | float) -> bool:
    if name.endswith("(MHz)"):
        return abs(float(found) - float(usual)) > _CLOCK_WANDER * float(usual)
    return found != usual


def _written(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:g}"
