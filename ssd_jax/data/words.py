"""What a word is, in any script, for the metrics, the tokenizers and the constraints.

A word is a run of letters, digits and combining marks. In a script that is written with no spaces,
such as Chinese or Thai, each character counts as a word. The patterns use Unicode's properties,
and mean the same to `regex` as to the tokenizers library.
"""

import itertools
import unicodedata
from collections.abc import Sequence

import regex

UNKNOWN = "<unk>"  # as WikiText and the Penn Treebank spell a word that they left out
_SCRIPTS_WITH_NO_SPACES = "Han Hiragana Katakana Thai Lao Khmer Myanmar Tai_Tham Javanese Yi"
_UNSPACED = "[ー" + "".join(rf"\p{{{name}}}" for name in _SCRIPTS_WITH_NO_SPACES.split()) + "]"
_WIDE_MARK = "[、。〈-】〔-〟・！（），：；？]"  # punctuation that takes no space either
_FOREIGN_MARK = "(?![\0-\u00ff\u2000-\u206f])\\p{P}"  # punctuation that English doesn't use
_IN_A_WORD = "\\p{M}\u00ad\u200c\u200d"  # combining marks, the soft hyphen and the joiners
_CHARACTER = rf"{_UNSPACED}\p{{M}}*"
_LETTER = rf"(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}_{_IN_A_WORD}])"
_MARK = r"(?=\S)\X"  # one grapheme, so that an emoji stays whole
_CLITIC = r"n['’]t\b|['’](?:s|re|ve|ll|d|m)\b"

WORD = rf"{_CHARACTER}|{_LETTER}+|{_MARK}"
SPELLED_WORD = rf"{_CHARACTER}|{_LETTER}+(?:['’-]{_LETTER}+)*|{_MARK}"  # as "don't" or "well-run"
TREEBANK_WORD = rf"{UNKNOWN}|{_LETTER}+(?=n['’]t\b)|{_CLITIC}|\d+(?:[.,]\d+)+|{WORD}"
_CLOSING = rf"[.,;:!?%)\]।॥،؛؟۔።։-]|{_CLITIC}"
NO_SPACE = rf" (?={_CLOSING}|{_UNSPACED}|{_WIDE_MARK})|(?<=[£$€(\[-]|{_UNSPACED}|{_WIDE_MARK}) "

# GPT-2's pieces, each with the space before it, except that a combining mark doesn't end one.
_SPACED_PIECE = r"'s|'t|'re|'ve|'m|'ll|'d| ?(?:{})| ?\p{{N}}+| ?{}+|\s+(?!\S)|\s+"
_OTHER = r"[^\s\p{L}\p{N}]"
BPE_PIECE = _SPACED_PIECE.format(rf"\p{{L}}[\p{{L}}{_IN_A_WORD}]*", _OTHER)
WORD_PIECE = _SPACED_PIECE.format(
    rf"{UNKNOWN}|{_CHARACTER}|\p{{L}}(?:(?!{_UNSPACED})[\p{{L}}{_IN_A_WORD}])*",
    rf"(?:(?!{UNKNOWN}){_OTHER})",
)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def lower_words(text: str) -> tuple[str, ...]:
    """Splits a text into lower-cased words and punctuation marks."""
    return tuple(regex.findall(WORD, composed(text.lower())))


def split_words(text: str) -> list[str]:
    """Splits much as the Penn Treebank does: "do n't", "family - friendly"."""
    return regex.findall(TREEBANK_WORD, composed(text))


def join_words(words: Sequence[str]) -> str:
    return regex.sub(NO_SPACE, "", " ".join(words))


def spaces_after(words: Sequence[str]) -> list[bool]:
    """Returns whether a space follows each word when the words are joined."""
    between = [not regex.search(NO_SPACE, f"{a} {b}") for a, b in itertools.pairwise(words)]
    return [*between, False][: len(words)]


def closes(text: str) -> bool:
    """Whether `text` opens with a mark or a clitic that has no space before it."""
    return bool(regex.match(_CLOSING, text))


def needs_space(before: str, after: str) -> bool:
    """Whether two texts, of which the first is not empty, have a space between them."""
    opens = regex.search(r"""(?:(?:^|\s)["']|[\s/\p{Ps}\p{Pi}])\Z""", before[-2:])
    return not opens and spaces_after([before[-1], after])[0]


def is_letter(character: str) -> bool:
    """Whether two such characters, side by side, are in one word."""
    return bool(regex.fullmatch(_LETTER, character))


def is_word(word: str) -> bool:
    """Whether it has a letter or a digit, unlike a punctuation mark."""
    return any(map(str.isalnum, word))


def lacks_spaces(text: str) -> bool:
    """Whether any of `text` is in a script that is written with no spaces."""
    return not text.isascii() and bool(regex.search(_UNSPACED, text))


def spaced(text: str) -> str:
    """For metrics made for English: spaces out other scripts' marks, and words with no spaces."""
    cut, count = regex.subn(rf"{_CHARACTER}|{_FOREIGN_MARK}", r" \g<0> ", text := composed(text))
    return " ".join(cut.split()) if count else text
