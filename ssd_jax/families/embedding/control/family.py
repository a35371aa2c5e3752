"""The family of latent classifiers, which train as any model does but write no text."""

from flax import nnx

from ssd_jax.config.sections import Config
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.base import BaseFamily
from ssd_jax.families.embedding.control import classifier
from ssd_jax.families.embedding.control.examples import labelled_data
from ssd_jax.families.embedding.control.network import TABLE, ClassifierObjective, LatentNetwork
from ssd_jax.families.embedding.network import Denoiser
from ssd_jax.families.family import TrainingStart
from ssd_jax.protocols import Objective
from ssd_jax.storage.export import Export
from ssd_jax.storage.locate import read_model
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError


class ClassifierFamily(BaseFamily):
    name = classifier.FAMILY
    sections = classifier.SECTIONS
    unused_fields = (
        *("tokenizer.", "data.pack", "data.cache", "data.tfds", "data.split", "data.text_unit"),
        *("data.toy_documents", "train.eval_samples", "train.loss"),
        *("model.tied_output", "model.output_head"),
    )
    writes_text = False

    def check_config(self, config: Config) -> None:
        if config.data.prompt_column or config.data.validation_path or config.data.validation_split:
            raise InputError(
                "A classifier reads no pairs, and holds out data.validation_fraction of its texts."
            )
        if config.model.init_from:
            raise InputError(
                "A classifier starts from random weights. Leave model.init_from unset."
            )

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        return LatentNetwork(config, vocab_size, rngs)

    def objective(self, config: Config, vocab_size: int) -> Objective:
        return ClassifierObjective(config)

    def outline(self, config: Config) -> tuple[Config, Tokenizer | None]:
        raise InputError(
            "A classifier's size depends on its labelled data, so it has no dry run and no token "
            "cache. To make labels, see `python -m ssd_jax.prepare labels --help`."
        )

    def start(self, config: Config, resumed: StoredModel | None) -> TrainingStart:
        from ssd_jax.families.registry import open_model  # which imports this module

        name = config.classifier.model
        frozen = open_model(read_model(name), name)
        if not isinstance(frozen.network, Denoiser):
            raise InputError(
                f"classifier.model must be a Diffusion-LM, and is {frozen.family.name}."
            )
        table = frozen.network.embeddings.table
        if resumed and not classifier.same_embeddings(resumed.weights, table):
            raise InputError(
                f"The work directory holds a classifier of other embeddings than {name} has now. "
                "Give another --workdir."
            )
        config, data = labelled_data(config, frozen)
        return TrainingStart(config, {TABLE: table}, lambda: data)

    def export(self, stored: StoredModel) -> Export:
        return classifier.as_export(stored)
