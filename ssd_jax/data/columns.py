"""Makes a document, or a prompt and its response, from the columns of each row."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ssd_jax.config.sections import CHAT_COLUMNS
from ssd_jax.data.conventions import trim
from ssd_jax.data.conversations import Chat, Message, laid_out, read_messages
from ssd_jax.data.objects import as_text, is_conversation, with_nested
from ssd_jax.data.text_files import Cell, find_column, no_column


def text_columns(column: str, prompt_column: str) -> list[str]:
    """By default, a row with no text may have a conversation."""
    if column != "text":
        return [column]
    return [prompt_column] if prompt_column in CHAT_COLUMNS else [column, *CHAT_COLUMNS]


def prompt_columns(column: str, names: Iterable[str] = ()) -> list[str]:
    """The columns of instruction,input, unless one of the `names` has that comma itself."""
    return [column] if find_column(list(names), [column]) else column.split(",")


def joined(parts: Sequence[str]) -> str:
    """One prompt from several columns. A blank line parts those that have text."""
    return parts[0] if len(parts) == 1 else "\n\n".join(filter(None, map(trim, parts)))


def document_in(cell: Cell) -> str:
    if cell.value == [] or is_conversation(cell.value):
        return laid_out(_messages(cell))
    return as_text(cell.value, cell.column, cell.place)


def pairs_in(cells: Iterable[Cell], column: str) -> Iterator[tuple[str, str]]:
    """Each row's prompt, from `column`, and its response. A row may lack all but the first part."""
    unseen: dict[str, Exception] | None = None
    for cell in cells:
        if cell.value == [] or is_conversation(cell.value):
            yield _last_exchange(_messages(cell, column))
            continue
        columns = prompt_columns(column, cell.other_fields)
        fields = with_nested(cell.other_fields, columns)
        names = [find_column(fields, [each]) for each in columns]
        lacking = [each for each, name in zip(columns, names, strict=True) if name is None]
        if unseen is None or names[0] is None:
            unseen = {x: no_column(cell.place, [cell.column, *fields], [x]) for x in lacking}
        if names[0] is None:
            raise unseen[columns[0]]
        unseen = {x: error for x, error in unseen.items() if x in lacking}
        parts = ["" if x is None else _prompt_text(fields[x], x, cell.place) for x in names]
        yield joined(parts), as_text(cell.value, cell.column, cell.place, numbers=True)
    for error in (unseen or {}).values():  # no row has it, so its name is mistaken
        raise error


def prompt_in(cell: Cell) -> str:
    """A prompt to sample from. A conversation's is all that comes before its last response."""
    if not is_conversation(cell.value):
        return as_text(cell.value, cell.column, cell.place, numbers=True)
    messages = _messages(cell)
    return Chat.of(messages[:-1] if messages[-1].role == "assistant" else messages)


def _prompt_text(value: Any, name: str, place: str) -> str:
    if is_conversation(value):
        return laid_out(read_messages(value, place))
    return "" if value is None else as_text(value, name, place, numbers=True)


def _messages(cell: Cell, prompt_column: str = "") -> list[Message]:
    messages, fields = read_messages(cell.value, cell.place), cell.other_fields
    name = find_column(fields, [prompt_column]) if prompt_column else None
    if name and messages and all(each.role == "assistant" for each in messages):
        # TRL keeps the earlier turns in a column of their own.
        turns = [{"role": "user", "content": fields[name]}]
        turns = fields[name] if is_conversation(fields[name]) else turns
        messages = read_messages(turns, cell.place) + messages
    if messages and messages[0].role != "system" and fields.get("system"):  # as in ShareGPT
        messages.insert(0, Message("system", as_text(fields["system"], "system", cell.place)))
    return messages


def _last_exchange(messages: Sequence[Message]) -> tuple[str, str]:
    for at in reversed(range(len(messages))):
        if messages[at].role == "assistant":
            return laid_out(messages[:at]), messages[at].content
    return "", ""
