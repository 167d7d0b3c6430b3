"""Which card of the baseline stands for which card of the candidate."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple, TypeVar

import pandas as pd

from gpubench.errors import InputError

_Key = TypeVar("_Key")


class Card(NamedTuple):
    """A card as one backend sees it: another API may name it differently, or give it no id."""

    backend: str
    device: str
    host: str
    device_id: str


def cards_of(cases: pd.DataFrame) -> list[Card]:
    """The card of each row."""
    return list(map(cache(Card), *(cases[name].tolist() for name in Card._fields)))


def pair_cards(
    baseline: Iterable[Card], candidate: Iterable[Card], across_devices: bool
) -> dict[Card, Card]:
    """The baseline's card for each of the candidate's that has one.

    Raises InputError where one model has taken another's place, unless that is wanted.
    """
    before, after = set(baseline), set(candidate)
    pairs = {card: card for card in before & after}
    # A card that moved to another host; the only one of its model on a host; the only one at all.
    keys: list[Callable[[Card], Hashable]] = [
        lambda card: (card.backend, card.device, card.device_id),
        lambda card: (card.backend, card.device, card.host),
        lambda card: (card.backend, card.device),
    ]
    for key in keys:
        olds, news = _grouped(before, key), _grouped(after, key)
        taken = set(pairs.values())
        for shared in olds.keys() & news.keys():
            (old, *other_olds), (new, *other_news) = olds[shared], news[shared]
            if not (other_olds or other_news or old in taken or new in pairs):
                pairs[new] = old
    return pairs | _pair_other_models(before, after, across_devices)


def _pair_other_models(before: set[Card], after: set[Card], wanted: bool) -> dict[Card, Card]:
    olds, news = _without_models_of(before, after), _without_models_of(after, before)
    pairs: dict[Card, Card] = {}
    for backend in sorted(olds.keys() & news.keys()):
        old, *others = olds[backend]
        sides = f"The baseline is of {old.device} and the candidate of {news[backend][0].device}"
        if not wanted:
            raise InputError(
                f"{sides}, so their times say nothing of a regression. Record a baseline on "
                "this model, or pass --across-devices to compare them all the same."
            )
        if others:
            raise InputError(
                f"{sides}, but the baseline has {len(others) + 1} cards to choose from. "
                "With --across-devices, give a baseline of one card."
            )
        pairs |= dict.fromkeys(news[backend], old)
    return pairs


def _without_models_of(cards: set[Card], others: set[Card]) -> dict[str, list[Card]]:
    known = {(card.backend, card.device) for card in others}
    unknown = (card for card in cards if card.device and (card.backend, card.device) not in known)
    return _grouped(unknown, lambda card: card.backend)


def _grouped(cards: Iterable[Card], key: Callable[[Card], _Key]) -> dict[_Key, list[Card]]:
    groups = defaultdict(list)
    for card in sorted(cards):
        groups[key(card)].append(card)
    return groups
