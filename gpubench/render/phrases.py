"""The wording of answers, which the terminal and the report share."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from gpubench.analysis.breakeven import BreakEven, Crossing, Point
from gpubench.analysis.rows import CARD
from gpubench.analysis.transfers import Basis
from gpubench.units import format_bytes, format_seconds, three_digits

CardNames = dict[tuple[Any, ...], str]

_BASIS_MARKS = {Basis.MEASURED: "", Basis.INTERPOLATED: " *", Basis.EXTRAPOLATED: " **"}
_IRREGULAR_MARK = " !"


def card_names(cases: pd.DataFrame) -> CardNames:
    """Each card's model, with its host and id as far as they tell it from others of that model."""
    cards = cases[CARD].drop_duplicates()
    several_hosts = cards.groupby("device")["host"].transform("nunique") > 1
    on_one_host = cards.duplicated(["device", "host"], keep=False)
    names = {}
    for card, by_host, by_id in zip(
        cards.itertuples(index=False, name=None), several_hosts, on_one_host, strict=True
    ):
        host, device, device_id = card
        where = f"{host if by_host else ''} {device_id[:12] if by_id else ''}".strip()
        names[card] = f"{device} [{where}]" if where else device
    return names


def flop_rate(gflop_per_s: float) -> str:
    if gflop_per_s >= 1000:
        return f"{three_digits(gflop_per_s / 1000)} TFLOP/s"
    return f"{three_digits(gflop_per_s)} GFLOP/s"


def byte_rate(gb_per_s: float) -> str:
    return f"{three_digits(gb_per_s)} GB/s"


def fit_texts(fit: Any) -> tuple[str, str, str]:
    """The latency, bandwidth and misfit of a row of `fit_transfers`."""
    return (
        "needs smaller sizes" if math.isnan(fit.latency_s) else format_seconds(fit.latency_s),
        "needs larger sizes" if math.isnan(fit.gb_per_s) else byte_rate(fit.gb_per_s),
        "2 sizes only" if math.isnan(fit.misfit) else f"{fit.misfit:.0%}",
    )


def break_even_texts(answer: BreakEven) -> tuple[str, str, str]:
    """With the data on the device; with transfers; how many operations pay for the transfers."""
    resident = _crossing_text(answer, answer.resident, "")
    if (crossing := answer.transferred) is None:
        return resident, "not measured", ""
    largest = answer.points[-1]
    to_pay = f"never at {_size(answer, largest)}"
    if largest.ops_to_pay:
        to_pay = f"{largest.ops_to_pay:,} at {_size(answer, largest)}{_BASIS_MARKS[largest.basis]}"
    return resident, _crossing_text(answer, crossing, _BASIS_MARKS[crossing.basis]), to_pay


def break_even_notes(answers: Sequence[BreakEven]) -> list[str]:
    """What the marks in these answers mean."""
    texts = [text for answer in answers for text in break_even_texts(answer)]
    marks = {f" {word}" for text in texts for word in text.split()}
    links = [answer.link for answer in answers if answer.link and answer.transferred]
    notes = {
        "Sizes are one operand's; N is a matrix's side.": any("N=" in text for text in texts),
        "Ops to pay: how many in a row earn back one upload and download.": bool(links),
        "* Transfer times interpolated.": _BASIS_MARKS[Basis.INTERPOLATED] in marks,
        "** Transfer times extrapolated.": _BASIS_MARKS[Basis.EXTRAPOLATED] in marks,
        "! Also ahead at some smaller size.": _IRREGULAR_MARK in marks,
        "Each direction is taken as half a round trip.": any(
            link.from_round_trips for link in links
        ),
        "Only pinned transfers were measured; ordinary arrays move more slowly.": any(
            link.host_memory == "pinned" for link in links
        ),
        "`gpubench run --breakeven` measures the transfers that this needs.": (
            len(links) < len(answers) or any(link.host_memory == "pinned" for link in links)
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _crossing_text(answer: BreakEven, crossing: Crossing, mark: str) -> str:
    if crossing.above is None:
        text = "not in this range"
    elif crossing.below is None:
        text = f"already at {_size(answer, crossing.above)}"
    else:
        upper = _size(answer, crossing.above).removeprefix("N=")
        text = f"{_size(answer, crossing.below)} to {upper}"
    return text + mark + (_IRREGULAR_MARK if crossing.is_irregular else "")


def _size(answer: BreakEven, point: Point) -> str:
    shapes = [each.shape.split("x") for each in answer.points]
    if all(len(sides) > 1 and len(set(sides)) == 1 for sides in shapes):
        return f"N={point.shape.partition('x')[0]}"
    return point.shape if answer.op == "matmul" else format_bytes(point.size_bytes)
