"""Exported models: a folder with `config.json`, `tokenizer.json` and `model.safetensors`."""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from ssd_jax._config import check_config
from ssd_jax._errors import InputError, explained
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.storage import stored
from ssd_jax.storage.stored import StoredModel

_CONFIG, _TOKENIZER, _WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
DTYPES = ("float32", "float16")


def is_export(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_CONFIG, _WEIGHTS))


def write_export(folder: Path, model: StoredModel, dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Give a new or empty folder.")
    # safetensors writes an array's memory as it lies, so it must be contiguous.
    with np.errstate(over="ignore"):
        weights = {name: np.ascontiguousarray(x, dtype) for name, x in model.weights.items()}
    if not stored.all_finite(weights):
        raise InputError(f"Some weights are too large for {dtype}. Use float32.")

    # How the model was trained, with its local paths, stays behind.
    config = dataclasses.asdict(model.config)
    config["model"]["init_from"] = ""
    about = {
        **stored.header(),
        "config": {section: config[section] for section in ("model", "diffusion", "sample")},
        "start_id": model.tokenizer.start_id,
        "end_id": model.tokenizer.end_id,
        "checksum": stored.checksum(weights),
    }
    with explained(f"Can't write {folder}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            (draft / _WEIGHTS).write_bytes(safetensors.numpy.save(weights))
            (draft / _TOKENIZER).write_text(model.tokenizer.definition, encoding="utf-8")
            (draft / _CONFIG).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
            draft.replace(folder)


def read_export(folder: Path) -> StoredModel:
    mend = "Copy or export the model again."
    with explained(f"{folder / _CONFIG} is damaged", mend):
        about = json.loads((folder / _CONFIG).read_text(encoding="utf-8-sig"))
        if "format_version" not in about:
            raise InputError(f"{folder} is not an ssd_jax model: {_CONFIG} has no format_version.")
        stored.check_header(about, folder)
        config = check_config(about["config"])
        start_id, end_id, checksum = (int(about[key]) for key in ("start_id", "end_id", "checksum"))
    with explained(f"{folder / _TOKENIZER} is damaged", mend):
        definition = (folder / _TOKENIZER).read_text(encoding="utf-8-sig")
        tokenizer = Tokenizer(definition, start_id, end_id)
    with explained(f"{folder / _WEIGHTS} is damaged", mend):
        weights = safetensors.numpy.load_file(folder / _WEIGHTS)
        stored.check_intact(weights, checksum)
    return StoredModel(config, tokenizer, weights)
