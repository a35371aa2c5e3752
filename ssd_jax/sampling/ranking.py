"""Keeps the best of several candidates: by a score, or by minimum Bayes risk."""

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
    """Returns the index of the candidate that the request's ranking puts first."""
    if len(candidates) == 1:
        return 0
    if request.rank_by == "mbr":
        # Like a prompt, the words round a gap are the same in all the candidates.
        return int(agreement([" ".join(x.gaps) if x.gaps else x.text for x in candidates]).argmax())
    texts = [each.whole for each in candidates]
    if request.rank_by == "reward":
        return int(total_reward(request.rewards, texts).argmax())
    scorers: list[Any] = [x.text_scorer.score_texts for x in request.guides if x.text_scorer]
    scorers = [request.rank_by] if callable(request.rank_by) else scorers
    scores = np.sum([np.asarray(score(texts), float) for score in scorers], axis=0)
    if scores.shape != (len(texts),) or np.isnan(scores).any():
        raise InputError(f"rank_by must give a number for each of its {len(texts)} texts.")
    return int(scores.argmax())
