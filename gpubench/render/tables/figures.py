"""A case's figures and marks, as short as they can be said."""

import math
import re
from typing import Any

from rich.text import Text

from gpubench.model import Flag
from gpubench.units import format_bytes, three_digits

MARKS: dict[str, tuple[str, str]] = {
    Flag.NOISY: ("n", "the samples scatter; try a quieter machine or more --rounds"),
    Flag.THROTTLED: ("t", "the device ran below its top clock"),
    Flag.CONTENDED: ("o", "another process was computing on the card"),
    Flag.ABOVE_PEAK: ("!", "more than the hardware can do, so not to be trusted"),
    Flag.LAUNCH_BOUND: ("l", "mostly the cost of a launch"),
    Flag.CACHE_RESIDENT: ("c", "the data may come from a cache, not from memory"),
    Flag.ZERO_COPY: ("z", "no link was crossed"),
    Flag.UNCHECKED: ("u", "there is no reference to check against"),
    Flag.SAMPLED_CHECK: ("s", "checked by checksums and sampled rows"),
    Flag.CLOCK_MISMATCH: ("h", "the device's clock is off, so the host's was used"),
    Flag.SYNCHRONIZES: ("w", "the call waits for the device, and the time includes that"),
    Flag.OTHER_STREAM: ("x", "the call works on a stream of its own, so the host timed it"),
}
OTHER_MARK = ("?", "a flag of another tool or version")


def marks(case: Any) -> Text:
    letters = "".join(sorted({MARKS.get(flag, OTHER_MARK)[0] for flag in case.flags.split()}))
    parts = [Text(letters, "yellow")] if letters else []
    if case.place == 1:
        parts.append(Text("best", "bold green"))
    elif case.place > 1:
        parts.append(Text(f"#{case.place:.0f}"))
    return Text(" ").join(parts)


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


def speed_up(factor: float) -> str:
    if math.isnan(factor):
        return ""
    if factor < 0.005:
        return "<.01×"
    return f"{factor:.{0 if factor >= 9.95 else 1 if factor >= 0.995 else 2}f}×"


def share_of_peak(value: float, peak: float) -> str:
    if not (peak > 0 and value >= 0):
        return ""
    return f"{value / peak:.0%}" if value > 0.005 * peak else "<1%"


def size(case: Any) -> str:
    """An operand's bytes where they are a round figure, so that two shapes never read alike."""
    if case.op in ("launch", "peak_flops") and case.shape == "1":
        return ""
    if cube := re.fullmatch(r"([0-9]+)x\1x\1", case.shape):
        return f"{cube[1]}^3"
    if not re.fullmatch(r"[0-9]{1,19}", case.shape):
        return str(case.shape)
    if case.size_bytes >= 1024:
        unit = 1024 ** ((int(case.size_bytes).bit_length() - 1) // 10)
        if case.size_bytes % unit == 0:
            return format_bytes(case.size_bytes)
    return f"{int(case.shape):,}" + (" B" if case.dtype == "uint8" else "")
