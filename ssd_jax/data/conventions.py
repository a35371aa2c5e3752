"""How a model expects its text: what opens and ends it, and what is done to it on the way in."""

import dataclasses
import re
from typing import Any, Literal, Self

# Blank lines, then one space. A lone space is left by a separator, and isn't indentation.
_BEFORE_INDENTATION = re.compile(r"\A(\s*\n)?( (?! ))?")


def trim(document: str) -> str:
    """Cuts the white space round a document, except for the indentation of its first line."""
    return _BEFORE_INDENTATION.sub("", document.rstrip())


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The defaults are those of a model that is trained here. A Hub model's files give its own.

    Attributes:
        start: What the start token is. "document": it opens each document. "window": it is a BOS
            that the tokenizer adds to any input, so it also opens each window of a long text.
            "separator": it is only what parts documents.
        other_end_ids: The tokens that end a text besides the end token.
        trimming: What the model's training cut from the ends of a text, and so what is cut from a
            prompt: "outer" is `trim`, and "all" also cuts the first line's indentation.
        reads_markers: Whether a special token's name in a prompt, such as <|im_start|>, is that
            token. In a corpus it never is.
        chat_template: The Jinja template that lays out a conversation, if there is one.
        template_tokens: The names that it may use, such as bos_token, with their text.
    """

    start: Literal["document", "window", "separator"] = "document"
    other_end_ids: tuple[int, ...] = ()
    trimming: Literal["outer", "all", "none"] = "outer"
    reads_markers: bool = False
    chat_template: str = ""
    template_tokens: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_record(cls, record: dict) -> Self:
        """Reads what `dataclasses.asdict` gave, after JSON has made lists of its tuples."""
        ends, tokens = tuple(record["other_end_ids"]), tuple(map(tuple, record["template_tokens"]))
        fields: dict[str, Any] = record | {"other_end_ids": ends, "template_tokens": tokens}
        return cls(**fields)

    def trimmed(self, document: str) -> str:
        if self.trimming == "none":
            return document
        return document.strip() if self.trimming == "all" else trim(document)
