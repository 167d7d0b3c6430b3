"""A comparison for a pull request or a job summary."""

import math
from collections.abc import Sequence

from gpubench.analysis.compare import Comparison
from gpubench.render import markdown
from gpubench.render.console import printable
from gpubench.render.gate import wording
from gpubench.units import format_seconds

_FIGURES = ("change", "interval", "baseline", "candidate", "threshold")
_LONGEST_REASON = 200  # GitHub refuses a comment of over 65,536 characters


def to_markdown(comparison: Comparison) -> str:
    rows, rest = wording.notable_cases(comparison)
    blocks = [
        f"### gpubench {wording.OUTCOMES[comparison.exit_code]}: {wording.headline(comparison)}",
        _list("Changed in the environment", wording.environment_lines(comparison)),
        _list("By device", wording.card_lines(comparison)),
        _table(rows),
        rest,
        _commands([row["command"] for row in rows if row["command"]]),
        _list(
            "Too noisy for their threshold, with the smallest slowdown they could show",
            wording.noisy_lines(comparison),
        ),
        *map(markdown.escape, wording.notes(comparison)),
    ]
    return "\n\n".join(block.rstrip("\n") for block in blocks if block) + "\n"


def _list(title: str, lines: Sequence[str]) -> str:
    items = "".join(f"\n- {markdown.escape(line)}" for line in lines)
    return items and f"**{title}**\n{items}"


def _table(rows: Sequence[wording.Row]) -> str:
    if not rows:
        return ""
    header = ["verdict", "case", *_FIGURES, "note"]
    return markdown.table(header, map(_cells, rows), right=_FIGURES)


def _cells(row: wording.Row) -> list[str]:
    compared = not math.isnan(row["change"])
    times = (row["baseline_s"], row["candidate_s"])
    reason = wording.reason(row)
    return [
        row["label"],
        row["title"],
        wording.signed(row["change"]) if compared else "",
        wording.interval(row),
        *("" if math.isnan(time) else format_seconds(time) for time in times),
        wording.share(row["threshold"]) if compared else "",
        reason[:_LONGEST_REASON] + "…" * (len(reason) > _LONGEST_REASON),
    ]


def _commands(commands: Sequence[str]) -> str:
    # Indented, since a case's name could close a fence.
    lines = "".join(f"    {line}\n" for line in printable("\n".join(commands)).splitlines())
    return lines and f"<details><summary>Run a case alone</summary>\n\n{lines}\n</details>"
