"""The README.md of an exported folder, in the form that the Hub shows as a model card."""

import contextlib
import dataclasses
import logging
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from ssd_jax.config.rules import check_value
from ssd_jax.storage import licenses
from ssd_jax.storage.licenses import UNKNOWN_LICENSE
from ssd_jax.storage.source import Source
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.text import plain_markdown, printable

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


class CardText(NamedTuple):
    """A family's part of a card."""

    title: str
    tags: tuple[str, ...] = ()
    rows: Mapping[str, str] = {}  # for the table of the model's sizes
    usage: str = "Sample from it with its folder or its Hub id:"
    flags: str = '--model FOLDER_OR_ID --prompt "The"'


def _parsed(card: bytes) -> Any:
    from huggingface_hub import ModelCard  # not for the commands that read no card

    with explained("The model's README.md is not a model card", "Mend its header, or remove it."):
        return ModelCard(card.decode("utf-8-sig"), ignore_metadata_errors=True)


def license_of(card: bytes, hub_id: str = "") -> str:
    return licenses.spelled(_parsed(card).data, hub_id) if card else ""


def with_license(card: bytes, license: str | None) -> bytes:
    """Returns the card with `license` in its header, or as it is for None."""
    if license is None:
        return card
    check_value("license", license, str, (bool, "a licence's identifier"))
    fields = licenses.header_fields(license)
    if licenses.spelled(fields) != license:
        raise InputError(
            f"The licence {license!r} is neither an identifier, such as apache-2.0, nor of the "
            "form 'other: NAME <LINK>'."
        )
    if (before := license_of(card)) not in ("", UNKNOWN_LICENSE, license):
        log.warning(
            f"The card's licence was {before}. Check that it allows {license} in its place."
        )
    parsed = _parsed(card)
    for name, value in fields.items():
        parsed.data[name] = value
    return str(parsed).encode()


def public_name(name: str) -> str:
    """`name` if it is a Hub id or a bundled model's name. A local path stays private."""
    return name if name and Source(name).is_on_hub else ""


def downloaded_name(name: str) -> str:
    """`name` if this machine has downloaded it from the Hub, which shows that it is no path."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # it doesn't even have the form of a Hub id
        if name and isinstance(try_to_load_from_cache(name, "config.json"), str):
            return name
    return ""


def as_base_model(stored: StoredModel, name: str) -> StoredModel:
    """For weights that will be changed: their card gives way to a record of their origin.

    `name` is the model's public name, or is empty if it has none.
    """
    model = stored.config.model
    base_model = name or model.base_model
    try:
        base_license = license_of(stored.card, name)
        if base_license in ("", UNKNOWN_LICENSE):
            base_license = model.base_license or base_license
    except ValueError as error:
        log.warning("The base model's licence is not known. %s", error)
        base_license = ""
    model = dataclasses.replace(model, base_model=base_model, base_license=base_license)
    return stored._replace(config=dataclasses.replace(stored.config, model=model), card=b"")


def export_card(model: StoredModel, text: CardText, needed: list[dict[str, str]]) -> bytes:
    """A new card. `needed` are the records of the extensions that the model uses."""
    from huggingface_hub import ModelCardData

    network, needed = model.config.model, [each for each in needed if each["kind"] != "loss"]
    base, license = network.base_model, network.base_license or UNKNOWN_LICENSE
    header = ModelCardData(
        base_model=base if HUB_ID.fullmatch(base) else None,  # the Hub takes only its own ids here
        library_name="ssd_jax",
        pipeline_tag="text-generation",
        tags=[*text.tags, "jax"],
        **licenses.header_fields(license),
    )
    rows = {
        "Weights": f"{sum(x.size for x in model.weights.values()):,}",
        "Backbone": f"{network.layers} layers of width {network.width}, with {network.heads} heads",
        "Vocabulary": f"{model.tokenizer.vocab_size:,} tokens",
        "Window": f"{network.max_length} tokens",
        **text.rows,
        **{f"Custom {each['kind']}": f"{each['name']}, from {each['file']}" for each in needed},
    }
    if base or network.base_license:
        rows |= {"Base model": base or "A local model", "Licence of the base model": license}
    table = "".join(f"| {name} | {plain_markdown(value)} |\n" for name, value in rows.items())
    files = sorted({printable(each["file"]) for each in needed})
    imports = "".join(f" --import {shlex.quote(file)}" for file in files if file)
    return f"""\
---
{header.to_yaml()}
---

# {text.title}

Exported by `ssd_jax`. {text.usage}

```bash
python -m ssd_jax.sample {text.flags}{imports}
```

| | |
|---|---|
{table}
The training text may have a licence of its own, and a base model's card may ask for credit.
""".encode()


def transformers_card(model_type: str) -> bytes:
    return f"""\
---
library_name: transformers
---

# A {model_type} model

Converted to safetensors by `ssd_jax`, in the layout that it came in.
The licence of the original applies.
""".encode()
