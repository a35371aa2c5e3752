"""A model's files, in a folder or on the Hugging Face Hub, and the tensors in them."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that some files hold)
import numpy as np
import safetensors.numpy

from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import user_path

log = logging.getLogger(__name__)

Tensors = dict[str, np.ndarray]

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Unreachable(InputError):
    """The Hub didn't say whether it has a file."""


class Source:
    """A model's folder or Hub repository, from which files are fetched on demand."""

    def __init__(self, name: str | os.PathLike[str], subfolder: str = "") -> None:
        path, self._prefix = user_path(name), subfolder and f"{subfolder}/"
        self.name, self.is_local = str(path), path.is_dir()
        # "runs/typo" has the form of a Hub id, but beside a folder "runs" it is a mistyped path.
        in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
        hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(name))
        self.is_on_hub = bool(hub_id) and not (path.exists() or in_a_folder)
        self._fetched: dict[str, Path | None] = {}  # since each lookup is a request to the Hub

    def __str__(self) -> str:
        return f"{self.name}/{self._prefix}".removesuffix("/")

    def find(self, file: str) -> Path | None:
        """Returns a file's local path, downloading it if need be, or None if it is absent."""
        file = self._prefix + file
        if self.is_local:
            return path if (path := Path(self.name, file)).exists() else None
        if not self.is_on_hub:
            raise InputError(f"There is no folder {self}. Give a model's folder, or a Hub id.")
        if file not in self._fetched:
            self._fetched[file] = self._fetch(file)
        return self._fetched[file]

    def _fetch(self, file: str) -> Path | None:
        import huggingface_hub

        with explained(f"Can't download {self} from the Hub", self._remedy):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, file))
            except huggingface_hub.errors.LocalEntryNotFoundError:
                # The cache also remembers the files that the Hub once said it lacks.
                if huggingface_hub.try_to_load_from_cache(self.name, file) is not None:
                    return None
                raise Unreachable(
                    f"Can't download {file} of {self.name}: there is no connection to the Hub, or "
                    f"it refused. {self._remedy}"
                ) from None
            except huggingface_hub.errors.EntryNotFoundError:
                return None
            except huggingface_hub.errors.GatedRepoError:
                raise  # which `explained` words
            except huggingface_hub.errors.RepositoryNotFoundError:
                raise InputError(
                    f"The Hub has no model {self.name}, or it is private. Check the name, or log "
                    "in with `hf auth login`."
                ) from None

    def need(self, *files: str) -> Path:
        """Returns the local path of the first of `files` that exists, or raises."""
        failures = []
        for file in files:
            try:
                if path := self.find(file):
                    return path
            except Unreachable as error:  # a later one may be in the cache
                failures.append(error)
        if failures:
            raise failures[0]
        wanted = " or ".join(file for file in files if not file.endswith(".index.json"))
        if self.is_local:
            raise InputError(f"{Path(str(self), wanted)} is missing.")
        raise InputError(f"Can't download {wanted} of {self} from the Hub. {self._remedy}")

    def config(self) -> dict[str, Any]:
        return _read_json(self.need("config.json"))

    def json(self, file: str) -> Any:
        with explained(f"{(path := self.need(file))} is damaged", "Copy the model again."):
            return json.loads(path.read_text(encoding="utf-8-sig"))

    def card(self) -> bytes:
        try:
            return path.read_bytes() if (path := self.find("README.md")) else b""
        except Unreachable:  # transformers doesn't cache it, and the model works without it
            log.warning(f"There is no connection to the Hub, so {self} has no card or licence.")
            return b""

    def tensors(self) -> Tensors:
        """The weights of a model in transformers' layout, from one file or several."""
        path = self.need(*_WEIGHT_FILES)
        if path.suffix != ".json":
            return read_tensors(path)
        with explained(f"{path} is damaged"):
            shards = sorted({Path(file).name for file in _read_json(path)["weight_map"].values()})
        return {name: x for file in shards for name, x in read_tensors(self.need(file)).items()}

    @property
    def _remedy(self) -> str:
        return (
            f"Check the name and the connection. Or run `hf download {self} --local-dir FOLDER` "
            "on a machine that reaches the Hub, and give that folder in place of the name."
        )


def _read_json(path: Path) -> dict[str, Any]:
    with explained(f"{path} is damaged", "Copy the model again."):
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def read_tensors(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        with explained(f"{path} is damaged", "Copy the model again."):
            return safetensors.numpy.load_file(path)
    try:
        import torch
    except ImportError:
        raise InputError(
            f"{path} is a pickle, which takes torch to read. Install the `torch` extra, or run "
            "`python -m ssd_jax.convert` where torch is, and use the folder that it writes."
        ) from None
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        # Training on several GPUs puts "module." before each name.
        return {name.removeprefix("module."): x.float().numpy() for name, x in loaded.items()}
    except Exception as error:  # torch's own message advises the unsafe way to load it
        raise InputError(
            f"{path} is damaged, or holds more than tensors, and nothing else is ever unpickled "
            f"({type(error).__name__})."
        ) from error
