"""The codec of a family that continues a prompt from left to right."""

import functools
import logging
import os

from ssd_jax.data.chat import EncodedPrompt, TemplatedChat
from ssd_jax.data.pairs import prompt_context
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families.family import Model, Request
from ssd_jax.guidance.lexical.constraints import gaps_of, literals_of
from ssd_jax.protocols import Blocks, Continuation, Sample
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

_PADDING = 8  # end tokens in a row, which packed text never has
_NOT_PACKED = (
    "The model writes only end tokens after its first document. If it was trained with "
    'data.pack=false, export it again, or add "data": {"pack": false} to "config" in config.json.'
)


def encode_prompt(model: Model, prompt: str) -> list[int]:
    tokenizer = model.tokenizer
    if model.responds:
        return prompt_context(tokenizer, prompt)
    if isinstance(prompt, EncodedPrompt):
        return list(prompt.ids)
    return tokenizer.opened(tokenizer.encode(tokenizer.trimmed(prompt)))


def _without_added_space(tokenizer: Tokenizer, document: str) -> str:
    """A tokenizer that is trained here puts a space before a text, unless that is indented."""
    is_kept = tokenizer.conventions.trimming == "none" or document.startswith("  ")
    return document if is_kept else document.removeprefix(" ")


def check_block_size(name: str, block_size: int, window: int) -> None:
    if block_size >= window:
        raise InputError(
            f"{name} ({block_size}) must be below model.max_length ({window}), "
            "to leave room for a context."
        )


def warn_of_prompts(contexts: list[list[int]], room: int, unknown: int | None) -> None:
    losses = {
        f"too long for the model's window, and cut to the last {room} tokens or fewer": (
            lambda context: len(context) > room
        ),
        "with words that the tokenizer doesn't know": lambda context: unknown in context[1:],
    }
    for loss, suffers in losses.items():
        if numbers := [n for n, ids in enumerate(contexts, start=1) if suffers(ids)]:
            shown = ", ".join(map(str, numbers[:10])) + (", ..." if len(numbers) > 10 else "")
            log.warning("Prompts %s: number %s (%d in all).", loss, shown, len(numbers))


def warn_of_long_response() -> None:
    log.warning(
        "A prompt and its response didn't fit the model's window together, so that response may "
        "be poor. Shorten the prompt, or train with a larger model.max_length."
    )


class TextCodec:
    def __init__(self, model: Model, request: Request, blocks: Blocks, room: int) -> None:
        """`room` is the part of the window that a context must leave free."""
        tokenizer, settings = model.tokenizer, request.settings
        check_block_size("block_size", room, model.config.model.max_length)
        self._tokenizer, self._prompts = tokenizer, request.prompts
        self._contexts = [encode_prompt(model, text) for text in request.prompts]
        self.longest_context = model.config.model.max_length - room
        self._cuts = [blocks.window_start(len(x), self.longest_context) for x in self._contexts]
        self.window_token, template = tokenizer.window_token, request.constraints.template
        self._literals = None if template is None else literals_of(template, tokenizer)
        self.max_new_tokens = request.constraints.tokens_to_write(settings.max_new_tokens)
        # Only in packed rows has a model seen text after an end token. Any other model would
        # write padding there, so it goes on with a new document.
        restarts = not (settings.stop_at_end or model.config.data.pack)
        self.stop_tokens = tokenizer.end_ids if settings.stop_at_end or restarts else ()
        self.next_document = [tokenizer.start_id] if restarts else None
        self._warn_of_padding = functools.cache(lambda: log.warning(_NOT_PACKED))
        if request.warns_of_prompts:
            warn_of_prompts(self._contexts, self.longest_context, tokenizer.unknown_id)

    def context(self, continuation: Continuation) -> list[int]:
        return self._contexts[continuation.prompt][self._cuts[continuation.prompt] :]

    def text_before(self, prompt: int) -> str:
        return self._prompts[prompt]

    def decode(self, continuation: Continuation) -> Sample:
        tokenizer, prompt = self._tokenizer, self._prompts[continuation.prompt]
        context, cut = self._contexts[continuation.prompt], self._cuts[continuation.prompt]
        if (
            not self.stop_tokens
            and continuation.tokens[-_PADDING:] == [tokenizer.end_id] * _PADDING
        ):
            self._warn_of_padding()
        documents: list[list[int]] = [[]]
        for token in continuation.tokens:
            if token in (tokenizer.start_id, *tokenizer.end_ids):
                documents.append([])
            else:
                documents[-1].append(token)
        # Decoded after the prompt, since some tokenizers space a token by what comes before it.
        before, whole = tokenizer.decode(context[1:]), tokenizer.decode(context[1:] + documents[0])
        text = whole[len(os.path.commonprefix([before, whole])) :]
        # A line break parts documents, since a judge would read "</s>" as four tokens of text.
        text += "".join(
            "\n" + _without_added_space(tokenizer, tokenizer.decode(x)) for x in documents[1:] if x
        )
        if typed := tokenizer.cut_space(prompt):  # which the model has written again
            text = text[: len(typed)].lstrip(" \t") + text[len(typed) :]
        elif not tokenizer.trimmed(prompt):
            text = _without_added_space(tokenizer, text)
        own = continuation.tokens, continuation.ended, cut, continuation.calls
        gaps, is_reply = self._gaps(continuation, text), isinstance(prompt, TemplatedChat)
        return Sample(str(prompt), text, *own, gaps=gaps, is_response=is_reply)

    def _gaps(self, continuation: Continuation, text: str) -> list[str] | None:
        if not (self._literals and continuation.ended):
            return None
        return continuation.gaps or gaps_of(self._literals, text)


class ResponseCodec(TextCodec):
    """For a model of pairs. As in training, a prompt that doesn't fit keeps half of the window."""

    def __init__(self, model: Model, request: Request, blocks: Blocks, room: int) -> None:
        super().__init__(model, request, blocks, room)
        self._window = model.config.model.max_length
        self._warn_of_length = functools.cache(warn_of_long_response)
        kept = min(max(self._window // 2, 2), self.longest_context)
        self._cuts = [len(x) - kept if len(x) > self.longest_context else 0 for x in self._contexts]

    def context(self, continuation: Continuation) -> list[int]:
        start, *others = self._contexts[continuation.prompt]
        return [start, *others[self._cuts[continuation.prompt] :]]

    def text_before(self, prompt: int) -> str:
        return ""

    def decode(self, continuation: Continuation) -> Sample:
        index, tokens, start = continuation.prompt, continuation.tokens, self._tokenizer.start_id
        text = self._tokenizer.decode([x for x in tokens if x != start])
        text = _without_added_space(self._tokenizer, text)
        if len(self.context(continuation)) + len(tokens) > self._window:
            self._warn_of_length()
        own = continuation.ended, self._cuts[index], continuation.calls
        gaps = self._gaps(continuation, text)
        return Sample(self._prompts[index], text, tokens, *own, gaps=gaps, is_response=True)
