"""Finds the language model that a name stands for."""

import os
import re
from pathlib import Path

from ssd_jax.config.sections import Config, DataConfig, SampleConfig
from ssd_jax.storage.architectures import ARCHITECTURES, is_causal
from ssd_jax.storage.authors import is_authors_layout, read_authors
from ssd_jax.storage.card import as_base_model, public_name
from ssd_jax.storage.checkpoints import Checkpoint
from ssd_jax.storage.export import is_export, read_export
from ssd_jax.storage.masked import DIFFUSION_TYPES, read_diffusion, read_masked_lm
from ssd_jax.storage.pretrained import read_pretrained
from ssd_jax.storage.run import RunDirectory
from ssd_jax.storage.source import Source
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import user_path

_BUNDLED = Path(__file__).parent.parent / "models"


def bundled_models() -> list[str]:
    return sorted(path.name for path in _BUNDLED.glob("*") if is_export(path))


def _find_checkpoint(name: str | os.PathLike[str]) -> Checkpoint | None:
    """Finds the checkpoint named by RUN (its latest), RUN/checkpoints/STEP or its `best`."""
    if (run := RunDirectory(name)).exists():
        return run.checkpoint()
    if run.folder.parent.name == "checkpoints" and not is_export(Path(run.folder)):
        owner = RunDirectory(run.folder.parent.parent)
        return owner.checkpoint(run.folder.name) if owner.exists() else None
    return None


def locate(name: str | os.PathLike[str], needs_owner: bool = False) -> Checkpoint | Source:
    """Resolves `name` as a run, a folder, a bundled model or a Hub id, without reading weights.

    They are tried in that order. With `needs_owner`, a Hub id must have the form owner/name.
    """
    if checkpoint := _find_checkpoint(name):
        return checkpoint
    source = Source(name)
    if not is_export(user_path(name)):
        if str(name) in bundled_models():
            return Source(_BUNDLED / name)
        if not source.is_on_hub or (needs_owner and "/" not in source.name):
            raise InputError(
                f"There is no model at {name}. Give a run's work directory, a model's folder, a "
                f"Hub id as owner/name, or a bundled model's name: {', '.join(bundled_models())}."
            )
    return source


def find_model(name: str | os.PathLike[str], needs_owner: bool = False) -> StoredModel | Source:
    """Reads a run, an export or a paper's checkpoint. Any other comes back as a `Source`."""
    found = locate(name, needs_owner)
    if isinstance(found, Checkpoint):
        return found.model()
    if "model_type" not in found.config():
        return read_export(found)
    if found.config()["model_type"] in DIFFUSION_TYPES:
        return read_diffusion(found)
    return read_authors(found) if is_authors_layout(found) else found


def read_companion(home: str, inside: str) -> StoredModel | None:
    """Reads the run or export in the subfolder `inside` of a model's `home`, if there is one."""
    if not home:
        return None
    if checkpoint := _find_checkpoint(f"{home}/{inside}"):
        return checkpoint.model()
    source = Source(home, inside)
    has_one = (source.is_local or source.is_on_hub) and source.find("config.json")
    return read_export(source) if has_one else None


def read_model(name: str | os.PathLike[str]) -> StoredModel:
    """Reads what `find_model` does, a masked LM or a causal model, and refuses any other."""
    # Only the oldest Hub models lack an owner, so any other bare word is a mistyped folder.
    found = find_model(name, needs_owner=not re.fullmatch(r"(distil)?gpt2(-\w+)?", str(name)))
    if not isinstance(found, Source):
        return found
    if (kind := found.config()["model_type"]) not in list(ARCHITECTURES):
        known = ", ".join([*ARCHITECTURES, *DIFFUSION_TYPES])
        raise InputError(f"{name} has the architecture {kind!r}. The supported ones are: {known}.")
    if not is_causal(kind):
        return as_base_model(read_masked_lm(found), public_name(str(name)))
    causal = read_pretrained(found, "causal LM")
    sample = SampleConfig(max_new_tokens=50, top_p=0.95)
    config = Config(data=DataConfig(pack=True), model=causal.config, sample=sample)
    return as_base_model(
        StoredModel(config, causal.tokenizer, causal.weights_of_tokens(), found.card()),
        public_name(str(name)),
    )
