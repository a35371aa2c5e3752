"""Off-the-shelf sequence classifiers: as judges of finished text, as guides and as rewards."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ssd_jax.config.rules import check_value
from ssd_jax.guidance.encoders.encoder import ALONE, Pairing, PretrainedEncoder, Texts
from ssd_jax.guidance.encoders.reader import DirectionGoal, Goal, LabelGoal
from ssd_jax.guidance.guide import Guide
from ssd_jax.guidance.rewards import Reward, as_reward
from ssd_jax.storage.source import Source
from ssd_jax.utils.errors import InputError


class Classifier:
    """A RoBERTa, BERT or DistilBERT sequence classifier, to guide sampling or to score texts.

    Args:
        name: The classifier's Hub id or folder.
        dtype: The dtype to compute in: "float32", or "bfloat16", which suits accelerators.

    Attributes:
        labels: The names of the labels, in the order of the logits.
    """

    def __init__(self, name: str | os.PathLike[str], *, dtype: str = "float32") -> None:
        self._encoder = PretrainedEncoder(Source(name), "sequence classifier", dtype)
        self.labels = self._encoder.head.labels

    def logits(self, texts: Texts) -> Float[np.ndarray, "texts labels"]:
        """Returns the logits of each text, or of each pair such as (premise, hypothesis).

        A text too long for the classifier loses its start. A regression head gives its scores.
        """
        return self._encoder.outputs(texts)

    def guide(
        self,
        label: str | int | None = None,
        *,
        away: bool = False,
        context: bool = True,
        before: str | None = None,
        after: str | None = None,
        confidence: float | None = None,
        **settings: Any,
    ) -> Guide:
        """Returns a `Guide` that steers sampling toward a label, for `generate`'s `guides`.

        Args:
            label: The label's name, in any letter case, or its index. An NLI model also takes any
                sentence that the text should entail. A head with one output needs no label.
            away: Steer away from the label instead, or toward a lower score.
            context: Whether the classifier sees the text before the block. If not, it sees the
                block alone with no special tokens, as in the SSD-LM authors' code.
            before, after: For a classifier of pairs, the text that comes first or second.
            confidence: The probability at which the label counts as met. By default it is 0.8, or
                more for a classifier that is as sure as that of sentences with no leaning.
            **settings: Passed to `Guide`: `strength` or `weight`, `during`, `every` and `rule`.
        """
        if confidence is not None:
            check_value("confidence", confidence, float, (lambda x: 0 < x < 1, "between 0 and 1"))
        pairing = _pairing(before, after)
        if pairing == ALONE and _is_hypothesis(self, label):
            label, pairing = _entailment(self), _pairing(None, label)  # type: ignore[arg-type]
        goal = self._goal(label, away)
        return self._encoder.guide(goal, pairing, context, confidence, **settings)

    def reward(
        self,
        label: str | int | None = None,
        *,
        away: bool = False,
        before: str | None = None,
        after: str | None = None,
        confidence: float | None = None,
    ) -> Reward:
        """Returns a function that scores a list of texts, for `generate`'s `rewards`.

        It takes `guide`'s arguments, and gives the label's log-probability, or a regression score.
        """
        return as_reward(
            self.guide(label, away=away, before=before, after=after, confidence=confidence)
        )

    def _goal(self, label: str | int | None, away: bool) -> Goal:
        index, kind = label_index(self, label), self._encoder.head.kind
        if kind == "regression":
            direction = np.eye(len(self.labels), dtype=np.float32)[index]
            return DirectionGoal(jnp.asarray(-direction if away else direction))
        return LabelGoal(jnp.int32(index), jnp.bool(away), independent=kind == "sigmoid")


def _pairing(before: str | None, after: str | None) -> Pairing:
    if before is None and after is None:
        return ALONE
    if before is not None and after is not None:
        raise InputError("A pair has two texts, and one is generated. Give before or after.")
    check_value("The other text of a pair", after if before is None else before, str)
    return before, after


def _entailment(classifier: Classifier) -> int | None:
    """The index of an NLI model's label for entailment."""
    found = (i for i, name in enumerate(classifier.labels) if name.casefold().startswith("entail"))
    return next(found, None)


def _is_hypothesis(classifier: Classifier, label: Any) -> bool:
    """A lone word is taken for a label's name, so that a mistyped one is still refused."""
    if not isinstance(label, str) or _entailment(classifier) is None:
        return False
    is_named = label.casefold() in (name.casefold() for name in classifier.labels)
    return not is_named and not (label.isascii() and len(label.split()) < 2)


def label_index(classifier: Classifier, label: str | int | None) -> int:
    """Finds a label by its name, in any letter case, or by its index."""
    name, labels = classifier._encoder.name, list(classifier.labels)
    if label is None:
        if len(labels) == 1:
            return 0
        raise InputError(f"{name} needs a label: one of {', '.join(labels)}.")
    numbers = [str(index) for index in range(len(labels))]
    if isinstance(label, str):
        folded = [each.casefold() for each in labels]
        spellings = [(label, labels), (label.casefold(), folded), (label, numbers)]
    else:
        spellings = [(str(operator.index(label)), numbers)]
    for spelling, names in spellings:
        if spelling in names:
            return names.index(spelling)
    known = ", ".join(f"{each} ({index})" for index, each in enumerate(labels))
    if _entailment(classifier) is not None:
        known += '. To steer, it also takes a sentence, such as "This text is about the price"'
    raise InputError(f"{name} has no label {label!r}. Its labels are: {known}.")


def check_can_judge(classifier: Classifier, label: str | int) -> None:
    if classifier._encoder.head.kind == "regression":
        raise InputError(
            f"{classifier._encoder.name} has a regression head, which gives a score and no label. "
            'If its output is a logit, set "problem_type": "multi_label_classification" in its '
            "config.json."
        )
    if not _is_hypothesis(classifier, label):
        label_index(classifier, label)


def has_labels(
    classifier: Classifier, texts: Sequence[str], labels: Sequence[str | int]
) -> Bool[np.ndarray, " texts"]:
    """Whether the classifier gives each text its label, or finds that it entails its sentence."""
    read: list[Any] = []
    wanted: list[Any] = []
    for text, label in zip(texts, labels, strict=True):
        check_can_judge(classifier, label)
        is_hypothesis = _is_hypothesis(classifier, label)
        read.append((text, label) if is_hypothesis else text)
        wanted.append(_entailment(classifier) if is_hypothesis else label_index(classifier, label))
    logits = classifier.logits(read)
    if classifier._encoder.head.kind == "sigmoid":
        return logits[np.arange(len(texts)), wanted] > 0
    return logits.argmax(axis=1) == wanted


def weights_checksum(classifier: Classifier) -> int:
    return classifier._encoder.checksum
