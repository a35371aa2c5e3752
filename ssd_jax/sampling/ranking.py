"""Keeps the best of several candidates: by a score, or by minimum Bayes risk."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from ssd_jax.config.rules import check_value, one_of
from ssd_jax.data.words import spaced
from ssd_jax.guidance.guide import GuideSpec
from ssd_jax.guidance.rewards import total_reward
from ssd_jax.protocols import GenerationRequest, Sample
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

Ranking = str | Callable[[list[str]], Any]
MAX_CANDIDATES = 1000  # MBR compares every pair


def agreement(texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
    """Each text's mean BLEU against the others. The highest has the least Bayes risk."""
    import sacrebleu

    bleu, texts = sacrebleu.BLEU(effective_order=True), list(map(spaced, texts))
    scores = np.array([[bleu.sentence_score(a, [b]).score for b in texts] for a in texts])
    return (scores.sum(axis=1) - scores.diagonal()) / max(len(texts) - 1, 1)


def check_ranking(
    rank_by: Ranking | None, best_of: int, guides: Sequence[GuideSpec], has_rewards: bool
) -> Ranking:
    """Returns `rank_by`, which defaults to the rewards, else the guides' classifiers, else MBR."""
    has_classifier = any(guide.text_scorer for guide in guides)
    if rank_by is None:
        if has_rewards and best_of > 1:
            return "reward"
        return "classifier" if has_classifier else "mbr"
    if best_of == 1:
        raise InputError("rank_by needs candidates to rank: set best_of to 2 or more.")
    if not callable(rank_by):
        check_value("rank_by", rank_by, str, one_of("classifier", "reward", "mbr"))
    if rank_by == "reward" and not has_rewards:
        raise InputError("To rank by rewards, give some.")
    if rank_by == "classifier" and not has_classifier:
        raise InputError(
            "A Guide of your own scores a draft of one block, and not a finished text, so it can't "
            "rank. Give rank_by a function that scores a list of texts, or give one in rewards."
            if guides
            else "To rank by a classifier, give one. At strength 0 it ranks and no more."
        )
    return rank_by


def best_candidate(request: GenerationRequest, candidates: Sequence[Sample]) -> int:
    """Returns the index of the best candidate that no reward rules out, whatever ranks them."""
    if len(candidates) == 1:
        return 0
    texts = [each.whole for each in candidates]
    rewards = total_reward(request.rewards, texts) if request.rewards else np.zeros(len(texts))
    scores = rewards if request.rank_by == "reward" else _scores(request, candidates)
    best = max(range(len(texts)), key=lambda n: (rewards[n] > -np.inf, scores[n]))
    if -np.inf in (rewards[best], scores[best]):
        warn_of_ruled_out(texts[best])
    return best


def warn_of_ruled_out(text: str) -> None:
    log.warning(
        f"Every candidate was ruled out by a score of -inf, and so is this sample: {text!r:.200}. "
        "Raise particles or best_of, or leave it out."
    )


def _scores(
    request: GenerationRequest, candidates: Sequence[Sample]
) -> Float[np.ndarray, " candidates"]:
    if request.rank_by == "mbr":
        # Like a prompt, the words round a gap are the same in all the candidates.
        return agreement([" ".join(x.gaps) if x.gaps else x.text for x in candidates])
    texts = [each.whole for each in candidates]
    scorers: list[Any] = [x.text_scorer.score_texts for x in request.guides if x.text_scorer]
    scorers = [request.rank_by] if callable(request.rank_by) else scorers
    scores = np.sum([np.asarray(score(texts), float) for score in scorers], axis=0)
    if scores.shape != (len(texts),) or np.isnan(scores).any():
        raise InputError(f"rank_by must give a number for each of its {len(texts)} texts.")
    return scores
