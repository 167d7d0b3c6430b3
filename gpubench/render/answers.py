"""Break-even sizes, ceilings and transfer fits, in the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from gpubench.analysis.breakeven import BreakEven, break_even
from gpubench.analysis.roofline import BOUNDS, LAUNCH, SCOPES, ceilings, limits
from gpubench.analysis.summary import CARD, combine_rounds
from gpubench.analysis.transfers import fit_transfers
from gpubench.analysis.typical import gpus_first, typical_cards
from gpubench.render import phrases
from gpubench.render.console import plain

# A sweep with fewer sizes was not made to find a break-even or a fit. The report has them anyway.
_SIZES_OF_A_SWEEP = 4


def print_answers(frame: pd.DataFrame, console: Console) -> None:
    """Each answer that the profile holds the rows for, after an empty line."""
    everything = combine_rounds(frame)
    cases = typical_cards(everything)
    names = phrases.card_names(everything)
    _print_limits(cases, names, console)
    _print_fits(cases, names, console)
    _print_break_even(cases, names, console)


def _print_limits(cases: pd.DataFrame, names: phrases.CardNames, console: Console) -> None:
    roofs = ceilings(cases)
    shown = roofs[roofs["reached"] & (roofs["bound"] != LAUNCH)][CARD].drop_duplicates()
    if shown.empty:
        return
    roofs = gpus_first(roofs.merge(shown))
    judged = limits(cases, roofs)
    shares = {
        bound: dict(list(judged[judged["bound"] == bound].groupby(SCOPES[bound])["share"]))
        for bound in BOUNDS
    }
    rows = []
    unreached = set()
    for card, of_card in roofs.groupby(CARD, sort=False):
        name = names[card]
        for roof in of_card.itertuples():
            bound = str(roof.bound)
            share = shares[bound].get(tuple(getattr(roof, axis) for axis in SCOPES[bound]))
            if share is not None:
                figures = [phrases.ceiling_text(roof), f"{len(share):,}", _percent_range(share)]
            elif roof.reached:
                figures = [phrases.ceiling_text(roof), "0", ""]
            else:
                figures = ["not reached", "", ""]
                unreached.add(bound)
            rows.append([name, phrases.ceiling_name(roof), *figures])
            name = ""
    headings = ["device", "bound by", "ceiling", "cases", "how close"]
    _print_table("What limits the cases, by each device's best", headings, rows, console)
    if unreached:
        console.print(plain(phrases.unreached_note(unreached), "dim"))


def _percent_range(shares: "pd.Series[float]") -> str:
    low, high = f"{100 * shares.min():.0f}", f"{100 * shares.max():.0f}"
    return f"{high}%" if low == high else f"{low}–{high}%"


def _print_fits(cases: pd.DataFrame, names: phrases.CardNames, console: Console) -> None:
    fits = fit_transfers(cases)
    fits = fits[fits["sizes"] >= _SIZES_OF_A_SWEEP]
    for card, of_card in fits.groupby(CARD, sort=False):
        rows = [
            [f"{fit.backend} {fit.op} {fit.host_memory}", *phrases.fit_texts(fit)]
            for fit in of_card.itertuples()
        ]
        title = f"Transfers on {names[card]}, fitted over sizes"
        _print_table(title, ["transfer", "latency", "bandwidth", "worst misfit"], rows, console)


def _print_break_even(cases: pd.DataFrame, names: phrases.CardNames, console: Console) -> None:
    answers = [answer for answer in break_even(cases) if _was_asked(answer)]
    by_device: dict[str, list[BreakEven]] = defaultdict(list)
    for answer in answers:
        kind = ", a CPU device" if answer.device_type == "cpu" else ""
        name = names[answer.host, answer.device, answer.device_id]
        by_device[f"{name} ({answer.backend}{kind})"].append(answer)
    for device, found in by_device.items():
        usual = Counter(answer.impl for answer in found).most_common(1)[0][0]
        rows = [[_label(answer, usual), *phrases.break_even_texts(answer)] for answer in found]
        headings = [f"op (impl {usual})", "data on device", "with transfers", "ops to pay"]
        _print_table(f"Break-even against the CPU: {device}", headings, rows, console)
    if answers:
        console.print(plain(" ".join(phrases.break_even_notes(answers)), "dim"))


def _label(answer: BreakEven, usual_impl: str) -> str:
    impl = "" if answer.impl == usual_impl else answer.impl
    return " ".join(filter(None, [answer.op, answer.dtype, impl, answer.params]))


def _was_asked(answer: BreakEven) -> bool:
    pageable = answer.link is not None and answer.link.host_memory == "pageable"
    return pageable or len(answer.points) >= _SIZES_OF_A_SWEEP


def _print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], console: Console
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(plain, row))
    console.print()
    console.print(plain(title, "bold"))
    console.print(table)
