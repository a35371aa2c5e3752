"""Off-the-shelf sequence classifiers: as judges of finished text, and as guides."""

import logging
import operator
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ssd_jax._caches import keep_compiled_programs
from ssd_jax._config import DTYPE, check_value
from ssd_jax._errors import InputError
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.bridge import build_bridge
from ssd_jax.guidance.guide import Draft, Guide, Push
from ssd_jax.nn.layers import project
from ssd_jax.nn.padding import padded_batches
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.nn.text_models import SequenceClassifier
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source

log = logging.getLogger(__name__)


class _Aim(struct.PyTreeNode):
    label: Int[Array, ""]
    away: Bool[Array, ""]
    independent: bool = struct.field(pytree_node=False)

    def log_probability(self, logits: Float[Array, " labels"]) -> Float[Array, ""]:
        """Of the label, or of its absence. By the log odds, which stay exact near certainty."""
        others = jnp.arange(len(logits)) != self.label
        odds = logits[self.label]
        if not self.independent:
            odds -= jax.nn.logsumexp(logits, where=others)
        return jax.nn.log_sigmoid(jnp.where(self.away, -odds, odds))


class _Reader(struct.PyTreeNode):
    """A classifier that reads a language model's tokens."""

    network: SequenceClassifier
    table: Float[Array, "vocab width"]  # the classifier's embedding of each of the model's tokens
    wrapping: Int[Array, "2"]  # the classifier's own first and last token
    start_id: Int[Array, ""]  # the model's
    aim: _Aim

    def embed(self, probs: Float[Array, "block vocab"]) -> Float[Array, "block width"]:
        return project(probs, self.table, self.network.config.dtype)


def _score_block(draft: Draft) -> Float[Array, ""]:
    reader = draft.params
    block = reader.embed(draft.probs)
    return reader.aim.log_probability(reader.network(block, jnp.ones(len(block), bool)))


def _score_in_context(draft: Draft) -> Float[Array, ""]:
    reader, size = draft.params, len(draft.probs)
    first, last = reader.network.word_table[reader.wrapping]
    text = jnp.vstack([first, reader.table[draft.context], reader.embed(draft.probs), last])

    room, place = reader.network.config.max_length - size - 2, jnp.arange(len(draft.context))
    seen = (place < draft.context_length) & (place >= draft.context_length - room)
    seen &= (place > 0) | (draft.context != reader.start_id)  # `first` stands for that one
    present = jnp.pad(seen, (1, size + 1), constant_values=True)
    return reader.aim.log_probability(reader.network(text, present))


@jax.jit
def _logits(
    network: SequenceClassifier,
    tokens: Int[Array, "batch length"],
    present: Bool[Array, "batch length"],
) -> Float[Array, "batch labels"]:
    return jax.vmap(network)(network.word_table[tokens], present)


class Classifier:
    """A RoBERTa, BERT or DistilBERT sequence classifier, by Hub id or folder.

    `dtype` is that of the arithmetic. "bfloat16" suits accelerators.
    """

    def __init__(self, name: str | os.PathLike[str], *, dtype: str = "float32") -> None:
        check_value("dtype", dtype, str, DTYPE)
        keep_compiled_programs()
        pretrained = read_pretrained(Source(name), "sequence classifier", dtype)
        self.labels = pretrained.labels
        self._name, self._tokenizer = str(name), pretrained.tokenizer
        self._network = with_matrices_as(pretrained.network(), dtype)
        self._independent = pretrained.independent_labels
        self._tables: dict[str, Array] = {}  # by the definition of the model's tokenizer

    def logits(self, texts: Sequence[str]) -> Float[np.ndarray, "texts labels"]:
        """A text that is longer than the classifier's window keeps its end."""
        if isinstance(texts, str):
            raise InputError("logits takes a list of texts.")
        tokenizer, window = self._tokenizer, self._network.config.max_length
        rows = [
            [tokenizer.start_id, *ids[2 - window :], tokenizer.end_id]
            for ids in tokenizer.encode(texts)
        ]
        logits = np.zeros((len(rows), len(self.labels)), np.float32)
        for indices, tokens, present in padded_batches(rows, window):
            logits[indices] = np.asarray(_logits(self._network, tokens, present))[: len(indices)]
        return logits

    def guide(
        self, label: str | int, *, away: bool = False, context: bool = True, **settings: Any
    ) -> Guide:
        """Steers toward `label`, a name in any letter case or an index, or `away` from it.

        With `context=False` the classifier sees the block alone and no special tokens, as in the
        authors' code. `settings` are `Guide`'s: `strength` or `weight`, `during` and `every`.
        """
        aim = _Aim(jnp.int32(self._index(label)), jnp.bool(away), self._independent)
        return ClassifierGuide(self, aim, context, **settings)

    def _has_labels(
        self, texts: Sequence[str], labels: Sequence[str | int]
    ) -> Bool[np.ndarray, " texts"]:
        wanted, logits = [self._index(label) for label in labels], self.logits(texts)
        if self._independent:
            return logits[np.arange(len(texts)), wanted] > 0
        return logits.argmax(axis=1) == wanted

    def _index(self, label: str | int) -> int:
        numbers = [str(index) for index in range(len(self.labels))]
        folded = [name.casefold() for name in self.labels]
        if isinstance(label, str):
            spellings = [(label, list(self.labels)), (label.casefold(), folded), (label, numbers)]
        else:
            spellings = [(str(operator.index(label)), numbers)]
        for spelling, names in spellings:
            if spelling in names:
                return names.index(spelling)
        known = ", ".join(f"{name} ({index})" for index, name in enumerate(self.labels))
        raise InputError(f"{self._name} has no label {label!r}. Its labels are: {known}.")

    def _table_for(self, tokenizer: Tokenizer) -> Float[Array, "vocab width"]:
        if tokenizer.definition not in self._tables:
            table = self._network.word_table[...]
            if tokenizer.pieces == self._tokenizer.pieces:
                table = table[: tokenizer.vocab_size]
            else:
                bridge = build_bridge(tokenizer, self._tokenizer, np.asarray(table, np.float32))
                table = jnp.asarray(bridge.table, table.dtype)
                log.warning(
                    f"{self._name} has another tokenizer, so it guides through a bridge. "
                    f"{bridge.exact.mean():.0%} of the model's {tokenizer.vocab_size:,} tokens "
                    "map exactly, and the others are approximated."
                )
            self._tables[tokenizer.definition] = table
        return self._tables[tokenizer.definition]


class ClassifierGuide(Guide):
    def __init__(self, classifier: Classifier, aim: _Aim, context: bool, **settings: Any) -> None:
        super().__init__(_score_in_context if context else _score_block, **settings)
        self._classifier, self._aim, self._context = classifier, aim, context

    def _bind(self, tokenizer: Tokenizer, block_size: int, steps: int) -> Push:
        classifier, theirs = self._classifier, self._classifier._tokenizer
        room = classifier._network.config.max_length - 2 * self._context
        if block_size > room:
            raise InputError(f"block_size can be at most {room} with {classifier._name}.")
        reader = _Reader(
            network=classifier._network,
            table=classifier._table_for(tokenizer),
            wrapping=jnp.array([theirs.start_id, theirs.end_id]),
            start_id=jnp.int32(tokenizer.start_id),
            aim=self._aim,
        )
        push = super()._bind(tokenizer, block_size, steps)
        return push.replace(params=reader, trims_context=self._context)

    def _judge(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        logits = jnp.asarray(self._classifier.logits(texts))
        return np.asarray(jax.vmap(self._aim.log_probability)(logits))
