"""Exported models: a folder with safetensors, a config, a tokenizer and a card."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ssd_jax.config.rules import updated
from ssd_jax.data.hub_tokenizers import hub_tokenizer
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.storage import card, drafts, stored
from ssd_jax.storage.architectures import Task, is_causal
from ssd_jax.storage.card import CardText
from ssd_jax.storage.migrations import with_conventions
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.source import Source, Tensors, Unreachable
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError, explained

_CONFIG, _TOKENIZER, _WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
_CARD = "README.md"
_COPY_AGAIN = "Copy or export the model again."
# In transformers' layout, these say how a model is used, besides its config and its tokenizer.
SETTINGS_FILES = (
    *("generation_config.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
DTYPES = ("float32", "float16")


class Export(NamedTuple):
    """What a family puts in an exported folder."""

    model: StoredModel
    sections: tuple[str, ...]  # of the config, besides model, sample and custom
    card: CardText  # for a model that has no card yet
    companions: "Mapping[str, Export]" = {}  # other models, by their folders inside this one


def is_export(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_CONFIG, _WEIGHTS))


def check_output(folder: Path, dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    drafts.check_is_empty(folder)


def _cast(tensors: Tensors, dtype: str) -> Tensors:
    if not stored.all_finite(tensors):
        raise InputError("Some weights are not finite, so the model is damaged.")
    # safetensors writes an array's memory as it lies, so it must be contiguous.
    with np.errstate(over="ignore"):
        cast = {name: np.ascontiguousarray(x, dtype) for name, x in tensors.items()}
    if not stored.all_finite(cast):
        raise InputError(f"Some weights are too large for {dtype}. Use float32.")
    return cast


def write_export(folder: Path, export: Export, dtype: str, license: str | None = None) -> None:
    check_output(folder, dtype)
    model, weights = export.model, _cast(export.model.weights, dtype)
    # How the model was trained, with its local paths, stays behind.
    private = {"model": {"init_from": ""}, "classifier": {"model": ""}}
    if not model.config.model.base_model:  # which a run of version 1 doesn't record
        private["model"]["base_model"] = card.downloaded_name(model.config.model.init_from)
    model = model._replace(config=updated(model.config, private))
    config = dataclasses.asdict(model.config)
    kept = {name: config[name] for name in ("model", *export.sections, "sample", "custom")}
    data = {name: config["data"][name] for name in ("pack", "prompt_column", "prompt_dropout")}
    kept |= {"data": data, "train": {"loss": model.config.train.loss}}
    if (kind := model.config.tokenizer.kind) != "hub":  # that one needs a name, which may be a path
        kept["tokenizer"] = {"kind": kind}
    about = stored.header(kept)
    for record in about["extensions"]:
        record["file"] = Path(record["file"]).name
    about |= {
        **model.tokenizer.as_record(),
        "checksum": stored.checksum(weights),
        "tokenizer_digest": model.tokenizer.content_digest,
    }
    own_card = model.card or card.export_card(model, export.card, about["extensions"])
    with drafts.drafting(folder, last=_CONFIG) as draft:
        (draft / _WEIGHTS).write_bytes(safetensors.numpy.save(weights))
        (draft / _TOKENIZER).write_text(model.tokenizer.definition, encoding="utf-8")
        (draft / _CONFIG).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
        (draft / _CARD).write_bytes(card.with_license(own_card, license))
        for inside, companion in export.companions.items():
            write_export(draft / inside, companion, dtype, license)


def copy_as_safetensors(source: Source, folder: Path, dtype: str, license: str | None) -> None:
    """A model in transformers' layout, such as a classifier, stays in that layout."""
    check_output(folder, dtype)
    config, tensors = source.config(), source.tensors()
    task: Task = "causal LM" if is_causal(config["model_type"]) else "masked LM"
    if any(name.startswith("classifier.") for name in tensors):
        task = "sequence classifier"
    elif task == "masked LM" and _find(source, "modules.json"):
        task = "sentence encoder"
    read_pretrained(source, task)  # what can't be opened isn't copied
    weights, tokenizer = _cast(tensors, dtype), hub_tokenizer(source.name)
    with drafts.drafting(folder, last=_CONFIG) as draft:
        (draft / _WEIGHTS).write_bytes(safetensors.numpy.save(weights, {"format": "pt"}))
        tokenizer.save_pretrained(draft)
        for name in (_CONFIG, *SETTINGS_FILES, *_module_configs(source), "LICENSE"):
            if path := _find(source, name):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(path.read_bytes())
        own_card = source.card() or card.transformers_card(config["model_type"])
        (draft / _CARD).write_bytes(card.with_license(own_card, license))


def _find(source: Source, file: str) -> Path | None:
    """With no connection, a file that isn't in the cache is none that opening the model needs."""
    with contextlib.suppress(Unreachable):
        return source.find(file)
    return None


def _module_configs(source: Source) -> list[str]:
    """Those of a model in the layout of sentence-transformers, such as 1_Pooling/config.json."""
    modules = source.json("modules.json") if _find(source, "modules.json") else []
    folders = [Path(each["path"]) for each in modules]
    if any(folder.anchor or ".." in folder.parts for folder in folders):
        raise InputError(f"The modules.json of {source} names a folder outside the model.")
    return [(folder / _CONFIG).as_posix() for folder in folders if folder.parts]


def describe_export(source: Source) -> tuple[StoredModel, int]:
    """The model without its weights and card, and the weights' checksum."""
    mend, about = _COPY_AGAIN, source.config()
    with explained(f"{source}/{_CONFIG} is damaged", mend):
        if "format_version" not in about:
            raise InputError(f"{source} is not an ssd_jax model: {_CONFIG} has no format_version.")
        config, needed = stored.read_header(about, source)
        *_, checksum = (int(about[key]) for key in ("start_id", "end_id", "checksum"))
    # Version 1 doesn't record packing. Its models that write in blocks were sampled as if packed.
    if "data" not in about["config"] and "diffusion" in about["config"]:
        config = updated(config, {"data": {"pack": True}})
    with explained(f"{source}/{_TOKENIZER} is damaged", mend):
        definition = source.need(_TOKENIZER).read_text(encoding="utf-8-sig")
        tokenizer = Tokenizer.from_record(definition, with_conventions(about, definition))
    if about.get("tokenizer_digest") not in (None, tokenizer.content_digest):  # version 1 has none
        raise InputError(
            f"{source}/{_TOKENIZER} is not the tokenizer that the weights were trained with. {mend}"
        )
    return StoredModel(config, tokenizer, {}, home=source.name, extensions=needed), checksum


def read_export(source: Source) -> StoredModel:
    model, checksum = describe_export(source)
    with explained(f"{source}/{_WEIGHTS} is damaged", _COPY_AGAIN):
        weights = safetensors.numpy.load_file(source.need(_WEIGHTS))
        stored.check_intact(weights, checksum)
    return model._replace(weights=weights, card=source.card())
