"""Loads trained classifiers of a Diffusion-LM's latents, and turns them into guides."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssd_jax.config.rules import NOT_NEGATIVE, check_value
from ssd_jax.config.sections import Config
from ssd_jax.data.targets import Target
from ssd_jax.families.embedding.control.network import TABLE, classifier_template
from ssd_jax.families.embedding.control.tasks import TASK_OF, TASKS
from ssd_jax.families.family import Model
from ssd_jax.guidance.guide import Draft, Guide, GuideSpec, from_classifier, spec_of
from ssd_jax.nn.weights import with_stored_weights
from ssd_jax.parallel import own_shards
from ssd_jax.storage.card import CardText
from ssd_jax.storage.export import Export, write_export
from ssd_jax.storage.locate import find_model, read_companion
from ssd_jax.storage.stored import StoredModel, checksum
from ssd_jax.utils.errors import InputError, located
from ssd_jax.utils.files import user_path

FAMILY, SECTIONS = "latent-classifier", ("embedding", "classifier")
_FOLDER = "classifiers"  # in a Diffusion-LM's run or export, with a folder for each task
_FLOAT16_ERROR = 2e-3  # relative to an embedding's norm, if it and its copy are both float16


def same_embeddings(weights: Mapping[str, Any], table: Float[Array, "rows size"]) -> bool:
    """Whether the embeddings in a classifier's `weights` match `table`, up to rounding."""
    own = np.asarray(table)
    allowed = _FLOAT16_ERROR * np.linalg.norm(own, axis=1)
    return weights[TABLE].shape == own.shape and all(
        np.all(np.linalg.norm(part - own[index], axis=1) <= allowed[index[0]])
        for index, part in own_shards(weights[TABLE])  # a resumed run's may be sharded
    )


def _score(draft: Draft) -> Float[Array, ""]:
    weight, asked = draft.target[0], draft.target[1:].astype(jnp.int32)
    return weight * draft.params.log_probability(draft.latents, draft.time, asked)


class LatentClassifier:
    """A classifier of noisy latents, which steers a Diffusion-LM toward its targets.

    Args:
        name: The run, exported folder or Hub id of a model of the family `latent-classifier`.
        weight: Multiplies its log-probability during control, on top of its config's own weights.
    """

    def __init__(self, name: str | os.PathLike[str] | StoredModel, *, weight: float = 1.0) -> None:
        if isinstance(name, StoredModel):
            stored, self._name = name, name.home or "The classifier"
        else:
            stored, self._name = find_model(name, needs_owner=True), str(name)  # type: ignore[assignment]
        if not isinstance(stored, StoredModel) or stored.config.model.family != FAMILY:
            raise InputError(
                f"{name} is not a classifier of latents, which is what steers a Diffusion-LM. "
                "Train one with --config attribute_classifier, pos_classifier or span_classifier."
            )
        self._stored, self._weight = stored, check_value("weight", weight, float, NOT_NEGATIVE)
        template = classifier_template(stored.config, stored.tokenizer.vocab_size)
        self._network = with_stored_weights(template, stored.weights, self._name)

    @property
    def task(self) -> str:
        """The task that the classifier was trained for: "attribute", "pos" or "span"."""
        return self._stored.config.classifier.task

    @property
    def labels(self) -> list[str]:
        """The tags, the phrase labels or the field=value pairs that it tells apart."""
        return [x for x in self._stored.config.classifier.labels.split("\n") if x[-1] != "="]

    def save(self, folder: str | os.PathLike[str], dtype: str = "float32") -> None:
        """Exports the classifier to a new `folder`. A `dtype` of "float16" halves its size."""
        write_export(user_path(folder), as_export(self._stored), dtype)


def as_guide(classifier: LatentClassifier, targets: Sequence[Target]) -> GuideSpec:
    """Builds a guide whose row for each target is a weight, then the target's encoded labels."""
    own, rows = classifier._stored.config.classifier, []
    for target in targets:
        with located(target.place):
            asked = classifier._network.task.of_target(target)
        is_tree = classifier.task == "span" and target.tree
        rows.append(np.append(own.tree_weight if is_tree else own.weight, asked))
    params, entries = classifier._network, np.array(rows, "float32")
    guide = Guide(_score, params=params, targets=entries, weight=classifier._weight)
    return spec_of(from_classifier(guide, checksum=lambda: checksum(classifier._stored.weights)))


def for_targets(
    model: Model, targets: Sequence[Target], given: Sequence[LatentClassifier]
) -> list[LatentClassifier]:
    """Returns a classifier for each task that the targets need: a given one, or the model's."""
    if not isinstance(given, Sequence) or not all(isinstance(x, LatentClassifier) for x in given):
        raise InputError("classifiers is a list of ssd_jax.LatentClassifier(folder).")
    needed = {TASK_OF[name] for each in targets for name in each.controls if name in TASK_OF}
    by_task = {each.task: each for each in given}
    if len(by_task) < len(given):
        raise InputError("Give one classifier for each task.")
    for task in by_task.keys() - needed:
        raise InputError(f"No target has a use for the {task} classifier.")
    for task in sorted(needed):
        if task not in by_task:
            own = model.companions.get(task) or _find_own(model.home, task)
            if own is None:
                raise InputError(
                    f"The model has no {task} classifier. Give one with --classifier, or train one "
                    f"with --config {task}_classifier --workdir MODEL/{_FOLDER}/{task}."
                )
            by_task[task] = model.companions[task] = own
        _check_fits(by_task[task], model)
    return [by_task[task] for task in sorted(needed)]


def as_export(stored: StoredModel) -> Export:
    card = CardText(
        f"A classifier of a Diffusion-LM's latents, for the task `{stored.config.classifier.task}`",
        tags=("diffusion", "diffusion-lm"),
        usage="It steers only the model whose embeddings it was trained on:",
        flags="--model MODEL --classifier FOLDER_OR_ID --targets FILE",
    )
    return Export(stored, SECTIONS, card)


def own_exports(home: str) -> dict[str, Export]:
    """The classifiers that are kept with a Diffusion-LM, by their folders in its export."""
    found = filter(None, (_find_own(home, task) for task in TASKS))
    return {f"{_FOLDER}/{each.task}": as_export(each._stored) for each in found}


def _find_own(home: str, task: str) -> LatentClassifier | None:
    if (stored := read_companion(home, f"{_FOLDER}/{task}")) is None:
        return None
    classifier = LatentClassifier(stored._replace(home=f"{home}/{_FOLDER}/{task}"))
    if classifier.task != task:
        raise InputError(f"{classifier._name} holds a {classifier.task} classifier.")
    return classifier


def _check_fits(classifier: LatentClassifier, model: Model) -> None:
    """Refuses a classifier that was trained on another model's latents."""

    def latents(config: Config) -> tuple[str, int]:
        return config.embedding.schedule, config.model.max_length

    if not (
        latents(classifier._stored.config) == latents(model.config)
        and classifier._stored.tokenizer.pieces == model.tokenizer.pieces
        and same_embeddings(classifier._stored.weights, model.network.embeddings.table)
    ):
        raise InputError(
            f"{classifier._name} was not trained on this model's embeddings, so its gradients "
            "would mean nothing here. Train another, with classifier.model set to this model."
        )
