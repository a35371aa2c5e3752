"""Reads a tokenizer in transformers' layout, and the conventions that its model's files state."""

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


def from_hub(name: str, end_ids: Sequence[int] = ()) -> Tokenizer:
    """`end_ids` are those that the model's config and its generation config name."""
    loaded = hub_tokenizer(name)
    with _loading(name):
        definition = loaded.backend_tokenizer.to_str()
        # With only a config.json to go by, transformers makes a tokenizer that knows no words.
        if len(loaded) <= len(loaded.all_special_ids):
            raise ValueError("it has no vocabulary file")
    own_end = loaded.eos_token_id if loaded.eos_token else loaded.sep_token_id
    ends = list(dict.fromkeys(x for x in (own_end, *end_ids) if x in range(len(loaded))))
    if not ends:
        raise InputError(f"The tokenizer {name} has no end-of-text or separator token.")

    example, added = loaded.backend_tokenizer.encode("a"), loaded.get_added_vocab()
    adds_start = example.sequence_ids[:1] == [None]
    separators = [added[x] for x in _DOCUMENT_SEPARATORS if x in added]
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


def for_new_model(tokenizer: Tokenizer) -> Tokenizer:
    """For a model that learns to write only here, from trimmed documents that are cut into rows."""
    theirs = tokenizer.conventions
    return tokenizer.with_conventions(
        start="separator" if tokenizer.start_id in tokenizer.end_ids else "document",
        trimming="outer",
        reads_markers=bool(theirs.chat_template),
    )
