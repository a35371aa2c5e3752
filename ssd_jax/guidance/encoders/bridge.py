"""Maps a language model's tokens to the embeddings of a classifier with another tokenizer."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ssd_jax.data.tokenizer import Tokenizer


class Bridge(NamedTuple):
    """The classifier's embedding for each of the language model's tokens."""

    table: Float[np.ndarray, "vocab width"]
    exact: Bool[np.ndarray, " vocab"]  # the token is one token for the classifier too


def build_bridge(
    ours: Tokenizer, theirs: Tokenizer, their_table: Float[np.ndarray, "their_vocab width"]
) -> Bridge:
    """Embeds our tokens in their table. One that they split gets the mean of its parts."""
    texts = [piece.decode(errors="ignore") for piece in ours.pieces]
    parts = theirs.encode_literally(texts)
    by_piece = {piece: id_ for id_, piece in enumerate(theirs.pieces)}
    # GPT-2 and RoBERTa put no space before a text's first word, so a capital is the sign of one.
    spaces_first_word = ours.pieces[ours.encode(["a"])[0][0]].startswith(b" ")
    for id_, (piece, text) in enumerate(zip(ours.pieces, texts, strict=True)):
        if text[:1].isupper() and not spaces_first_word:
            continue
        # Encoded alone, the inside of a word would pass for a whole one: "ing", and not "##ing".
        # Punctuation is left as encoded, since BERT has rows for "##." that it never uses.
        is_whole = text.encode() == piece
        inside = theirs.normalized(text).encode() if is_whole else piece
        if (text[:1].isalnum() or not is_whole) and inside in by_piece:
            parts[id_] = [by_piece[inside]]
    wrapping = [id_ for text, id_, _ in theirs.template(1) if text is None]
    parts[ours.start_id] = wrapping[:1]
    for end in ours.end_ids:
        parts[end] = wrapping[-1:]
    if ours.unknown_id is not None:
        parts[ours.unknown_id] = [] if theirs.unknown_id is None else [theirs.unknown_id]

    nothing = np.zeros_like(their_table[0])  # white space, for one, is no token to BERT
    table = np.stack([their_table[ids].mean(axis=0) if ids else nothing for ids in parts])
    return Bridge(table, np.array([len(ids) == 1 and ids[0] != theirs.unknown_id for ids in parts]))
