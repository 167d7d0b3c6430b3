"""The report of a soak test: drift, throttling and wrong results, by device."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from gpubench.analysis.soak import Endurance
from gpubench.render.tables.layout import (
    counted,
    label,
    print_columns,
    print_heading,
    print_wrapped,
)


def print_soak(cards: Sequence[Endurance], console: Console) -> None:
    print_heading("Soak", console, "drift is the last third of the rounds against the first")
    for card in cards:
        where = " ".join(filter(None, [card.host, card.device_id]))
        print_wrapped(label(card.device, "cyan") + label(f" · {where}", "dim"), console)
        lines = {"results": _results(card), "drift": _drift(card), "throttling": _throttling(card)}
        print_columns([[Text(f"  {name}"), text] for name, text in lines.items()], console)


def _results(card: Endurance) -> Text:
    text = Text(f"{card.results:,} in {counted(card.rounds, 'round')}: ")
    text += Text(f"{card.wrong:,} wrong", "bold red" if card.wrong else "green")
    if card.wrong:
        text += label(f" (first {card.first_wrong})")
    return text + Text(", ") + Text(f"{card.failed:,} failed", "bold red" if card.failed else "")


def _drift(card: Endurance) -> Text:
    if card.drifts.empty:
        return Text("unknown: no case has two clean rounds. Give it a longer --duration.", "yellow")
    text = Text(f"{card.drifts.median():+z.1%} in time")
    if len(card.drifts) > 1:
        worst = f"at worst {card.drifts.iloc[0]:+z.1%}, {card.drifts.index[0]}"
        text += label(f" (median of {len(card.drifts):,} cases); {worst}")
    return text


def _throttling(card: Endurance) -> Text:
    heat = "" if card.hottest_c is None else f"; at most {card.hottest_c:.0f} C"
    if card.throttled:
        reasons = f" ({', '.join(card.throttle_reasons)})" * bool(card.throttle_reasons)
        return label(f"in {counted(card.throttled, 'result')}{reasons}{heat}", "yellow")
    return Text(f"none{heat}") if heat else Text("unknown: this device has no telemetry", "dim")
