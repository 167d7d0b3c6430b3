"""Numbers as spreadsheets and other tools write them, in any locale."""

import math
import re
from collections.abc import Iterable

_ABSENT = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "–", "—"}
_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0", "wahr", "vrai", "verdadero"), 1.0)
_TRUTH |= dict.fromkeys(("false", "no", "0", "0.0", "falsch", "faux", "falso"), 0.0)


def _form(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{grouping}'’ \xa0\u202f]\d{{3}})+"
    return re.compile(rf"([-+]?)({whole})(?:[{mark}](\d*))?(e[-+]?\d+)?", re.ASCII)


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    values = {}
    for mark, form in _FORMS.items():
        if (match := form.fullmatch(cell.strip().lower())) and (match[2] or match[3]):
            sign, whole, fraction, exponent = match.groups("")
            values[mark] = float(f"{sign}{re.sub(r'[^0-9]', '', whole)}.{fraction}{exponent}")
    return values


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell proves: 0,5 does, and 1,234 does not."""
    proofs = (readings(cell.removesuffix("%")) for cell in cells)
    return {mark for values in proofs if len(values) == 1 for mark in values}


def parse_number(cell: str, mark: str | None) -> float:
    """`mark` is the file's decimal mark, if it is known. Raises ValueError with the cause."""
    text = cell.strip().lower()
    if text in _ABSENT:
        return math.nan
    if text in ("inf", "infinity"):
        return math.inf
    values = readings(text)
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    if not values:
        raise ValueError("is not a number. Write it without a unit, as in 1.5e-06")
    if mark is None:
        low, high = sorted(values.values())
        raise ValueError(f"may be {low:g} or {high:g}. Write it as {low:.3e} or {high:.0f}")
    return values[mark]


def parse_share(cell: str, mark: str | None) -> float:
    """As `parse_number`, and 5% is 0.05."""
    text = cell.strip()
    return parse_number(text[:-1], mark) / 100 if text.endswith("%") else parse_number(text, mark)


def parse_truth(cell: str) -> float:
    text = cell.strip().lower()
    if text in _ABSENT:
        return math.nan
    if text not in _TRUTH:
        raise ValueError("is neither true nor false")
    return _TRUTH[text]


def last_place(cell: str) -> float:
    """What one unit of a number's last digit is worth: 0.01 for 1.25, and 1e6 for 1.34E+08."""
    digits, _, exponent = cell.strip().lower().partition("e")
    decimals = re.search(r"[.,](\d*)$", digits)
    return float(f"1e{int(exponent or 0) - (len(decimals[1]) if decimals else 0)}")
