"""What `Classifier` and `Embedder` share: reading texts and pairs of texts, and making guides."""

import functools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.config.rules import check_value
from ssd_jax.config.sections import DTYPE
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.encoders.bridge import build_bridge
from ssd_jax.guidance.encoders.confidence import default_confidence
from ssd_jax.guidance.encoders.reader import (
    Goal,
    LabelGoal,
    TokenReader,
    Wrapping,
    score_block,
    score_in_context,
)
from ssd_jax.guidance.guide import Guide, from_classifier
from ssd_jax.guidance.text_score import TextScore
from ssd_jax.nn.few_positions import for_input_gradients
from ssd_jax.nn.padding import packed_rows
from ssd_jax.nn.precision import in_full_precision, with_matrices_as
from ssd_jax.nn.text_models import TextEncoder
from ssd_jax.nn.weights import weights_of
from ssd_jax.storage.architectures import Task
from ssd_jax.storage.pretrained import longest_input, read_pretrained
from ssd_jax.storage.source import Source
from ssd_jax.storage.stored import checksum
from ssd_jax.utils.caches import keep_compiled_programs
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

Texts = Sequence[str | Sequence[str]]  # each a text, or a pair of texts
Pairing = tuple[str | None, ...]  # what is read, with None for the generated text
ALONE: Pairing = (None,)


def _embedded(network: TextEncoder, second_type: Array, typed: Int[Array, "length 2"]) -> Array:
    """Embeds pairs of a token and its type. The network itself adds the first type."""
    return network.word_table[typed[:, 0]] + typed[:, 1:] * second_type[None]


@jax.jit
@in_full_precision
def _outputs(
    network: TextEncoder,
    second_type: Float[Array, " width"],
    typed: Int[Array, "length 2"],
    members: Bool[Array, "texts length"],
) -> Float[Array, "texts outputs"]:
    return network.read_packed(_embedded(network, second_type, typed), members)


@jax.jit
def _scores(goal: Goal, outputs: Float[Array, "texts outputs"]) -> Float[Array, " texts"]:
    return jax.vmap(goal.score)(outputs)


class PretrainedEncoder:
    """A frozen RoBERTa, BERT or DistilBERT that gives one vector for a text."""

    def __init__(self, source: Source, task: Task, dtype: str) -> None:
        check_value("dtype", dtype, str, DTYPE)
        keep_compiled_programs()
        pretrained = read_pretrained(source, task, dtype)
        self.name, self.tokenizer, self.head = str(source), pretrained.tokenizer, pretrained.head
        self.network = with_matrices_as(pretrained.network(), dtype)
        self._window = longest_input(source, task, self.network.config.max_length)
        self._second_type = jnp.asarray(pretrained.second_type)
        self._tables: dict[str, Array] = {}  # by the definition of the model's tokenizer

    def outputs(self, texts: Texts, keep_end: bool = True) -> Float[np.ndarray, "texts outputs"]:
        """Reads each text or pair. One that is too long is cut in its longer part."""
        encoded = map(self.tokenizer.encode, _checked(texts))
        rows = [self._typed(self._fitted(parts, keep_end)) for parts in encoded]
        outputs = np.zeros((len(rows), self.network.output_size), np.float32)
        for indices, typed, members in packed_rows(rows):
            found = _outputs(self.network, self._second_type, typed, members)
            outputs[indices] = np.asarray(found)[: len(indices)]
        return outputs

    def guide(
        self,
        goal: Goal,
        pairing: Pairing,
        context: bool,
        confidence: float | None = None,
        **settings: Any,
    ) -> Guide:
        if pairing != ALONE and not context:
            raise InputError("A pair of texts needs special tokens, so it can't be block-only.")
        wrapping = self._wrapping(pairing)

        def score_texts(texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
            read = [[text if x is None else x for x in pairing] for text in _listed(texts)]
            outputs = self.outputs(read)
            filled = np.pad(outputs, ((0, -len(outputs) % 64), (0, 0)))  # to compile seldom
            return np.asarray(_scores(goal, filled))[: len(outputs)]

        reader = functools.partial(self._reader, goal, wrapping, context)
        guide = Guide(score_in_context if context else score_block, **settings)
        if isinstance(goal, LabelGoal):
            met_at = math.log(confidence or default_confidence(score_texts))
        elif confidence:
            raise InputError(f"{self.name} gives a score and no label, so it takes no confidence.")
        else:
            met_at = math.inf
        score = TextScore(f"of {self.name}", score_texts, lambda: self.checksum, met_at)
        fields = {"text_score": score, "params_for": reader, "reads_context": context}
        return from_classifier(guide, checksum=score.checksum, **fields)

    @functools.cached_property
    def checksum(self) -> int:
        return checksum(weights_of(self.network))

    def _typed(self, parts: Sequence[Sequence[int]]) -> Int[np.ndarray, "length 2"]:
        """The tokens of one text or two, among their special tokens, each with its type."""
        template = self.tokenizer.template(len(parts))
        return np.array(
            [
                (token, kind)
                for part, special, kind in template
                for token in ([special] if part is None else parts[part])
            ],
            np.int32,
        ).reshape(-1, 2)

    def _fitted(self, parts: list[list[int]], keep_end: bool) -> list[list[int]]:
        room = self._window - len(self._typed([[]] * len(parts)))
        shorter = min(map(len, parts)) if len(parts) == 2 else 0
        most = room - min(shorter, room // 2 + room % 2)
        return [part[max(len(part) - most, 0) :] if keep_end else part[:most] for part in parts]

    def _wrapping(self, pairing: Pairing) -> Wrapping:
        typed = self._typed([[-1] if x is None else self.tokenizer.encode(x) for x in pairing])
        if len(typed) > self._window // 2:
            raise InputError(
                f"The other text of the pair has {len(typed):,} tokens, "
                f"and {self.name} has room for {self._window // 2}."
            )
        at, rows = typed[:, 0].argmin(), np.asarray(self.network.word_table[...])[typed[:, 0]]
        types = typed[:, 1:] * np.asarray(self._second_type)
        embedded = rows.astype(np.float32) + types
        return Wrapping(*map(jnp.asarray, (embedded[:at], types[at], embedded[at + 1 :])))

    def _reader(
        self,
        goal: Goal,
        wrapping: Wrapping,
        context: bool,
        tokenizer: Tokenizer,
        block_size: int,
        pools: bool,
    ) -> TokenReader:
        room = self._window - context * (len(wrapping.before) + len(wrapping.after))
        if block_size > room:
            raise InputError(f"block_size can be at most {room} with {self.name}.")
        table = self._table_for(tokenizer)
        start = jnp.int32(tokenizer.start_id)
        return TokenReader(self._network_of_guides, table, wrapping, start, goal, pools)

    @functools.cached_property
    def _network_of_guides(self) -> TextEncoder:
        return for_input_gradients(self.network)

    def _table_for(self, tokenizer: Tokenizer) -> Float[Array, "vocab width"]:
        """Returns the encoder's embedding of each of `tokenizer`'s tokens, cached."""
        if tokenizer.definition not in self._tables:
            table = self.network.word_table[...]
            if tokenizer.pieces == self.tokenizer.pieces:
                table = table[: tokenizer.vocab_size]
            else:
                bridge = build_bridge(tokenizer, self.tokenizer, np.asarray(table, np.float32))
                table = jnp.asarray(bridge.table, table.dtype)
                log.warning(
                    f"{self.name} has another tokenizer, so it guides through a bridge. "
                    f"{bridge.exact.mean():.0%} of the model's {tokenizer.vocab_size:,} tokens "
                    "map exactly, and the others are approximated."
                )
            self._tables[tokenizer.definition] = table
        return self._tables[tokenizer.definition]


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(f"Give a list of texts, and not {texts!r:.40}.")
    return list(texts)


def _checked(texts: Texts) -> list[list[str]]:
    """Makes each entry a list of one text or two."""
    entries = [
        list(each) if isinstance(each, tuple | list | np.ndarray) else [each]
        for each in _listed(texts)
    ]
    for parts in entries:
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise InputError(f"Each entry must be a text or a pair of texts, not {parts!r:.60}.")
    return entries
