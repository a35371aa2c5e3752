"""What a search knows about a sample's candidates. Each score is computed when it is first read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ssd_jax.data.words import spaced
from ssd_jax.families.family import Model
from ssd_jax.families.token_losses import losses_after
from ssd_jax.guidance.rewards import Reward, total_reward
from ssd_jax.guidance.text_score import TextScore
from ssd_jax.protocols import Codec, Continuation, Sample
from ssd_jax.utils.errors import InputError

Ranking = str | Callable[[list[str]], Any]
Numbers = Float[np.ndarray, " candidates"]


class Scorer(NamedTuple):
    """All that can score the texts of one request. The names are those of `info["scores"]`."""

    codec: Codec
    model: Model
    rewards: Sequence[Reward]
    encoders: dict[str, TextScore]  # the classifiers and embedders of the guides
    checked: Sequence[str]  # those of them that steer toward a label
    checks_fluency: bool
    max_surprise: float


class Scores:
    """The scores of one sample's candidates, each as an array with an entry for each candidate.

    `scores[indices]` is the scores of only those candidates, which cost less to compute.
    """

    def __init__(
        self, scorer: Scorer, rank_by: Ranking, candidates: Sequence[Continuation]
    ) -> None:
        self._scorer, self._rank_by, self._candidates = scorer, rank_by, candidates

    def __len__(self) -> int:
        return len(self._candidates)

    def __getitem__(self, indices: Int[np.ndarray, " n"]) -> "Scores":
        return Scores(self._scorer, self._rank_by, [self._candidates[n] for n in indices])

    @property
    def texts(self) -> list[str]:
        """Each text so far, with its prompt."""
        return [self._sample(each).whole for each in self._candidates]

    @property
    def finished(self) -> Bool[np.ndarray, " candidates"]:
        return np.array([each.is_finished for each in self._candidates])

    @property
    def lengths(self) -> Int[np.ndarray, " candidates"]:
        """The tokens that `losses` covers: those of the first document, with any end token."""
        return np.array([len(self._first_document(each)) for each in self._candidates])

    @property
    def rewards(self) -> Numbers:
        """What the request ranks by. Higher is better, and -inf rules a text out."""
        scorer, rank_by = self._scorer, self._rank_by
        rewards = np.zeros(len(self))
        if scorer.rewards:
            rewards = self._of_texts("reward", functools.partial(total_reward, scorer.rewards))
        if rank_by == "reward":
            return rewards
        if rank_by == "classifier":
            ranks = sum(self._of_texts(*each) for each in scorer.encoders.items())
        elif rank_by == "fluency":
            ranks = -self.surprises
        elif rank_by == "likelihood":  # of each token, or the shortest text would win
            ranks = -self.losses / self.lengths.clip(1)
        elif callable(rank_by):
            ranks = self._of_texts("rank_by", functools.partial(_ranks, rank_by))
        else:  # like a prompt, the words round a gap are the same in all the candidates
            samples = map(self._sample, self._candidates)
            ranks = agreement([" ".join(x.gaps) if x.gaps else x.text for x in samples])
        return np.where(rewards > -np.inf, ranks, -np.inf)

    @property
    def violations(self) -> Numbers:
        """How far, in nats, each text is from its guides' labels and from fluency. 0 passes."""
        scorer = self._scorer
        total = self.surprises if scorer.checks_fluency else np.zeros(len(self))
        for name in scorer.checked:
            encoder = scorer.encoders[name]
            total += encoder.distances(self._of_texts(name, encoder))
        return total

    @property
    def losses(self) -> Numbers:
        """Each text's next-token loss in nats, or 0 if the model has no head."""
        return self._of_head("loss")

    @property
    def surprises(self) -> Numbers:
        """By how much each text's tokens exceed `Search.max_surprise`, in all."""
        return self._of_head("surprise")

    @property
    def passed(self) -> list[bool | None]:
        """Whether each text met its labels, its checks and its rewards, if it has any of those."""
        scorer = self._scorer
        rewards = enumerate(scorer.rewards, start=1)
        labels = {f"reward_{n}": x for n, x in rewards if isinstance(x, TextScore) and x.has_goal}
        encoders = scorer.encoders | labels
        found = {name: self._of_texts(name, each) for name, each in encoders.items()}
        tests = [found[name] >= x.goal for name, x in encoders.items() if x.has_goal]
        tests += [self.surprises == 0] if scorer.checks_fluency else []
        if scorer.rewards:  # one at a time, since a reward is called on one sample's texts
            each = (Scores(scorer, "reward", [x]).rewards for x in self._candidates)
            tests.append(np.concatenate(list(each)) > -np.inf)
        return np.all(tests, axis=0).tolist() if tests else [None] * len(self)

    def _so_far(self, candidate: Continuation) -> Continuation:
        """The candidate with any paused block as it stands."""
        if not (tokens := candidate.unsettled):
            return candidate
        stops = self._scorer.codec.stop_tokens
        end = next((n for n, token in enumerate(tokens) if token in stops), len(tokens))
        return candidate.copy(tokens=candidate.tokens + tokens[:end])

    def _sample(self, candidate: Continuation) -> Sample:
        return self._scorer.codec.decode(self._so_far(candidate))

    def _first_document(self, candidate: Continuation) -> list[int]:
        end = self._scorer.model.tokenizer.end_id
        tokens = [*self._so_far(candidate).tokens, *[end] * candidate.ended]
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens

    def _of_texts(self, name: str, score: Callable[[list[str]], Any]) -> Numbers:
        if lacking := [each for each in self._candidates if name not in each.scores]:
            values = score([self._sample(each).whole for each in lacking])
            for each, value in zip(lacking, values, strict=True):
                each.scores[name] = float(value)
        return np.array([each.scores[name] for each in self._candidates])

    def _of_head(self, name: str) -> Numbers:
        if not (model := self._scorer.model).has_next_token_probabilities:
            return np.zeros(len(self))
        lacking = [each for each in self._candidates if name not in each.scores]
        texts = list(map(self._first_document, lacking))
        contexts = list(map(self._scorer.codec.context, lacking))
        for each, (losses, entropies) in zip(
            lacking, losses_after(model, contexts, texts), strict=True
        ):
            # Unlike a likelihood, the excess over the entropy doesn't favour short or stock text.
            excess = np.maximum(losses - entropies - self._scorer.max_surprise, 0)
            each.scores |= {"loss": float(losses.sum()), "surprise": float(excess.sum())}
        return np.array([each.scores[name] for each in self._candidates])


def agreement(texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
    """Each text's mean BLEU against the others. The highest has the least Bayes risk."""
    import sacrebleu

    bleu, texts = sacrebleu.BLEU(effective_order=True), list(map(spaced, texts))
    scores = np.array([[bleu.sentence_score(a, [b]).score for b in texts] for a in texts])
    return (scores.sum(axis=1) - scores.diagonal()) / max(len(texts) - 1, 1)


def _ranks(rank_by: Callable[[list[str]], Any], texts: list[str]) -> Numbers:
    ranks = np.asarray(rank_by(texts), float)
    if ranks.shape != (len(texts),) or np.isnan(ranks).any():
        raise InputError(f"rank_by must give a number for each of its {len(texts)} texts.")
    return ranks
