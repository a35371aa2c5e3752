"""A model's licence: as one line in a config, and as fields in the header of a card."""

import re
from typing import Any

UNKNOWN_LICENSE = "unknown"  # the Hub's own identifier for that
FIELDS = "license", "license_name", "license_link"

# A licence that the Hub has no identifier for is spelled as in `other: NAME <LINK>`.
_OTHER = re.compile(r"other:(?: (?P<name>.*?))??(?: <(?P<link>[^<>]*)>)?", re.DOTALL)
_IDENTIFIER = re.compile(r"\w[\w .+-]*")
_FILE, _ADDRESS = re.compile(r"[\w./-]+"), re.compile(r"https?://[^\s<>\"]+")


def spelled(header: Any, hub_id: str = "") -> str:
    """The licence in a card's header. A link to a file of the model `hub_id` becomes an address."""
    kind, name, link = (header.get(field) or "" for field in FIELDS)
    kind = ", ".join(map(str, kind)) if isinstance(kind, list) else str(kind)
    if kind not in ("other", "") or not (name or link):
        return kind
    if "/" in hub_id and _FILE.fullmatch(str(link)):
        link = f"https://huggingface.co/{hub_id}/blob/main/{link}"
    return "other:" + f" {name}" * bool(name) + f" <{link}>" * bool(link)


def header_fields(license: str) -> dict[str, Any]:
    """The inverse of `spelled`. What is no identifier or link, such as HTML, is left out."""
    fields: dict[str, Any] = dict.fromkeys(FIELDS)
    if other := _OTHER.fullmatch(license):
        name, link = other.groups("")
        return fields | {
            "license": "other",
            "license_name": name if _IDENTIFIER.fullmatch(name) else None,
            "license_link": link if _ADDRESS.fullmatch(link) or _FILE.fullmatch(link) else None,
        }
    kinds = license.split(", ")
    if not all(map(_IDENTIFIER.fullmatch, kinds)):
        kinds = [UNKNOWN_LICENSE]
    return fields | {"license": kinds if len(kinds) > 1 else kinds[0]}
