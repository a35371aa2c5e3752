"""The probability that a model gives to texts: exactly, or as a variational bound."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from ssd_jax.config.rules import between, check_value
from ssd_jax.config.sections import DEFAULT_DRAWS, MAX_DRAWS
from ssd_jax.data.conventions import trim
from ssd_jax.data.pairs import prompt_context
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.evaluation.bootstrap import estimate, ratio
from ssd_jax.evaluation.markers import Markers
from ssd_jax.families.family import Model
from ssd_jax.families.token_losses import Window, encode_after_prompts, score_rows, strided_windows
from ssd_jax.nn.precision import in_full_precision
from ssd_jax.protocols import Example, LikelihoodBound
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.progress import progress_bar

log = logging.getLogger(__name__)

_MOST_NATS = 100  # a token; far beyond this, a perplexity overflows
_TOKENS_AT_ONCE = 1024

Progress = Callable[[float], None]  # gets each batch's share of the work


class Likelihoods(NamedTuple):
    log_probs: Float[np.ndarray, " texts"]  # in nats
    token_counts: Int[np.ndarray, " texts"]  # without the start token, the prompt and the end token
    error: float = 0.0  # the standard error that a bound's draws give the sum of `log_probs`


def rows_of(model: Model, texts: Any, prompts: Any) -> tuple[list[list[int]], list[int]]:
    """Each text after the start token and its prompt, and where in its row it begins."""
    texts = _listed("texts", texts)
    if prompts is None or isinstance(prompts, str):
        prompts = [prompts or ""] * len(texts)
    if len(prompts := _listed("prompts", prompts)) != len(texts):
        raise InputError(f"Give a prompt for each of the {len(texts)} texts, not {len(prompts)}.")

    tokenizer = model.tokenizer
    if model.responds:
        before = (prompt_context(tokenizer, prompt) for prompt in prompts)
        after = tokenizer.encode_literally(list(map(trim, texts)))
        encoded = [(x + y, len(x)) for x, y in zip(before, after, strict=True)]
    else:
        encoded = list(encode_after_prompts(tokenizer, prompts, texts))
    return [row for row, _ in encoded], [first for _, first in encoded]


def exact(
    model: Model,
    texts: Any,
    prompts: Any = None,
    advance: Progress = lambda share: None,
    with_end: bool = False,
) -> Likelihoods:
    """Sums each text's next-token log-probabilities, given the start token and its prompt."""
    rows, firsts = rows_of(model, texts, prompts)
    _warn_of_unknown_words(model.tokenizer, (row[1:] for row in rows))
    sums, end = np.zeros(len(rows)), [model.tokenizer.end_id] * with_end
    for scored in score_rows(model, [row + end for row in rows], firsts, advance):
        sums[scored.window.row] -= scored.losses.sum()
    return _checked(sums, np.subtract(list(map(len, rows)), firsts))


def bounded(
    model: Model,
    texts: Any,
    prompts: Any = None,
    draws: int = DEFAULT_DRAWS,
    seed: int = 0,
    advance: Progress = lambda share: None,
) -> Likelihoods:
    """Estimates the family's lower bound on the log-probability of each text with its end."""
    return bounds_of_rows(model, *rows_of(model, texts, prompts), draws, seed, advance)


def bounds_of_rows(
    model: Model,
    rows: Sequence[list[int]],
    firsts: Sequence[int],
    draws: int,
    seed: int,
    advance: Progress,
    with_end: bool = True,
) -> Likelihoods:
    """The bound on each row's tokens from its index in `firsts`."""
    if (bound := model.family.likelihood_bound(model)) is None:
        raise InputError(
            f"A model of the family {model.family.name} has no variational bound. "
            "Use log_prob, which is exact."
        )
    draws = check_value("draws", draws, int, between(1, MAX_DRAWS))
    window = model.config.model.max_length
    for number, row in enumerate(rows, start=1):
        if len(row) > _longest_row(model):
            raise InputError(
                f"Text {number} takes {len(row) + 1:,} tokens, and the window is {window}."
            )
    _warn_of_unknown_words(model.tokenizer, (row[1:] for row in rows))
    halves = np.zeros((len(rows), min(draws, 2)))  # independent, so that they show the error
    for index, (row, first) in enumerate(zip(rows, firsts, strict=True)):
        for part in strided_windows(index, first, len(row) + with_end, window):
            example = _example(model, row, part)
            halves[index] += _halves(bound, example, np.uint32(seed), draws)
        advance(1 / len(rows))
    error = np.sqrt((np.diff(halves) ** 2).sum()) / 2
    counts = np.subtract(list(map(len, rows)), firsts)
    return _checked(halves.mean(axis=1), counts)._replace(error=float(error))


def _longest_row(model: Model) -> float:
    """Without its end. A family that writes a whole row at once can't go in strides."""
    return np.inf if model.family.continues_text else model.config.model.max_length - 1


def _example(model: Model, row: list[int], part: Window) -> Example:
    tokenizer, places = model.tokenizer, np.arange(model.config.model.max_length)
    tokens, own = np.full(len(places), tokenizer.end_id, np.int32), row[part.start : part.stop]
    tokens[: len(own)] = own
    if tokenizer.window_token is not None:
        tokens[0] = tokenizer.window_token
    length, is_scored = np.int32(part.stop - part.start), places >= part.first_scored - part.start
    fields: Any = tokens, length, is_scored, None, places if model.responds else None
    return Example(*fields)


@functools.partial(jax.jit, static_argnums=3)
@in_full_precision
def _halves(
    bound: LikelihoodBound, example: Example, seed: UInt32[Array, ""], draws: int
) -> Float[Array, " halves"]:
    """The mean of each half of the draws, whose noise levels are stratified."""

    # The noise depends on the text, so that errors average out over texts in any order.
    def mix_in(key: Array, token: Array) -> tuple[Array, None]:
        return jax.random.fold_in(key, token), None

    mark_key, key = jax.random.split(jax.lax.scan(mix_in, jax.random.key(seed), example.tokens)[0])
    sizes = [size for size in (draws - draws // 2, draws // 2) if size]
    strata = np.concatenate([np.arange(size) for size in sizes])
    marks = (strata + jax.random.uniform(mark_key, (draws,))) / np.repeat(sizes, sizes)
    at_once = min(max(_TOKENS_AT_ONCE // len(example.tokens), 1), draws)
    each = marks, jax.random.split(key, draws)
    values = jax.lax.map(lambda x: bound(example, *x), each, batch_size=at_once)
    return jnp.stack([half.mean() for half in jnp.split(values, sizes[:-1])])


def check_can_score(model: Model) -> None:
    if model.family.likelihood_bound(model) is None:
        model.family.next_token_model(model)


def has_head(model: Model) -> bool:
    """Whether its next-token probabilities would come from a head beside a denoiser."""
    return "next_token" not in model.family.unused_settings(model.config.sample)


def scored_by(model: Model) -> str:
    if model.family.likelihood_bound(model) is not None:
        return "the variational bound"
    return "the next-token head" if has_head(model) else "next-token prediction"


def perplexity_column(
    model: Model,
    texts: Sequence[str],
    prompts: Sequence[str] | None = None,
    draws: int = DEFAULT_DRAWS,
    with_end: bool = False,
) -> dict[str, Any]:
    """A column of `evaluate`'s report: the next-token perplexity of the texts, or a bound.

    A bound always includes each text's end, and with `with_end` an exact score does too.
    """
    is_bound = model.family.likelihood_bound(model) is not None
    texts = list(map(Markers(model.tokenizer.markers.values()).removed, texts))
    given = len(texts)
    if is_bound:
        fits = [len(row) <= _longest_row(model) for row in rows_of(model, texts, prompts)[0]]
        texts = list(itertools.compress(texts, fits))
        prompts = prompts and list(itertools.compress(prompts, fits))
    with progress_bar() as bar:
        advance = functools.partial(bar.advance, bar.add_task("", total=1))
        if is_bound:
            log_probs, counts, error = bounded(model, texts, prompts, draws, 0, advance)
        else:
            log_probs, counts, error = exact(model, texts, prompts, advance, with_end)
    if not counts.any():
        raise InputError("There is nothing to score: every text is empty, or too long for a bound.")
    suffix, sizes = "_bound" * is_bound, [len(text.encode()) for text in texts]
    metrics, not_computed = {f"bits_per_byte{suffix}": ratio(-log_probs / np.log(2), sizes)}, {}
    errors = {"bits_per_byte_error": error / np.log(2) / sum(sizes)}
    if (loss := -log_probs.sum() / counts.sum()) < _MOST_NATS:
        metrics[f"own_perplexity{suffix}"] = ratio(-log_probs, counts, np.exp)
        errors["own_perplexity_error"] = np.exp(loss) * error / counts.sum()
    else:
        not_computed[f"own_perplexity{suffix}"] = f"the loss is over {_MOST_NATS} nats a token"
    singly = [[index] for index in range(len(texts))]
    scores = {name: estimate(metric, singly).as_dict() for name, metric in metrics.items()}
    if is_bound and draws > 1:
        scores |= {name: {"value": float(value)} for name, value in errors.items()}
    return {
        "scored_by": scored_by(model),
        "counts": {
            "texts": len(texts),
            "tokens": int(counts.sum()),
            "too_long": given - len(texts),
            **({"draws": draws} if is_bound else {}),
        },
        "scores": scores,
        "not_computed": not_computed,
    }


def _listed(name: str, texts: Any) -> list[str]:
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise InputError(f"{name} is a string or a list of strings, not {texts!r:.40}.")
    listed = [texts] if isinstance(texts, str) else texts
    return [check_value(f"Each of the {name}", text, str) for text in listed]


def _warn_of_unknown_words(tokenizer: Tokenizer, rows: Iterable[Any]) -> None:
    if count := sum(tokenizer.unknown_id in list(row) for row in rows):
        log.warning(
            f"Texts with words that the tokenizer doesn't know: {count:,}. "
            "Each such word is scored as the unknown token, which overstates its probability."
        )


def _checked(log_probs: Any, token_counts: Any) -> Likelihoods:
    if not np.isfinite(log_probs).all():
        raise InputError("The log-probabilities are not finite, so the weights are damaged.")
    return Likelihoods(np.array(log_probs, float), np.array(token_counts, int))
