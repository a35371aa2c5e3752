"""Lays out a conversation by a tokenizer's chat template, so that no message can forge a turn."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import tokenizers

from ssd_jax.data.conversations import Message
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.utils.errors import InputError, explained

# While the template runs, a character of private use stands for the first of a marker in a message.
_FIRST_STAND_IN = 0x100000
_HOLE = "\U0010fffd"


class EncodedPrompt(str):
    """A prompt whose context is `ids`, and not what encoding its text would give."""

    ids: list[int]

    @classmethod
    def with_ids(cls, text: str, ids: list[int]) -> Self:
        prompt = cls(text)
        prompt.ids = ids
        return prompt


class TemplatedChat(EncodedPrompt):
    """Messages as a chat template spells them. Only `ids` tells a real marker from a quoted one."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, messages: Sequence[Message]) -> Self:
        if not tokenizer.conventions.chat_template:
            raise InputError(
                "This model's tokenizer has no chat template, so its prompt can't be a list of "
                "messages. Use a chat model, or write the prompt as text."
            )
        ids = tokenizer.opened(encode_chat(tokenizer, messages, for_reply=True))
        return cls.with_ids(_rendered(tokenizer, messages, for_reply=True), ids)


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], for_reply: bool = False
) -> list[int]:
    """The template's tokens, in which a marker that a message itself holds is only text.

    They include any start or end token that the template writes. With `for_reply`, they end in what
    opens the assistant's next turn.
    """
    _refuse_plain_separators(tokenizer, messages, for_reply)
    names = sorted(filter(None, tokenizer.markers.values()), key=len, reverse=True)
    stand_ins = {name[0]: chr(_FIRST_STAND_IN + ord(name[0]) % 0xF000) for name in names}

    def hidden(text: str) -> str:
        for name in (name for name in names if name in text):
            text = text.replace(name, stand_ins[name[0]] + name[1:])
        return text

    shown = _rendered(tokenizer, [Message(*map(hidden, each)) for each in messages], for_reply)
    text = shown.translate({ord(x): first for first, x in stand_ins.items()})
    ids = []
    for id_, (start, stop) in tokenizer.encode_with_offsets(text):
        is_forged = id_ in tokenizer.markers and shown[start:stop] != text[start:stop]
        ids += tokenizer.spelled_out(id_) if is_forged else [id_]
    return ids


def _refuse_plain_separators(
    tokenizer: Tokenizer, messages: Sequence[Message], for_reply: bool
) -> None:
    """Some templates part turns by ordinary text, such as [/INST], which no token sets apart."""
    roles = tuple(each.role for each in messages)
    for separator in _plain_separators(tokenizer, roles, for_reply):
        for content in (each.content for each in messages if separator in each.content):
            raise InputError(
                f"The message {content[:40]!r} holds {separator!r}, which this tokenizer's chat "
                "template would read as the start of another turn. Remove it from the message."
            )


@functools.lru_cache(maxsize=256)
def _plain_separators(tokenizer: Tokenizer, roles: tuple[str, ...], for_reply: bool) -> list[str]:
    holes = [Message(role, _HOLE) for role in roles]
    _, *after = _rendered(tokenizer, holes, for_reply).split(_HOLE)
    names = list(filter(None, tokenizer.markers.values()))
    return [x.strip() for x in after if x.strip() and not any(name in x for name in names)]


def _rendered(tokenizer: Tokenizer, messages: Sequence[Message], for_reply: bool) -> str:
    with explained("The tokenizer's chat template can't lay out this conversation"):
        return _renderer(tokenizer).apply_chat_template(
            [each._asdict() for each in messages], tokenize=False, add_generation_prompt=for_reply
        )


@functools.lru_cache(maxsize=4)
def _renderer(tokenizer: Tokenizer) -> Any:
    """transformers' own, which runs the template in Jinja's sandbox."""
    import transformers  # takes seconds

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.definition),
        chat_template=tokenizer.conventions.chat_template,
        **dict(tokenizer.conventions.template_tokens),
    )
