"""From prompts or targets to a Diffusion-LM's known positions, and from its tokens to samples."""

import functools
import itertools
import logging

from ssd_jax.data.pairs import prompt_context
from ssd_jax.data.targets import Target
from ssd_jax.data.words import join_words, spaces_after
from ssd_jax.families.embedding.layout import SequenceLayout
from ssd_jax.families.embedding.sampler import AFTER_A_SPACE, ANYTHING
from ssd_jax.families.family import Model, Request
from ssd_jax.families.text_codec import warn_of_long_response, warn_of_prompts
from ssd_jax.protocols import Continuation, Sample
from ssd_jax.utils.errors import InputError, located

log = logging.getLogger(__name__)

_NO_TARGET = Target(None, (), "The prompt")
_WORDS_SHOWN = 8


class SequenceCodec:
    """A prompt's words are pinned at the start. With targets, each has an empty prompt."""

    stop_tokens: tuple[int, ...] = ()
    next_document: list[int] | None = None
    window_token: int | None = None

    def __init__(self, model: Model, request: Request) -> None:
        self._tokenizer, self._request = model.tokenizer, request
        self.longest_context = self.max_new_tokens = window = model.config.model.max_length
        self._layouts = []
        for target in request.targets or [_NO_TARGET] * len(request.prompts):
            with located(target.place):
                self._layouts.append(
                    SequenceLayout(target, model.tokenizer, window, request.settings)
                )
        self._prompt_words = [model.tokenizer.split_words(prompt) for prompt in request.prompts]
        for number, words in enumerate(self._prompt_words, start=1):
            if len(words) > window - 2:
                raise InputError(
                    f"Prompt {number} has {len(words)} words. "
                    f"The model's sequence holds {window - 2}."
                )
        self._warn_of_unknown_words()

    def context(self, continuation: Continuation) -> list[int]:
        prompt = self._tokenizer.word_ids(self._prompt_words[continuation.prompt])
        if prompt and self._request.prompts[continuation.prompt][-1].isspace():
            prompt.append(AFTER_A_SPACE)
        return self._layouts[continuation.prompt].known(self._gap_sizes(continuation), prompt)

    def text_before(self, prompt: int) -> str:
        return ""  # the sequence holds its prompt

    def decode(self, continuation: Continuation) -> Sample:
        request, index, calls = self._request, continuation.prompt, continuation.calls
        read = self._layouts[index].read(continuation.tokens, self._gap_sizes(continuation))
        if request.targets:
            target = request.targets[index]
            own = read.words, target.given, ",".join(target.controls), read.gaps or None
            return Sample("", read.text, read.tokens, read.ended, 0, calls, None, *own)
        prompt, before = request.prompts[index], self._prompt_words[index]
        new = slice(len(before), len(before) + request.settings.max_new_tokens)
        words, ended = read.words[new], read.ended and len(read.words) <= new.stop
        is_spaced = before and not prompt[-1].isspace() and spaces_after(before[-1:] + words[:1])[0]
        text = " " * bool(is_spaced) + join_words(words)
        return Sample(prompt, text, read.tokens[new], ended, 0, calls, words=words)

    def _gap_sizes(self, continuation: Continuation) -> list[int]:
        seed = [self._request.seed, continuation.prompt, continuation.sample]
        return self._layouts[continuation.prompt].gap_sizes(seed)

    def _warn_of_unknown_words(self) -> None:
        given = (words for layout in self._layouts for words in layout.given)
        words = list(dict.fromkeys(itertools.chain(*self._prompt_words, *given)))
        pairs = zip(words, self._tokenizer.word_ids(words), strict=True)
        if unknown := [word for word, id_ in pairs if id_ == self._tokenizer.unknown_id]:
            shown = ", ".join(unknown[:_WORDS_SHOWN]) + ", ..." * (len(unknown) > _WORDS_SHOWN)
            log.warning(
                f"Given words outside the model's vocabulary: {shown} ({len(unknown):,} in all). "
                "They are kept as they are, and the model sees each as <unk>."
            )


class SequenceResponseCodec:
    """For a model of pairs. As in training, a prompt that doesn't fit keeps half of the window."""

    stop_tokens: tuple[int, ...] = ()
    next_document: list[int] | None = None
    window_token: int | None = None

    def __init__(self, model: Model, request: Request) -> None:
        self._tokenizer, self._request = model.tokenizer, request
        self.longest_context = self.max_new_tokens = window = model.config.model.max_length
        whole = [prompt_context(model.tokenizer, prompt) for prompt in request.prompts]
        self._cuts = [len(x) - window // 2 if len(x) > window - 2 else 0 for x in whole]
        self._contexts = [x[:1] + x[1 + cut :] for x, cut in zip(whole, self._cuts, strict=True)]
        self._warn_of_length = functools.cache(warn_of_long_response)
        warn_of_prompts(whole, window - 2, model.tokenizer.unknown_id)

    def context(self, continuation: Continuation) -> list[int]:
        prompt = self._contexts[continuation.prompt]
        return prompt + [ANYTHING] * (self.longest_context - len(prompt))

    def text_before(self, prompt: int) -> str:
        return ""

    def decode(self, continuation: Continuation) -> Sample:
        tokenizer, index = self._tokenizer, continuation.prompt
        marks = tokenizer.start_id, tokenizer.end_id, tokenizer.vocab_size
        after = continuation.tokens[len(self._contexts[index]) :]
        whole = list(itertools.takewhile(lambda token: token not in marks, after))
        if len(whole) == len(after):
            self._warn_of_length()
        words = tokenizer.words(tokens := whole[: self._request.settings.max_new_tokens])
        own = len(tokens) == len(whole) < len(after), self._cuts[index], continuation.calls
        prompt = self._request.prompts[index]
        return Sample(prompt, join_words(words), tokens, *own, words=words, is_response=True)
