"""One card to stand for many of its model, where an answer a card would bury the reader."""

import numpy as np
import pandas as pd

from gpubench.analysis.rows import CARD

_MOST_CARDS = 2


def typical_cards(cases: pd.DataFrame) -> pd.DataFrame:
    """The combined cases, with only the middle card of any model that has more than two."""
    on_cpu = cases["backend"] == "cpu"
    devices = _typical(cases[~on_cpu], hosts=set())
    # A device is compared with the CPU of its own host.
    cpus = _typical(cases[on_cpu], hosts=set(devices["host"]))
    return cases.loc[devices.index.union(cpus.index)]


def cards_by_model(cases: pd.DataFrame) -> "pd.Series[int]":
    """By the backend that saw the most: two APIs may give one card different ids."""
    cards = cases.loc[cases["device"] != "", [*CARD, "backend"]].drop_duplicates()
    seen = cards.groupby(["device", "backend"], sort=False).size()
    return seen.groupby("device", sort=False).max()


def gpus_first(cases: pd.DataFrame) -> pd.DataFrame:
    return cases.sort_values("device_type", ascending=False, kind="stable")


def _typical(cases: pd.DataFrame, hosts: set[str]) -> pd.DataFrame:
    card = cases.groupby(CARD).ngroup()
    peers = [cases["device"], cases["backend"]]
    crowded = card.groupby(peers).transform("nunique") > _MOST_CARDS
    if not crowded.any():
        return cases
    usual = cases.groupby(["device", "case"])["time_s"].transform("median")
    distance = pd.Series(np.log(cases["time_s"] / usual)).abs().groupby(card)
    wanted = cases["host"].isin(hosts)
    order = pd.DataFrame(
        {
            "elsewhere": ~wanted.groupby(card).any(),
            "lacking": -distance.count(),
            "distance": distance.mean(),
        }
    ).sort_values(["elsewhere", "lacking", "distance"])
    rank = card.map(pd.Series(range(len(order)), order.index))
    return cases[~crowded | wanted | (rank == rank.groupby(peers).transform("min"))]
