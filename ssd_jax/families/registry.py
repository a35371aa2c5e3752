"""Turns `model.family` into code: to check a config, to open a stored model, or to export one."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

from flax import nnx

from ssd_jax.config import extensions
from ssd_jax.config.rules import changed_fields, check_name, check_value, parse_value, updated
from ssd_jax.config.sections import SECTIONS, Config, DataConfig, check_config
from ssd_jax.families.autoregressive.family import AutoregressiveFamily
from ssd_jax.families.embedding.control.family import ClassifierFamily
from ssd_jax.families.embedding.family import EmbeddingFamily
from ssd_jax.families.family import Family, Model
from ssd_jax.families.losses import custom_loss
from ssd_jax.families.masked.family import MaskedFamily
from ssd_jax.families.simplex.family import SimplexFamily
from ssd_jax.nn.weights import with_stored_weights
from ssd_jax.storage.export import Export
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.caches import keep_compiled_programs
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_BUILT_IN: Any = (
    SimplexFamily,
    EmbeddingFamily,
    MaskedFamily,
    ClassifierFamily,
    AutoregressiveFamily,
)
FAMILIES = {each.name: each for each in _BUILT_IN}
_FAMILY_SECTIONS = {section for each in _BUILT_IN for section in each.sections}
# As in every config that was stored without these fields.
_NO_HEAD = "diffusion.next_token_weight=0.0", "diffusion.joint_projection=False"


def family_of(config: Config) -> Family:
    """Returns the built-in or registered family that `model.family` names."""
    return extensions.find("family", config.model.family, FAMILIES)()


def is_built_in(config: Config) -> bool:
    return type(family_of(config)) in _BUILT_IN


def names_extensions(config: Config) -> bool:
    """Whether the config names a family, schedule, transition or loss that a user registered."""
    return bool(extensions.records(dataclasses.asdict(config)))


def network_sections(config: Config) -> Config:
    """The sections that a built-in family's network reads, with all others at their defaults."""
    return Config(**{name: getattr(config, name) for name in ("model", *_FAMILY_SECTIONS)})


def network_template(config: Config, vocab_size: int) -> Any:
    """The family's network, with shapes in place of weights. Callers share it, so don't change it.

    A user's own code is traced afresh each time, since its name doesn't say what it does now.
    """
    if names_extensions(config):
        return _trace_network(config, vocab_size)
    return _recent_template(network_sections(config), vocab_size)


def _trace_network(config: Config, vocab_size: int) -> Any:
    def build() -> nnx.Module:
        network = family_of(config).network(config, vocab_size, nnx.Rngs(0))
        # The trainer would take any other array for a weight, to differentiate and to decay.
        for path, leaf in nnx.to_flat_state(nnx.state(network)):
            if not isinstance(leaf, nnx.Param):
                name = ".".join(map(str, path))
                raise InputError(
                    f"Each array in a network must be an nnx.Param, and {name} is not."
                )
        return network

    return nnx.eval_shape(build)


_recent_template = functools.lru_cache(maxsize=32)(_trace_network)


def check_training_config(values: Mapping[str, Any]) -> Config:
    """Checks a config before any work, and names the fields that its family will not read."""
    config = check_config(values)
    family = family_of(config)
    config = _with_custom_settings(config, family)
    family.check_config(config)
    custom_loss(config)
    if config.model.adapter_rank and not config.model.init_from:
        raise InputError("model.adapter_rank freezes a pretrained model. Set model.init_from.")
    if (
        config.data.held_out_fraction
        != config.data.validation_fraction
        != DataConfig.validation_fraction
    ):
        log.warning("data.validation_fraction doesn't apply, since you give a held-out set.")
    if config.train.best_by == "loss" and "eval_prompts" in changed_fields(config.train):
        log.warning("train.eval_prompts doesn't apply with train.best_by=loss.")
    unused = (
        *(f"{name}." for name in _FAMILY_SECTIONS - set(family.sections)),
        *(f"sample.{name}=" for name in family.unused_settings(config.sample)),
        *family.unused_fields,
    )
    changed = (
        f"{section}.{name}={value}"
        for section in SECTIONS
        for name, value in changed_fields(getattr(config, section)).items()
    )
    if ignored := [each for each in changed if each.startswith(unused) and each not in _NO_HEAD]:
        log.warning(f"These settings don't apply to {family.name}: {', '.join(ignored)}.")
    return config


def _with_custom_settings(config: Config, family: Family) -> Config:
    """Checks the custom section against the family's defaults, and fills in the rest from them."""
    values = dict(family.custom_settings)
    for name, value in config.custom.items():
        check_name(name, values, "custom.")
        kind = type(values[name])
        value = parse_value(value, kind) if isinstance(value, str) else value
        values[name] = check_value(f"custom.{name}", value, kind)
    return dataclasses.replace(config, custom=values)


def _loaded(stored: StoredModel, source: str, dtype: str | None = None) -> Model:
    """Builds a model of any family from stored weights, once its extensions are found."""
    extensions.require(stored.extensions, extensions.sampling_sections(stored.config), source)
    family = family_of(stored.config)
    is_ours = not any(record["kind"] == "family" for record in stored.extensions)
    if is_ours and family.name in FAMILIES and not is_built_in(stored.config):
        raise InputError(
            f"{source} is of the built-in family {family.name}, and you have registered another "
            "under that name. Give yours a new name, or open this model in another process."
        )
    config = _with_custom_settings(stored.config, family)
    config = updated(config, {} if dtype is None else {"model": {"dtype": dtype}})
    template = network_template(config, stored.tokenizer.vocab_size)
    network = with_stored_weights(template, stored.weights, source)
    return Model(family, config, stored.tokenizer, network, stored.home)


def open_model(stored: StoredModel, source: str, dtype: str | None = None) -> Model:
    """Builds a language model from stored weights. `source` names them in messages."""
    keep_compiled_programs()
    if not (model := _loaded(stored, source, dtype)).family.writes_text:
        raise InputError(f"{source} is a classifier, and writes no text. It steers a model.")
    return model


def checked_export(stored: StoredModel, source: str) -> Export:
    """What to export of a stored model of any family, once its weights are known to fit."""
    return _loaded(stored, source).family.export(stored)
