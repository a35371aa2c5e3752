"""Orbax checkpoints. Each holds groups of named arrays, and all that is needed to use them."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ssd_jax._config import Config, check_config
from ssd_jax._errors import explained
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.storage import stored
from ssd_jax.storage.stored import StoredModel

Groups = Mapping[str, Mapping[str, Any]]


def _orbax() -> Any:
    from orbax.checkpoint import v1  # takes seconds, and sampling an export doesn't need it

    return v1


class Checkpoint(NamedTuple):
    path: Path
    config: Config
    tokenizer: Tokenizer
    checksums: dict[str, int]  # for each group

    def read(self, group: str) -> dict[str, Any]:
        """The group's arrays, on the host."""
        with _reading(self.path):
            arrays = _orbax().load_checkpointables(self.path, {group: None})[group]
            stored.check_intact(arrays, self.checksums[group])
        return arrays

    def model(self) -> StoredModel:
        group = "averaged" if "averaged" in self.checksums else "weights"
        return StoredModel(self.config, self.tokenizer, self.read(group))


def _reading(path: Path) -> Any:
    return explained(
        f"The checkpoint {path} is damaged", "Move it away to fall back on the one before."
    )


class Checkpoints:
    """A folder with a checkpoint for each saved step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()  # Orbax refuses relative paths

    def steps(self) -> list[int]:
        # Orbax writes under another name, and renames when it is done.
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, step: int, config: Config, tokenizer: Tokenizer, groups: Groups) -> None:
        about = {
            **stored.header(config),
            "config": dataclasses.asdict(config),
            "tokenizer": tokenizer.definition,
            "start_id": tokenizer.start_id,
            "end_id": tokenizer.end_id,
            "checksums": {name: stored.checksum(arrays) for name, arrays in groups.items()},
        }
        with explained(f"Can't save step {step} in {self.folder}", "Earlier checkpoints are kept."):
            self.folder.mkdir(exist_ok=True)
            _orbax().save_checkpointables(self.folder / str(step), groups, custom_metadata=about)
        for old in self.steps()[: -config.train.keep_checkpoints]:
            shutil.rmtree(self.folder / str(old))

    def open(self, step: int) -> Checkpoint:
        path = self.folder / str(step)
        with _reading(path):
            about = _orbax().checkpointables_metadata(path).custom_metadata
            stored.check_header(about, path)
            tokenizer = Tokenizer(about["tokenizer"], about["start_id"], about["end_id"])
            return Checkpoint(path, check_config(about["config"]), tokenizer, about["checksums"])
