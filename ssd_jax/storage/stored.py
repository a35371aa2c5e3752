"""What a checkpoint and an exported model have in common."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ssd_jax.config.extensions import Record, records
from ssd_jax.config.rules import updated
from ssd_jax.config.sections import (
    WHOLE_MATRICES,
    Config,
    DiffusionConfig,
    check_config,
    with_default_heads,
)
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.parallel import own_shards
from ssd_jax.storage import migrations
from ssd_jax.utils.errors import InputError

FORMAT_VERSION = 3


class StoredModel(NamedTuple):
    """A model as it is read from storage, before a network is built from its weights."""

    config: Config
    tokenizer: Tokenizer
    weights: dict[str, Any]
    card: bytes = b""  # its README.md, which may hold credit that a copy must keep
    home: str = ""  # its run, folder or Hub id, under which companion models are kept
    extensions: Sequence[Record] = ()  # users' own code that its config names


def header(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that every stored record begins with, given the config's `sections`."""
    return {
        "format_version": FORMAT_VERSION,
        "family": sections["model"]["family"],
        "extensions": records(sections),
        "config": sections,
    }


def read_header(
    about: Mapping[str, Any], source: object, newest: int = FORMAT_VERSION
) -> tuple[Config, list[Record]]:
    """The config and the extensions in a stored record of any version up to the `newest`."""
    if (version := about["format_version"]) not in range(1, newest + 1):
        raise InputError(
            f"{source} has the format version {version}, and this ssd_jax reads up to "
            f"{newest}. Upgrade ssd_jax."
        )
    # A record that doesn't name the head, or the joint projection, is of a model without it.
    lacking = DiffusionConfig(next_token_weight=0.0, joint_projection=False)
    values = migrations.with_chosen_drafts(about["config"])
    config = with_default_heads(check_config(values), values, lacking)
    optimizer = about["config"].get("optimizer", {})
    if optimizer.get("name") == "muon" and "muon_panel" not in optimizer:
        config = updated(config, {"optimizer": {"muon_panel": WHOLE_MATRICES}})
    return config, about.get("extensions", [])


def checksum(arrays: Mapping[str, Any]) -> int:
    """A CRC-32 of the arrays, since neither safetensors nor Orbax promises to catch corruption."""
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).view(np.uint8).data, crc)
    return crc


def check_intact(arrays: Mapping[str, Any], expected: int) -> None:
    if checksum(arrays) != expected:
        raise ValueError("its tensors don't match their checksum")


def all_finite(arrays: Mapping[str, Any]) -> bool:
    """Of a sharded array, it checks the parts that this process holds."""
    return all(np.isfinite(x).all() for each in arrays.values() for _, x in own_shards(each))
