"""Makes users' text safe to print, whatever characters it holds."""

import re

_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Returns `text` as one line, with line breaks, escapes and direction overrides spelled out."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def plain_markdown(text: str) -> str:
    """Escapes what Markdown would take for formatting. An underscore inside a word is not."""
    return re.sub(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
