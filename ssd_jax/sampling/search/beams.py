"""Chooses which partial sentences to keep, in a beam search for one that has the required words.

As in dynamic beam allocation (Post and Vilar 2018), a text competes only with those that owe as
many required tokens. Otherwise the texts that put the words off would always look likeliest.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ssd_jax.config.rules import NOT_NEGATIVE, POSITIVE, between, setting
from ssd_jax.sampling.search.base import Search


class Beam(NamedTuple):
    tokens: tuple[int, ...]
    state: int  # in the constraints' automaton
    owed: float  # the fewest tokens that would meet the constraints
    loss: float = 0.0
    surprise: float = 0.0
    parent: int = 0  # the index of the beam that it goes on from


class Beams(Search):
    """Writes the sentence that has the required words by a search of `beams` partial texts."""

    draws: int = setting(
        6, POSITIVE, "Each beam tries so many drawn tokens, besides those of required words."
    )
    pace: int = setting(
        7, POSITIVE, "A beam is dropped once it has so many free tokens for each required one."
    )
    token_bonus: float = setting(
        1.5, NOT_NEGATIVE, "A text's merit is its log-probability, plus this for each new token."
    )
    margin: float = setting(
        3.0, NOT_NEGATIVE, "The search goes on while a beam's merit is so near the best sentence's."
    )
    finalists: int = setting(16, POSITIVE, "So many of the best sentences are read again.")
    rereading: float = setting(
        0.75, between(0, 1), "The share of a finalist's loss that is from that second reading."
    )

    def merit(self, beam: Beam) -> float:
        """Without the bonus, a list of the bare words would win. A loop must earn none."""
        return self.token_bonus * len(set(beam.tokens)) - beam.loss

    def chosen(self, finalists: Sequence[Beam], bare_losses: Sequence[float]) -> Beam:
        """`bare_losses` are after only the prompt's last line.

        A model copies words that its prompt lists even where they make no sense, and it is a
        better judge of sense without that list.
        """
        merits = [
            self.merit(each) + self.rereading * (each.loss - bare)
            for each, bare in zip(finalists, bare_losses, strict=True)
        ]
        return finalists[merits.index(max(merits))]

    def on_pace(self, beam: Beam, first: Beam) -> bool:
        paid = max(first.owed - beam.owed, 0)
        return len(beam.tokens) - paid <= self.pace * (paid + 1)

    def kept(self, candidates: Sequence[Beam], count: int) -> list[Beam]:
        """Takes the likeliest candidate at each number of owed tokens, then the next, and so on."""
        seen: collections.Counter[float] = collections.Counter()
        ranked = []
        for each in sorted(candidates, key=lambda x: x.loss):
            ranked.append((seen[each.owed], each.owed, each))
            seen[each.owed] += 1
        return [each for *_, each in sorted(ranked)[:count]]
