"""Finds the language model that a name stands for."""

import os
import re
from pathlib import Path

from ssd_jax._config import Config, SampleConfig
from ssd_jax._errors import InputError
from ssd_jax.storage.authors import is_authors_layout, read_authors
from ssd_jax.storage.export import is_export, read_export
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.run import RunDirectory
from ssd_jax.storage.source import Source
from ssd_jax.storage.stored import StoredModel

_BUNDLED = Path(__file__).parent.parent / "models"


def bundled_models() -> list[str]:
    return sorted(path.name for path in _BUNDLED.glob("*") if is_export(path))


def find_model(name: str | os.PathLike[str], needs_owner: bool = False) -> StoredModel | Source:
    """A run, a folder, a bundled model or a Hub id, in that order.

    A model in transformers' layout, such as GPT-2 or a classifier, comes back unread.
    """
    folder, source = Path(name).expanduser(), Source(name)
    if (run := RunDirectory(folder)).exists():
        return run.latest_model()
    if not is_export(folder):
        if str(name) in bundled_models():
            return read_export(Source(_BUNDLED / name))
        if not source.is_on_hub or (needs_owner and "/" not in source.name):
            raise InputError(
                f"There is no model at {name}. Give a run's work directory, a model's folder, a "
                f"Hub id as owner/name, or a bundled model's name: {', '.join(bundled_models())}."
            )
    if "model_type" not in source.config():
        return read_export(source)
    return read_authors(source) if is_authors_layout(source) else source


def read_model(name: str | os.PathLike[str]) -> StoredModel:
    # Only the oldest Hub models lack an owner, so any other bare word is a mistyped folder.
    found = find_model(name, needs_owner=not re.fullmatch(r"(distil)?gpt2(-\w+)?", str(name)))
    if not isinstance(found, Source):
        return found
    if found.config()["model_type"] != "gpt2":
        raise InputError(
            f"{name} is not a diffusion model or GPT-2: it is in transformers' layout, with no "
            "embed_sum_layer.pt. To train one from a RoBERTa, BERT or DistilBERT masked LM, use "
            "--config.model.init_from."
        )
    gpt2 = read_pretrained(found, "causal LM")
    weights = gpt2.weights | {"word_table": gpt2.weights["word_table"][: gpt2.tokenizer.vocab_size]}
    config = Config(model=gpt2.config, sample=SampleConfig(max_new_tokens=50, top_p=0.95))
    return StoredModel(config, gpt2.tokenizer, weights)
