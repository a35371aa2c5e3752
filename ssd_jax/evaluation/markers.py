"""Removes the start, end and padding tokens that other programs leave in their samples."""

import re
from collections.abc import Iterable

# An unknown word or a mask stands for a word, and removing it would hide a failure.
_USUAL = (
    r"<[|｜](?!unk|mask)[\w▁]+[|｜]>"  # DeepSeek's bars are full-width
    r"|</?s>|[<\[](?:cls|sep|pad|bos|sos|eos)[>\]]|<\w+_of_turn>"
)
_OF_DIFFUSION_LM = r"\b(?:START|END|PAD)\b"  # only in a text that has its authors' layout
_DIFFUSION_LM_LAYOUT = re.compile(r"START\s.*\s(?:END|PAD)|.*\bEND\s+START\b.*", re.DOTALL)


class Markers:
    """The usual markers in any letter case, and the bracketed ones among `names`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        own = [re.escape(x) for x in names if re.fullmatch(r"(?i)[<\[](?!.?(unk|mask)).+[>\]]", x)]
        self._marker = "|".join([f"(?i:{_USUAL})", *own])

    def removed(self, text: str, continues: bool = False) -> str:
        """The text without markers. One that `continues` a prompt keeps its leading space."""
        marker, first, last = self._marker, len(text) - len(text.lstrip()), len(text.rstrip())
        if _DIFFUSION_LM_LAYOUT.fullmatch(text.strip()):
            marker += f"|{_OF_DIFFUSION_LM}"

        def between(run: re.Match[str]) -> str:
            if run.end() >= last:
                return ""
            if run.start() <= first:
                return " " * (continues and " " in run[0])
            # A line break parts two documents, as it does in our own samples.
            return "\n" if re.sub(r"(?i)pad", "", run[0]).strip(" <>[]|｜▁") else " "

        # The lookbehind keeps a long run of spaces from being searched again at each one.
        return re.sub(rf"(?<! ) *(?:{marker})(?:\s*(?:{marker}))*(?: *$| (?! ))?", between, text)
