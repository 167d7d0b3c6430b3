"""The wording of figures, flags and answers, which the terminal and the report share."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas as pd

from gpubench.analysis.breakeven import Basis, BreakEven, Crossing, Point
from gpubench.analysis.levels import Level
from gpubench.analysis.ranking import LINK, MEMORY
from gpubench.analysis.roofline import COMPUTE
from gpubench.analysis.rows import DEVICE, is_product
from gpubench.model import Flag
from gpubench.spec import parse_settings
from gpubench.store.describe import split_params
from gpubench.units import format_bytes, format_seconds, three_digits

DeviceNames = dict[tuple[Any, ...], str]

_FLAG_MEANINGS: dict[str, str] = {
    Flag.NOISY: "the samples vary widely; try a quieter machine or more --rounds",
    Flag.THROTTLED: "the device ran below its top clock",
    Flag.CONTENDED: "another process was using the device in one or more rounds",
    Flag.ABOVE_PEAK: "more than the hardware can do, so the time cannot be trusted",
    Flag.LAUNCH_BOUND: "mostly the cost of a launch",
    Flag.CACHE_RESIDENT: "the data may come from a cache, not from memory",
    Flag.ZERO_COPY: "the device shares the host's memory, so no link was crossed",
    Flag.UNCHECKED: "there is no reference to check against",
    Flag.WEAK_CHECK: "the check would pass some wrong answers too; see the notes",
    Flag.FASTER_ON_REPEATS: "quicker on inputs that it has seen, so timed on new ones",
    Flag.STILL_WARMING: "still getting faster when the warm-up ended; set a longer `warmup`",
    Flag.SAMPLED_CHECK: "checked by checksums and sampled rows",
    Flag.CLOCK_MISMATCH: "the device's clock is off, so the host's was used",
    Flag.SYNCHRONIZES: "the call waits for the device, and the time includes that",
    Flag.OTHER_STREAM: "the call works on a stream of its own, so the host timed it",
}
LEVEL_HEADINGS = ("level", "size", "latency", "bandwidth", "working sets")
_BASIS_MARKS = {Basis.MEASURED: "", Basis.INTERPOLATED: " *", Basis.EXTRAPOLATED: " **"}
_IRREGULAR_MARK = " !"
_TOO_NOISY = "too noisy"


def device_names(cases: pd.DataFrame) -> DeviceNames:
    """Each device's model, with its host and id where they tell it from others of that model."""
    devices = cases[DEVICE].drop_duplicates()
    several_hosts = devices.groupby("device")["host"].transform("nunique") > 1
    on_one_host = devices.duplicated(["device", "host"], keep=False)
    names = {}
    for key, by_host, by_id in zip(
        devices.itertuples(index=False, name=None), several_hosts, on_one_host, strict=True
    ):
        host, device, device_id = key
        where = f"{host if by_host else ''} {device_id[:12] if by_id else ''}".strip()
        names[key] = f"{device} [{where}]" if where else device
    return names


def with_labels(cases: pd.DataFrame) -> pd.DataFrame:
    """Adds `workload_label` and `tuning_label`, of the params that are away from their default."""

    @cache
    def label(params: str, tuning: str, of_tuning: bool) -> str:
        tuned = parse_settings(tuning)
        settings = split_params(params).items()
        return " ".join(text for name, text in settings if (name in tuned) == of_tuning)

    pairs = list(zip(cases["params"].tolist(), cases["tuning"].tolist(), strict=True))
    return cases.assign(
        workload_label=pd.array([label(*pair, False) for pair in pairs], str),
        tuning_label=pd.array([label(*pair, True) for pair in pairs], str),
    )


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


def level_texts(level: Level) -> tuple[str, ...]:
    """Under LEVEL_HEADINGS. A size is an estimate, and so gets two digits."""
    size = "-"
    if level.size_bytes:
        unit = 1 << (20 if level.size_bytes >= 1 << 20 else 10)
        size = f"{float(f'{level.size_bytes / unit:.2g}'):g} {format_bytes(unit).split()[1]}"
    return (
        level.name,
        size,
        format_seconds(level.latency_s),
        byte_rate(level.gb_per_s) if level.gb_per_s else "-",
        f"{format_bytes(level.first_bytes)} to {format_bytes(level.last_bytes)}",
    )


def break_even_texts(answer: BreakEven) -> tuple[str, str, str]:
    """The break-even size without and with transfers, and how many operations repay those."""
    resident = _crossing_text(answer, answer.resident, "")
    if (crossing := answer.transferred) is None:
        return resident, "not measured", ""
    largest = answer.points[-1]
    to_pay = f"never at {_size(answer, largest)}"
    if not largest.is_clear(transferred=False) or max(largest.doubts) >= 1:
        to_pay = _TOO_NOISY
    elif largest.ops_to_pay:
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
        "Too noisy: the rows vary too much to judge which is faster; try more --rounds.": (
            _TOO_NOISY in texts
        ),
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
    if crossing.too_noisy:
        return _TOO_NOISY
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
    if all(len(dims) > 1 and len(set(dims)) == 1 for dims in shapes):
        return f"N={point.shape.partition('x')[0]}"
    return point.shape if is_product(point.dims) else format_bytes(point.size_bytes)


def flag_meaning(flag: str) -> str:
    return _FLAG_MEANINGS.get(flag, "a flag of another tool or version")


def rate(value: float) -> str:
    if math.isnan(value):
        return ""
    if value >= 0.1:
        return three_digits(value)
    return f"{value:.3f}" if value >= 0.001 else "<.001"


def noise(share: float) -> str:
    if math.isnan(share):
        return ""
    return f"±{share:.1%}" if share < 0.0995 else f"±{share:.0%}"


def as_shown(value: float) -> float:
    """Rounded as it is printed, so that a ratio agrees with the figures beside it."""
    return float(three_digits(value).replace(",", ""))


def seconds_as_shown(seconds: float) -> float:
    return as_shown(seconds) if seconds >= 1 else float(f"{seconds:.3g}")


def ratio(factor: float) -> str:
    return "" if math.isnan(factor) else f"{three_digits(factor)}×"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def share_of_peak(share: float) -> str:
    if math.isnan(share):
        return ""
    return f"{share:.0%}" if share > 0.005 else "<1%"


def other_bound(case: Any, *, shows_flops: bool) -> str:
    """The case's `peak_bound`, if its share is not of the rate that is shown beside it."""
    # Under 1% of one peak is under 1% of both.
    is_other = case.peak_share > 0.005 and (case.peak_bound == COMPUTE) != shows_flops
    return str(case.peak_bound) if is_other else ""


def best_share(best: Any, adjective: str = "") -> str:
    """For a row of `best_rates`, such as "77% of peak" or "85% of memory peak"."""
    bound = other_bound(best, shows_flops=best.measure not in (MEMORY, LINK))
    share = share_of_peak(best.peak_share)
    return share and " ".join(filter(None, [share, "of", adjective, bound, "peak"]))


def size(case: Any) -> str:
    """An operand's bytes if they are a round figure, and otherwise the shape, which is exact."""
    if case.size_name:
        return str(case.size_name)
    if case.shape == "1" and not case.dims:  # an op that has no size
        return ""
    if cube := re.fullmatch(r"([0-9]+)x\1x\1", case.shape):
        return f"{cube[1]}^3"
    if not re.fullmatch(r"[0-9]{1,19}", case.shape):
        return str(case.shape)
    if case.size_bytes >= 1024:
        unit = 1024 ** ((int(case.size_bytes).bit_length() - 1) // 10)
        step = unit // 2 if case.size_bytes < 100 * unit else unit  # three digits show 1.5 MiB
        if case.size_bytes % step == 0:
            return format_bytes(case.size_bytes)
    return f"{int(case.shape):,}" + (" B" if case.dtype == "uint8" else "")
