"""The probability that a model gives to texts: exactly, or as a variational bound."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from ssd_jax.config.rules import check_value
from ssd_jax.data.conventions import trim
from ssd_jax.data.dataset import batch_of_texts
from ssd_jax.data.pairs import prompt_context
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.evaluation.bootstrap import estimate, ratio
from ssd_jax.evaluation.markers import Markers
from ssd_jax.families.family import Model
from ssd_jax.families.token_losses import encode_after_prompts, score_rows
from ssd_jax.nn.precision import in_full_precision
from ssd_jax.protocols import Example, LikelihoodBound
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.progress import progress_bar

log = logging.getLogger(__name__)

_MOST_NATS = 100  # a token; far beyond this, a perplexity overflows

Progress = Callable[[float], None]  # gets each batch's share of the work


class Likelihoods(NamedTuple):
    log_probs: Float[np.ndarray, " texts"]  # in nats
    token_counts: Int[np.ndarray, " texts"]  # without the start token, the prompt and the end token


def exact(
    model: Model, texts: Any, prompts: Any = None, advance: Progress = lambda share: None
) -> Likelihoods:
    """Sums each text's next-token log-probabilities, given the start token and its prompt."""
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
    rows, firsts = [row for row, _ in encoded], [first for _, first in encoded]
    _warn_of_unknown_words(tokenizer, (row[1:] for row in rows))
    sums = np.zeros(len(rows))
    for scored in score_rows(model, rows, firsts, advance):
        sums[scored.window.row] -= scored.losses.sum()
    return _checked(sums, [len(row) - first for row, first in encoded])


def bounded(
    model: Model, texts: Any, seed: int = 0, advance: Progress = lambda share: None
) -> Likelihoods:
    """Estimates the family's lower bound on each text's log-probability."""
    if (bound := model.family.likelihood_bound(model)) is None:
        raise InputError(
            f"Only a Diffusion-LM has a variational bound, and this model is {model.family.name}. "
            "Use log_prob, which is exact."
        )
    if not (texts := _listed("texts", texts)):
        return _checked([], [])
    tokens, lengths, masks, *_ = batch_of_texts(
        model.tokenizer, texts, model.config.model.max_length
    ).examples
    rows = zip(tokens, lengths, strict=True)
    _warn_of_unknown_words(model.tokenizer, (row[1 : length - 1] for row, length in rows))
    sums = []
    for example in map(Example, tokens, lengths, masks):
        sums.append(float(_bound(bound, example, np.uint32(seed))))
        advance(1 / len(texts))
    return _checked(sums, lengths - 2)


@jax.jit
@in_full_precision
def _bound(bound: LikelihoodBound, example: Example, seed: UInt32[Array, ""]) -> Float[Array, ""]:
    # The noise depends on the text, so that errors average out over texts in any order.
    def mix_in(key: Array, token: Array) -> tuple[Array, None]:
        return jax.random.fold_in(key, token), None

    return bound(example, jax.lax.scan(mix_in, jax.random.key(seed), example.tokens)[0])


def check_can_score(model: Model) -> None:
    if model.family.likelihood_bound(model) is None:
        model.family.next_token_model(model)


def has_head(model: Model) -> bool:
    """Whether its next-token probabilities would come from a head beside a denoiser."""
    return "next_token" not in model.family.unused_settings(model.config.sample)


def perplexity_column(
    model: Model, texts: Sequence[str], prompts: Sequence[str] | None = None
) -> dict[str, Any]:
    """A column of `evaluate`'s report: the next-token perplexity of the texts, or a bound."""
    is_bound = model.family.likelihood_bound(model) is not None
    exactly = "the next-token head" if has_head(model) else "next-token prediction"
    texts = list(map(Markers(model.tokenizer.markers.values()).removed, texts))
    given, window = len(texts), model.config.model.max_length
    if is_bound:  # which is of a whole row, and so can't go in strides
        rows = model.tokenizer.encode([text.strip() for text in texts])
        texts = [text for text, row in zip(texts, rows, strict=True) if len(row) + 2 <= window]
    with progress_bar() as bar:
        advance = functools.partial(bar.advance, bar.add_task("", total=1))
        log_probs, counts = (
            bounded(model, texts, 0, advance) if is_bound else exact(model, texts, prompts, advance)
        )
    if not counts.any():
        raise InputError("There is nothing to score: every text is empty, or too long for a bound.")
    suffix, sizes = "_bound" * is_bound, [len(text.encode()) for text in texts]
    metrics, not_computed = {f"bits_per_byte{suffix}": ratio(-log_probs / np.log(2), sizes)}, {}
    if -log_probs.sum() / counts.sum() < _MOST_NATS:
        metrics[f"own_perplexity{suffix}"] = ratio(-log_probs, counts, np.exp)
    else:
        not_computed[f"own_perplexity{suffix}"] = f"the loss is over {_MOST_NATS} nats a token"
    singly = [[index] for index in range(len(texts))]
    return {
        "scored_by": "the variational bound" if is_bound else exactly,
        "counts": {
            "texts": len(texts),
            "tokens": int(counts.sum()),
            "too_long": given - len(texts),
        },
        "scores": {name: estimate(metric, singly).as_dict() for name, metric in metrics.items()},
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
