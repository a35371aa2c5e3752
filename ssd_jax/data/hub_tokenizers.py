"""Reads a tokenizer in transformers' layout, and the conventions that its model's files state."""

import json
from collections.abc import Sequence
from typing import Any

from ssd_jax.data.conventions import Conventions
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import user_path

# Chat models keep these from pretraining, and name the end of a turn as their eos_token.
_DOCUMENT_SEPARATORS = "<|endoftext|>", "<|end_of_text|>"


def hub_tokenizer(name: str) -> Any:
    """Loads transformers' own tokenizer object, from a Hub id or a folder."""
    import transformers  # takes seconds

    with _loading(name):
        return transformers.AutoTokenizer.from_pretrained(
            str(user_path(name)) if name.startswith("~") else name, trust_remote_code=False
        )


def _loading(name: str) -> Any:
    remedy = "Give a folder with its files, or check the Hub id and that it can be downloaded."
    return explained(f"Can't load the tokenizer {name}", remedy)


def from_hub(name: str, end_ids: Sequence[int] = (), size: int | None = None) -> Tokenizer:
    """The model's own files give `end_ids`, and the `size` of its weights' vocabulary."""
    loaded = hub_tokenizer(name)
    with _loading(name):
        definition = loaded.backend_tokenizer.to_str()
        # With only a config.json to go by, transformers makes a tokenizer that knows no words.
        if len(loaded) <= len(loaded.all_special_ids):
            raise ValueError("it has no vocabulary file")
    if size is not None and len(loaded) > size:
        definition = _without_markers_past(size, definition)
    known = range(min(len(loaded), size or len(loaded)))
    own_end = loaded.eos_token_id if loaded.eos_token_id in known else loaded.sep_token_id
    ends = list(dict.fromkeys(x for x in (own_end, *end_ids) if x in known))
    if not ends:
        raise InputError(f"The tokenizer {name} has no end-of-text or separator token.")

    example, added = loaded.backend_tokenizer.encode("a"), loaded.get_added_vocab()
    adds_start = example.sequence_ids[:1] == [None]
    separators = [added[x] for x in _DOCUMENT_SEPARATORS if added.get(x) in known]
    template = loaded.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    names = loaded.special_tokens_map.items() if template else ()
    conventions = Conventions(
        start="window" if adds_start else "separator",
        other_end_ids=tuple(ends[1:]),
        trimming="none",
        reads_markers=True,
        chat_template=template or "",
        template_tokens=tuple((key, x) for key, x in names if isinstance(x, str)),
    )
    start = example.ids[0] if adds_start else [*separators, *ends][0]
    return Tokenizer(definition, start, ends[0], conventions)


def _without_markers_past(size: int, definition: str) -> str:
    """A pad token is often added to a tokenizer after its model was trained."""
    parts = json.loads(definition)
    parts["added_tokens"] = [x for x in parts["added_tokens"] if x["id"] < size or not x["special"]]
    return json.dumps(parts, ensure_ascii=False)


def lower_casing(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokenizer, but it first puts a text in lower case."""
    parts = json.loads(tokenizer.definition)
    steps = [{"type": "Lowercase"}, *filter(None, [parts["normalizer"]])]
    parts["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return Tokenizer.from_record(json.dumps(parts), tokenizer.as_record())


def for_new_model(tokenizer: Tokenizer) -> Tokenizer:
    """For a model that learns to write only here, from trimmed documents that are cut into rows."""
    theirs = tokenizer.conventions
    return tokenizer.with_conventions(
        start="separator" if tokenizer.start_id in tokenizer.end_ids else "document",
        trimming="outer",
        reads_markers=bool(theirs.chat_template),
    )
