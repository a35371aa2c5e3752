"""Finds the model that a name stands for."""

import os
from pathlib import Path

from ssd_jax._errors import InputError
from ssd_jax.storage.export import is_export, read_export
from ssd_jax.storage.run import RunDirectory
from ssd_jax.storage.stored import StoredModel

_BUNDLED = Path(__file__).parent.parent / "models"


def read_model(name: str | os.PathLike[str]) -> StoredModel:
    """A run directory or an exported folder at that path, or else a bundled model."""
    folder = Path(name).expanduser()
    if (run := RunDirectory(folder)).exists():
        return run.latest_model()
    if is_export(folder):
        return read_export(folder)
    bundled = sorted(path.name for path in _BUNDLED.glob("*") if is_export(path))
    if str(name) in bundled:
        return read_export(_BUNDLED / name)
    raise InputError(
        f"There is no model at {name}. Give a run's work directory, an exported folder, "
        f"or a bundled model's name: {', '.join(bundled)}."
    )
