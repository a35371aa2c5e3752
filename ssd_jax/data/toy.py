"""A generated corpus of tiny stories.

Each story names its animal, and the thing that it finds, twice. So a reader can see at a glance
whether a model has learned to agree with itself, within a block and across blocks.
"""

import random

_ANIMALS = ("fox", "heron", "badger", "goat", "rabbit", "crow", "frog", "mouse")
_MOODS = ("sleepy", "curious", "hungry", "cheerful", "shy", "brave")
_THINGS = ("key", "lantern", "coin", "map", "bell", "feather", "boot", "spoon")
_PLACES = ("by the river", "under a bridge", "in the orchard", "behind the mill", "on the hill")
_TIMES = ("One morning", "At dusk", "After the rain", "Late one night")
_OPENINGS = (
    "{time}, a {mood} {animal} found a {thing} {place}.",
    "A {mood} {animal} saw a {thing} {place}.",
    "{time}, a {animal} dug up a {thing} {place}.",
)
_ENDINGS = (
    "The {animal} carried the {thing} home.",
    "The {animal} hid the {thing} until spring.",
    "The {thing} was too heavy, so the {animal} left it.",
    "Nobody wanted the {thing}, so the {animal} kept it.",
)


def toy_corpus(size: int) -> list[str]:
    pick = random.Random(0).choice
    return [
        f"{pick(_OPENINGS)} {pick(_ENDINGS)}".format(
            time=pick(_TIMES),
            mood=pick(_MOODS),
            animal=pick(_ANIMALS),
            thing=pick(_THINGS),
            place=pick(_PLACES),
        )
        for _ in range(size)
    ]
