"""The three classifiers of noisy latents: their labels, their heads and log p(c | x_t).

Each encodes the labels c that are asked of a text as an integer array, `asked`, in the same way
for training and for control. An array of zeros asks for nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from ssd_jax.config.sections import ModelConfig
from ssd_jax.data.labels import Labelled
from ssd_jax.data.targets import Target, field_key, squeezed
from ssd_jax.data.trees import Span
from ssd_jax.nn.layers import linear
from ssd_jax.nn.rope import apply_rope
from ssd_jax.utils.errors import InputError

Hidden = Float[Array, "length width"]
Asked = Int[np.ndarray, " asked"]
_MOST_LISTED = 60


def _find(name: str, known: Sequence[str], what: str) -> int:
    """Returns the index of `name` in `known`, ignoring case and spacing if none is exact."""
    alike = [index for index, each in enumerate(known) if squeezed(each) == squeezed(name)]
    if not alike:
        more = f", and {len(known) - _MOST_LISTED} more" * (len(known) > _MOST_LISTED)
        listed = ", ".join(filter(None, known[:_MOST_LISTED]))
        raise InputError(f"there is no {what} {name!r}. There are: {listed}{more}")
    return known.index(name) if name in known else alike[0]


class Task(Protocol):
    """A classifier's head, and its encoding of the labels of training texts and of targets."""

    def __init__(self, config: ModelConfig, labels: Sequence[str], rngs: nnx.Rngs) -> None: ...

    @staticmethod
    def labels_in(texts: Iterable[Labelled]) -> list[str]: ...

    def of_text(self, text: Labelled) -> Asked:
        """Encodes all the labels of a training text."""

    def of_target(self, target: Target) -> Asked: ...

    def log_probability(self, hidden: Hidden, asked: Int[Array, " asked"]) -> Float[Array, ""]: ...


class Attributes(nnx.Module):
    """A softmax over each field's values. The label "food=" says that a text has no food."""

    def __init__(self, config: ModelConfig, labels: Sequence[str], rngs: nnx.Rngs) -> None:
        self.pairs = tuple(tuple(label.split("=", 1)) for label in labels)
        self.fields = tuple(dict.fromkeys(field for field, _ in self.pairs))
        self.output = linear(config, config.width, len(labels), rngs)

    @staticmethod
    def labels_in(texts: Iterable[Labelled]) -> list[str]:
        pairs = {pair for text in texts for pair in text.attributes.items()}
        return sorted({f"{field}={each}" for field, value in pairs for each in ("", value)})

    def of_text(self, text: Labelled) -> Asked:
        pairs = ((field, text.attributes.get(field, "")) for field in self.fields)
        return np.array([1 + self.pairs.index(pair) for pair in pairs])

    def of_target(self, target: Target) -> Asked:
        asked, by_key = np.zeros(len(self.fields), int), {field_key(x): x for x in self.fields}
        for name, wanted in target.attributes.items():
            index = _find(by_key.get(field_key(name), name), self.fields, "field")
            field = self.fields[index]
            values = [value for owner, value in self.pairs if owner == field]
            asked[index] = 1 + self.pairs.index((field, values[_find(wanted, values, field)]))
        return asked

    def log_probability(self, hidden: Hidden, asked: Int[Array, " asked"]) -> Float[Array, ""]:
        # A value is stated in a few words, so a soft maximum over positions finds it.
        logits = jax.nn.logsumexp(self.output(hidden).astype(jnp.float32), axis=0)
        owned = np.equal.outer(self.fields, [field for field, _ in self.pairs])
        totals = jax.nn.logsumexp(jnp.where(owned, logits[None], -1e30), axis=1)
        return jnp.sum(logits[asked - 1] - totals, where=asked > 0)


class Tags(nnx.Module):
    """A softmax at each position. Its first class is for the start, the end and padding."""

    def __init__(self, config: ModelConfig, labels: Sequence[str], rngs: nnx.Rngs) -> None:
        self.labels, self.length = tuple(labels), config.max_length
        self.output = linear(config, config.width, 1 + len(labels), rngs)

    @staticmethod
    def labels_in(texts: Iterable[Labelled]) -> list[str]:
        return sorted({tag for text in texts for tag in text.parse.tags})

    def of_text(self, text: Labelled) -> Asked:
        return self._encoded(map(self.labels.index, text.parse.tags))

    def of_target(self, target: Target) -> Asked:
        asked = self._encoded(_find(tag, self.labels, "tag") for tag in target.tags)
        return asked * bool(target.tags)

    def _encoded(self, tags: Iterable[int]) -> Asked:
        return np.array([1, *(2 + tag for tag in tags), *[1] * self.length][: self.length])

    def log_probability(self, hidden: Hidden, asked: Int[Array, " asked"]) -> Float[Array, ""]:
        each = jax.nn.log_softmax(self.output(hidden).astype(jnp.float32))
        return jnp.vdot(each, jax.nn.one_hot(asked - 1, each.shape[1]))


class Chart(nnx.Module):
    """A logit for each span and label, from its end states (Global Pointer, Su et al. 2022).

    `asked` is a word count, then (first, last, label) for each span that is present. Every other
    span within that many words is absent. The count is a tree's length, or 0 for spans alone.
    """

    _RANK, _SPANS_PER_WORD, _PRIOR = 16, 4, -4.0

    def __init__(self, config: ModelConfig, labels: Sequence[str], rngs: nnx.Rngs) -> None:
        self.labels, self.length = tuple(labels), config.max_length
        self.ends = linear(config, config.width, 2 * len(labels) * self._RANK, rngs)

    @staticmethod
    def labels_in(texts: Iterable[Labelled]) -> list[str]:
        return sorted({span.label for text in texts for span in text.parse.spans})

    def of_text(self, text: Labelled) -> Asked:
        return self._encoded(len(text.parse.words), text.parse.spans)

    def of_target(self, target: Target) -> Asked:
        words, _, spans = target.tree or ([], [], [])
        return self._encoded(len(words), [*spans, *target.spans])

    def _encoded(self, count: int, spans: Sequence[Span]) -> Asked:
        rows = {(i + 1, j + 1, _find(label, self.labels, "label")) for i, j, label in spans}
        asked = np.zeros((self._SPANS_PER_WORD * self.length, 3), int)
        if len(rows) > len(asked):
            raise InputError(f"there are over {len(asked)} spans")
        asked[: len(rows)] = np.reshape(sorted(rows), (-1, 3))
        return np.append(count, asked)

    def log_probability(self, hidden: Hidden, asked: Int[Array, " asked"]) -> Float[Array, ""]:
        count, (firsts, lasts, labels) = asked[0], asked[1:].reshape(-1, 3).T
        places = jnp.arange(self.length)
        ends = self.ends(hidden).reshape(self.length, -1, self._RANK).swapaxes(0, 1)
        opening, closing = jnp.split(apply_rope(ends.astype(jnp.float32), places, self.length), 2)
        logits = opening @ closing.mT + self._PRIOR

        is_there = jnp.zeros(logits.shape, bool).at[labels, firsts, lasts].set(firsts > 0)
        first, last = places[None, :, None], places[None, None, :]
        is_decided = is_there | ((first > 0) & (first <= last) & (last <= count))
        return jnp.sum(jax.nn.log_sigmoid(jnp.where(is_there, logits, -logits)), where=is_decided)


TASKS: dict[str, type[Task]] = {"attribute": Attributes, "pos": Tags, "span": Chart}
# The classifier that each control needs.
TASK_OF = {"attribute": "attribute", "pos": "pos", "tree": "span", "span": "span"}
