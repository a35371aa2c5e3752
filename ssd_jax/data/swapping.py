"""Replaces values in pairs such as name[Aromi], so that a model must read them from its prompt."""

import random
import re
from collections.abc import Sequence

from ssd_jax.config.sections import DataConfig
from ssd_jax.data.pairs import Pair
from ssd_jax.utils.errors import InputError

_ONSETS = [*"bcdfghjklmnprstvwyz" * 2, *re.findall("..", "brchcldrflgrphplqushstthtrwh"), "x"]
_VOWELS = [*"aeiou" * 4, *re.findall("..", "aieaeeiaooou"), "y"]
_CODAS = [""] * 24 + [*"bdgklmnprstxz", *re.findall("..", "ckllndngntrdrnshssstth")]


class Swapper:
    """Replaces each value that a response spells out with a random one, on both sides."""

    def __init__(self, config: DataConfig, pairs: Sequence[Pair]) -> None:
        self._made_up_share, self._values = config.made_up_values, {}
        for field in map(str.strip, config.swap_fields.split(",")):
            found = map(_attribute(field).search, (pair.prompt for pair in pairs))
            self._values[field] = sorted({each[2] for each in found if each})
            if not self._values[field]:
                raise InputError(f"data.swap_fields has {field!r}, and no prompt has {field}[...].")
        words = {word for pair in pairs for word in re.findall(r"\w{3,}", pair.text.lower())}
        self._words = sorted(words)

    def __call__(self, pair: Pair, rng: random.Random) -> Pair:
        prompt, text = pair
        for field, choices in self._values.items():
            if not (found := _attribute(field).search(prompt)):
                continue
            new = rng.choice(choices)
            if self._made_up_share and rng.random() < self._made_up_share:
                new = self._made_up(new, rng)
            spelled = re.compile(rf"(?<!\w){re.escape(found[2])}(?!\w)", re.I)
            before, after = prompt[: found.start(2)], prompt[found.end(2) :]
            # If either value is elsewhere in the prompt too, the text may mean that other one.
            if spelled.search(text) and not spelled.search(before + after) and new not in prompt:
                prompt, text = before + new + after, new.join(spelled.split(text))
        return Pair(prompt, text)

    def _made_up(self, real: str, rng: random.Random) -> str:
        """A value with as many words as a real one, of which it keeps some, such as "The"."""
        words = real.split() or [real]
        surely_new = rng.randrange(len(words))
        for number in range(len(words)):
            if number == surely_new or rng.random() < 0.5:
                is_word = self._words and rng.random() < 0.3
                new = rng.choice(self._words) if is_word else _syllables(rng)
                words[number] = new.capitalize() if words[number][:1].isupper() else new
        return " ".join(words)


def _syllables(rng: random.Random) -> str:
    parts = [rng.choice(x) for _ in range(rng.randint(1, 3)) for x in (_ONSETS, _VOWELS, _CODAS)]
    return "".join(parts[len(parts) > 3 and rng.random() < 0.25 :])  # some open with a vowel


def _attribute(field: str) -> re.Pattern[str]:
    return re.compile(rf"((?:^|,)\s*{re.escape(field)}\[)([^\]]+)\]")
