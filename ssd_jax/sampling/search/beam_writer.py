"""Writes a text by beams until a sentence has all the required words, and samples the rest."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Bool, Float, Int

from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.family import Model, Request
from ssd_jax.families.text_codec import encode_prompt
from ssd_jax.families.token_losses import losses_after
from ssd_jax.guidance.lexical.patterns import DONE
from ssd_jax.nn.few_positions import for_few_positions
from ssd_jax.nn.precision import in_full_precision, with_matrices_as
from ssd_jax.protocols import Codec, ContextCache, Continuation, Frame, NextTokenModel
from ssd_jax.sampling.batching import Batch, Writer
from ssd_jax.sampling.search.beams import Beam, Beams
from ssd_jax.sampling.watching import Watcher
from ssd_jax.utils.errors import InputError

_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}|\n")
_CACHE_STEP, _LEAST_ROOM = 64, 8  # in tokens. Each size of the cache is a compiled program.
_LAST_LINE = 32  # the most tokens of the prompt that a second reading has
_LIKELIEST = 256  # a beam draws among so many tokens, which spares it a sort of the vocabulary


class BeamWriter:
    def __init__(self, model: Model, request: Request, search: Beams, width: int) -> None:
        self._model, self._request, self._search, self._width = model, request, search, width

    @functools.cached_property
    def _network(self) -> NextTokenModel:
        model = self._model
        network = with_matrices_as(model.network, model.config.model.dtype)
        network = for_few_positions(network, self._width)
        return model.family.next_token_model(dataclasses.replace(model, network=network))

    def write(self, writer: Writer, wanted: Sequence[Continuation]) -> Iterator[Continuation]:
        automaton = jax.device_get(writer.guidance[-1])
        return (self._written(writer, automaton, text) for text in wanted)

    def _written(self, writer: Writer, automaton: Any, text: Continuation) -> Continuation:
        best, calls = self._searched(writer, automaton, text)
        ended = best.tokens[-1] in writer.codec.stop_tokens
        text = text.copy(tokens=list(best.tokens[: -1 if ended else None]), ended=ended)
        text.calls, text.scores = calls, {"loss": best.loss, "surprise": best.surprise}
        text.is_finished = ended or len(text.tokens) >= writer.codec.max_new_tokens
        if watcher := writer.watcher:  # which is shown only the chosen beam
            watcher.begin([text.copy(tokens=[], frames=text.frames)])
            for number, token in enumerate(best.tokens):
                watcher(Frame(text.prompt, text.sample, number, 0, [token]))
        writer.check(text)
        if not text.is_finished:
            *others, starts = writer.guidance_states
            rest: Any = {
                "codec": _After(writer.codec, _window(writer, text, best)),
                "guidance_states": (*others, np.full_like(starts, best.state)),
                "watcher": watcher and _Later(watcher, len(best.tokens)),
            }
            Batch(writer._replace(**rest), [text]).write()
        return text

    def _searched(self, writer: Writer, automaton: Any, text: Continuation) -> tuple[Beam, int]:
        """The best beam that ends a sentence or else the text, and the calls of all the beams."""
        search, rng = self._search, np.random.default_rng([writer.seed, text.prompt, text.sample])
        start = int(writer.guidance_states[-1][text.prompt])
        beams = [first := Beam((), start, float(automaton.owed[start]))]
        reader, calls = _Reader(self._network, writer, self._width), 0
        finished: list[Beam] = []
        for _ in range(writer.codec.max_new_tokens):
            if writer.watcher:  # which may stop the work
                writer.watcher.begin([text])
            log_probs, entropies = reader.read([_window(writer, text, x) for x in beams], beams)
            going: list[Beam] = []
            calls += len(beams)
            for index, beam in enumerate(beams):
                parent = beam._replace(parent=index)
                own = log_probs[index], entropies[index]
                for child, closes in self._children(automaton, text, parent, *own, rng):
                    (finished if closes else going).append(child)
            on_pace = [each for each in going if search.on_pace(each, first)]
            beams = search.kept(on_pace if on_pace or finished else going, self._width)
            to_beat = max(map(search.merit, finished), default=-np.inf) - search.margin
            if not any(search.merit(each) > to_beat for each in beams):
                break
        finalists = sorted(finished or beams, key=search.merit, reverse=True)[: search.finalists]
        return self._chosen(self._request.prompts[text.prompt], finalists), calls

    def _chosen(self, prompt: str, finalists: list[Beam]) -> Beam:
        model, (earlier, _, line) = self._model, prompt.rpartition("\n")
        if not (earlier.strip() and self._search.rereading) or model.responds:
            return finalists[0]
        start, *others = encode_prompt(model, line)
        contexts = [[start, *others[-_LAST_LINE:]]] * len(finalists)
        longest = max(len(each.tokens) for each in finalists)  # so that they share a batch
        rows = [np.resize(each.tokens, longest).tolist() for each in finalists]
        pairs = zip(finalists, losses_after(model, contexts, rows), strict=True)
        return self._search.chosen(finalists, [x[0, : len(each.tokens)].sum() for each, x in pairs])

    def _children(
        self,
        automaton: Any,
        text: Continuation,
        beam: Beam,
        log_probs: Float[np.ndarray, " vocab"],
        entropy: float,
        rng: np.random.Generator,
    ) -> Iterator[tuple[Beam, bool]]:
        """Yields a beam with each token that is worth trying, and whether that ends its search."""
        tokenizer, written = self._model.tokenizer, len(beam.tokens)
        moves = automaton.moves[(written >= automaton.limits).sum(), beam.state]
        states, owed = moves[automaton.kinds], automaton.owed[moves][automaton.kinds]
        is_allowed = automaton.can_finish[written + 1, moves][automaton.kinds]
        prompt = "" if self._model.responds else self._request.prompts[text.prompt]
        if not written and tokenizer.cut_space(prompt):
            is_spaced = is_allowed & tokenizer.follows_a_space
            is_allowed = is_spaced if is_spaced.any() else is_allowed
        closes = (states == DONE) | (_ends_sentence(tokenizer) & (owed == 0))

        tokens = set(self._drawn(np.where(is_allowed, log_probs, -np.inf), rng))
        nearer = is_allowed & (owed < beam.owed)
        for among in (is_allowed & closes, *(nearer & (states == x) for x in {*states[nearer]})):
            if len(ids := np.flatnonzero(among)):
                tokens.add(int(ids[log_probs[ids].argmax()]))
        for token in sorted(tokens):
            loss = -float(log_probs[token])
            excess = max(loss - float(entropy) - self._search.max_surprise, 0)
            own = (*beam.tokens, token), int(states[token]), float(owed[token])
            yield Beam(*own, beam.loss + loss, beam.surprise + excess, beam.parent), closes[token]

    def _drawn(self, logits: Float[np.ndarray, " vocab"], rng: np.random.Generator) -> list[int]:
        """Draws without replacement, by the sampling settings. If they are greedy, the best."""
        settings, count = self._request.settings, min(_LIKELIEST, len(logits))
        ids = np.argpartition(-logits, count - 1)[:count]
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        ids = ids[np.isfinite(logits[ids])]
        if settings.temperature and settings.projection != "greedy":
            odds = np.exp(logits - logits.max())
            weights = np.where(odds >= settings.min_p, odds, 0) ** (1 / settings.temperature)
            before = np.cumsum(weights[ids]) - weights[ids]
            is_in = (before == 0) | (before < settings.top_p * weights.sum())
            ids = ids[is_in & (weights[ids] > 0)]
            ids = ids[np.argsort(-np.log(weights[ids]) - rng.gumbel(size=len(ids)))]
        return ids[: self._search.draws].tolist()


@functools.lru_cache(maxsize=4)
def _ends_sentence(tokenizer: Tokenizer) -> Bool[np.ndarray, " vocab"]:
    pieces = map(tokenizer.piece, range(tokenizer.vocab_size))
    return np.array([bool(_SENTENCE_END.search(each)) for each in pieces])


def _window(writer: Writer, text: Continuation, beam: Beam) -> list[int]:
    """The tokens that the network sees after a beam."""
    tokens = [*writer.codec.context(text), *beam.tokens]
    tokens = tokens[writer.decoder.window_start(len(tokens), writer.codec.longest_context) :]
    return tokens if (opening := writer.codec.window_token) is None else [opening, *tokens[1:]]


class _Reader:
    """The beams' cache. They share one encoding of the prompt, which is most of the work."""

    def __init__(self, network: NextTokenModel, writer: Writer, width: int) -> None:
        self._network, self._longest, self._width = network, writer.codec.longest_context, width
        self._cache: ContextCache = None
        self._length = self._capacity = 0

    def read(
        self, windows: Sequence[list[int]], beams: Sequence[Beam]
    ) -> tuple[Float[np.ndarray, "rows vocab"], Float[np.ndarray, " rows"]]:
        """The log-probabilities of each beam's next token, and their entropy."""
        length, capacity = len(windows[0]), self._capacity
        is_new = self._cache is None or length != self._length + 1  # or the window has moved
        if is_new or length > capacity:
            roomy = length + _LEAST_ROOM
            capacity = min(roomy + -roomy % _CACHE_STEP, self._longest)
        rows = np.resize(windows, (self._width, length)).astype(np.int32)
        if is_new:
            rows = np.pad(rows[: 1 if len(beams) == 1 else None], ((0, 0), (0, capacity - length)))
            self._cache, found = _encode(self._network, rows, length, self._width)
        else:
            if capacity > self._capacity:
                room = (0, 0), (0, 0), (0, capacity - self._capacity), (0, 0)
                self._cache = jax.tree.map(lambda x: jnp.pad(x, room), self._cache)
            parents = np.resize([each.parent for each in beams], self._width)
            self._cache, found = _extend(self._network, self._cache, parents, rows[:, -1], length)
        self._length, self._capacity = length, capacity
        log_probs, entropies = jax.device_get(found)
        if not np.isfinite(entropies).all():
            raise InputError("The logits are not finite, so the model's weights are damaged.")
        return log_probs, entropies


def _predicted(
    network: NextTokenModel, hidden: Float[Array, "rows width"]
) -> tuple[Float[Array, "rows vocab"], Float[Array, " rows"]]:
    log_probs = jax.nn.log_softmax(network.logits(hidden).astype(jnp.float32))
    return log_probs, -(jnp.exp(log_probs) * log_probs).sum(axis=1)


@functools.partial(jax.jit, static_argnums=3)
@in_full_precision
def _encode(
    network: NextTokenModel, tokens: Int[Array, "rows capacity"], length: Any, width: int
) -> tuple[ContextCache, Any]:
    hidden, cache = jax.vmap(network.encode_causally)(tokens)
    cache = jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape[1:])), cache)
    return cache, _predicted(network, hidden[:, length - 1])


@functools.partial(jax.jit, donate_argnums=1)
@in_full_precision
def _extend(
    network: NextTokenModel,
    cache: ContextCache,
    parents: Int[Array, " rows"],
    tokens: Int[Array, " rows"],
    length: Any,
) -> tuple[ContextCache, Any]:
    cache = jax.tree.map(lambda x: x[parents], cache)
    hidden, cache = jax.vmap(network.extend, (0, 0, None))(cache, tokens[:, None], length - 1)
    return cache, _predicted(network, hidden[:, 0])


@dataclasses.dataclass
class _After:
    """A codec whose context already holds the chosen beam."""

    codec: Codec
    window: list[int]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.codec, name)

    def context(self, continuation: Continuation) -> list[int]:
        return self.window


@dataclasses.dataclass
class _Later:
    """Numbers a watcher's blocks on from those of the chosen beam."""

    watcher: Watcher
    blocks: int

    def begin(self, continuations: Sequence[Continuation]) -> None:
        self.watcher.begin(continuations)

    def __call__(self, frame: Frame) -> None:
        self.watcher(frame._replace(block=self.blocks + frame.block))
