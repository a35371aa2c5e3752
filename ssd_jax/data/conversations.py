"""Conversations in users' files, and their layout as text for a tokenizer with no chat template."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ssd_jax.data.objects import as_text, is_conversation
from ssd_jax.utils.errors import InputError

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_LABEL = re.compile(rf"(?:\A|\n)<\|({'|'.join(_ROLES)})\|>(?:\n|\Z)")
# What follows the < of a label. Some tokenizers ignore white space and letter case.
_REST_OF_LABEL = rf"(?=[\\\s]*\|\s*(?i:{'|'.join(_ROLES)})\s*\|\s*>)"
_ROLES |= {"human": "user", "developer": "system", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")


class Message(NamedTuple):
    role: str
    content: str


class Conversation(str):
    """A document that `laid_out` made, and not a corpus's text that only looks like one."""


def laid_out(messages: Sequence[Message]) -> Conversation:
    """Each message follows a line such as <|user|>. A label in a message gets a backslash."""
    turns = (f"<|{role}|>\n" + re.sub(f"<{_REST_OF_LABEL}", r"<\\", x) for role, x in messages)
    return Conversation("\n".join(turns).rstrip())


class Chat(str):
    """A prompt of messages that awaits a reply. As a string it is their plain layout."""

    messages: Sequence[Message]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        chat = cls(laid_out(messages))
        chat.messages = messages
        return chat


def messages_in(text: str) -> list[Message]:
    """The inverse of `laid_out`. Any other text has no messages."""
    before, *parts = _LABEL.split(text)
    contents = (re.sub(rf"<\\{_REST_OF_LABEL}", "<", each) for each in parts[1::2])
    return [] if before else list(map(Message, parts[::2], contents))


def read_messages(value: Any, place: str) -> list[Message]:
    """Reads a list of {"role", "content"}, or of ShareGPT's {"from", "value"}."""
    messages = []
    for number, each in enumerate(value, start=1):
        where = f"{place}, message {number}"
        if not is_conversation([each]):
            raise InputError(f'{where} must be an object with a "role" and a "content".')
        role, content = each.get("role", each.get("from")), each.get("content", each.get("value"))
        if (known := _ROLES.get(str(role).strip().lower())) is None:
            raise InputError(
                f"{where} has the role {json.dumps(role, default=repr)[:40]}. "
                "The roles are system, user (or human), assistant (or gpt) and tool."
            )
        if each.get("tool_calls") or each.get("function_call"):
            raise InputError(f"{where} calls a tool. Write the call in its content, as text.")
        parts = content if isinstance(content, list) else [content]  # each {"text": "..."}
        texts = (as_text(part, "content", where, numbers=True) for part in parts)
        messages.append(Message(known, "".join(texts)))
    return messages
