"""Is everything there that a fleet should have?"""

from collections import Counter
from collections.abc import Collection, Iterator

import pandas as pd

from gpubench.model import Status


def absent_hosts(found: set[str], expected: int | Collection[str] | None) -> Iterator[str]:
    if isinstance(expected, int):
        if len(found) < expected:
            yield f"Results came from {len(found):,} of {expected:,} expected hosts."
        return
    # A list of nodes has `node7` where the node calls itself `node7.example.org`, or the reverse.
    whole = {host.lower() for host in found}
    short = {host.partition(".")[0] for host in whole}
    for host in sorted(expected or ()):
        name = host.lower()
        if name not in whole | short and name.partition(".")[0] not in whole:
            yield f"{host} is expected and has no results."


def hosts_short_of_gpus(cases: pd.DataFrame, expected: int) -> Iterator[str]:
    on_gpu = (cases["device_type"] != "cpu") & (cases["backend"] != "cpu")
    ran = cases[on_gpu & (cases["status"] != Status.SKIPPED)]
    cards = ran[["host", "device", "device_id"]].drop_duplicates()
    named = cards[cards["device_id"] != ""]
    counts = Counter(named.drop_duplicates(["host", "device_id"])["host"].tolist())
    # Rows without an id may be another API's view of a card that has one.
    nameless = Counter(cards.loc[cards["device_id"] == "", "host"].tolist())
    for host in sorted(cases["host"].unique()):
        if (count := counts[host] or nameless[host]) < expected:
            yield f"{host} has results for {count} of {expected} expected GPUs."
