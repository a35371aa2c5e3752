"""A model for lm-evaluation-harness, which follows the conventions of that library's `hf` model."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ssd_jax.config.rules import POSITIVE, between, check_value
from ssd_jax.config.sections import MAX_DRAWS, SEED
from ssd_jax.data.chat import EncodedPrompt, TemplatedChat
from ssd_jax.data.conversations import Message
from ssd_jax.evaluation import likelihood
from ssd_jax.families.family import Model
from ssd_jax.families.text_codec import encode_prompt
from ssd_jax.families.token_losses import score_ends
from ssd_jax.sampling.pipeline import samples_of
from ssd_jax.sampling.plan import make_plan
from ssd_jax.utils.errors import InputError, located
from ssd_jax.utils.progress import progress_bar

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise InputError(
        f"lm-evaluation-harness needs the module {error.name}. "
        'Install it with pip install "ssd_jax[harness]".'
    ) from None

_LIMITS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"
_DEFAULT_LIMIT = 256

Pair = tuple[list[int], list[int]]  # a context's tokens, and its continuation's


class HarnessModel(TemplateLM):
    """What `LanguageModel.for_harness` returns. Give it to `lm_eval.simple_evaluate` as `model`."""

    def __init__(self, model: Model, name: str, batch_size: int, draws: int, seed: int) -> None:
        super().__init__()
        self._model, self._tokenizer, self._name = model, model.tokenizer, name
        self._batch_size = check_value("batch_size", batch_size, int, POSITIVE)
        self._draws = check_value("draws", draws, int, between(1, MAX_DRAWS))
        self._seed = check_value("seed", seed, int, SEED)
        self.scores_by_a_bound = model.family.likelihood_bound(model) is not None
        self._used: dict[str, Any] = {}
        self.max_length = model.config.model.max_length

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to its results' `config`."""
        return {"model": self._name, "family": self._model.family.name, **self._used}

    # Tokens

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @functools.cached_property
    def prefix_token_id(self) -> int:
        """A chat model may name a BOS that it never adds, and the harness then uses that."""
        named = dict(self._tokenizer.conventions.template_tokens)
        name = named.get("bos_token") or named.get("eos_token")
        if name and self._tokenizer.conventions.start == "separator":
            return self._tokenizer.encode(name)[0]
        return self._tokenizer.start_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """A token that only parts documents, as GPT-2's does, opens no context."""
        ids = self._tokenizer.encode(string)
        is_bare = add_special_tokens is False or self._tokenizer.conventions.start == "separator"
        return ids if is_bare else self._tokenizer.opened(ids)

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.digest[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.conventions.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last message is the opening of the reply."""
        messages = [Message(each["role"], each["content"]) for each in chat_history]
        opening = "" if add_generation_prompt else messages.pop().content
        return TemplatedChat.of(self._tokenizer, messages) + opening

    # Scoring

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        texts = [each for each, *_ in requests]
        pairs = [(context, continuation) for _, context, continuation in requests]
        if self._model.responds:
            rows = likelihood.rows_of(self._model, [x for _, x in texts], [x for x, _ in texts])
            pairs = [(row[:first], row[first:]) for row, first in zip(*rows, strict=True)]
        for (_, text), (_, tokens) in zip(texts, pairs, strict=True):
            if not 0 < len(tokens) <= self.max_length:
                raise InputError(
                    f"The continuation {text[:40]!r} has {len(tokens):,} tokens of its own, and "
                    f"this model can score from 1 to {self.max_length:,}."
                )
        if self.scores_by_a_bound:
            greedy = self._are_greedy(texts, max((len(x) for _, x in pairs), default=1))
            scores = list(zip(self._bounds(pairs), greedy, strict=True))
        else:
            scores = self._exact(pairs)
        for each, score in zip(texts, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", each, score)
        return scores

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        if self._model.responds:
            raise InputError("A model of pairs scores only responses, and not whole documents.")
        # The `hf` model scores the BOS that a tokenizer adds, after a prefix token of its own.
        has_bos = self._tokenizer.conventions.start == "window" and not self.scores_by_a_bound
        documents = [self.tok_encode(each.args[0], has_bos) for each in requests]
        if self.scores_by_a_bound:  # which reads long text in strides of its own
            totals = self._bounds([([self.prefix_token_id], each) for each in documents])
        else:
            window = self.prefix_token_id, self.max_length, 1
            windows = [
                list(map(make_disjoint_window, get_rolling_token_windows(each, *window)))
                for each in documents
            ]
            scores = iter(self._exact(list(itertools.chain(*windows))))
            totals = [sum(next(scores)[0] for _ in each) for each in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def _exact(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        with located(f"{self._name} can't score a task's texts"):
            self._model.family.next_token_model(self._model)
        self._used["scored_by"] = likelihood.scored_by(self._model)
        rows = [(context + own)[-self.max_length - 1 :] for context, own in pairs]
        with progress_bar() as bar:
            advance = functools.partial(bar.advance, bar.add_task("", total=1))
            return score_ends(self._model, rows, [len(own) for _, own in pairs], advance)

    def _bounds(self, pairs: Sequence[Pair]) -> list[float]:
        model = self._model
        # Only a model of packed text can leave what follows a continuation unknown.
        with_end = not (model.family.continues_text and model.config.data.pack)
        self._used |= {"scored_by": likelihood.scored_by(model), "draws": self._draws}
        self._used["scores_include_the_end"] = with_end
        rows, firsts = [context + own for context, own in pairs], [len(x) for x, _ in pairs]
        with progress_bar() as bar:
            advance = functools.partial(bar.advance, bar.add_task("", total=1))
            own = self._draws, self._seed, advance, with_end
            return likelihood.bounds_of_rows(model, rows, firsts, *own).log_probs.tolist()

    def _are_greedy(self, pairs: Sequence[tuple[str, str]], tokens: int) -> list[bool]:
        """A bound names no best token, so the model writes after each context, to compare."""
        contexts = list(dict.fromkeys(context.rstrip() for context, _ in pairs))
        wholes = dict(zip(contexts, self._written(contexts, {_LIMITS[0]: tokens}), strict=True))
        found = []
        for context, continuation in pairs:
            text, wanted = wholes[kept := context.rstrip()], (context + continuation)[len(kept) :]
            if self._model.responds or not kept:  # and so the text has no space before it
                wanted = wanted.lstrip()
            is_cut = wanted[-1:].isalnum() and text[len(wanted) :][:1].isalnum()
            found.append(text.startswith(wanted) and not is_cut)
        return found

    # Writing

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(index)
        texts = [""] * len(requests)
        for indices in groups.values():
            contexts, options = [requests[n].args[0] for n in indices], requests[indices[0]].args[1]
            for index, text in zip(indices, self._written(contexts, options), strict=True):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return texts

    def _written(self, contexts: Sequence[str], options: Mapping[str, Any]) -> list[str]:
        arguments = self._arguments(dict(options))
        prompts = [self._prompt(each, arguments["max_new_tokens"]) for each in contexts]
        with located("A task's generation_kwargs or contexts"):
            plan = make_plan(
                self._model, prompts, seed=self._seed, batch_size=self._batch_size, **arguments
            )
        self._used["decoder"] = plan.writer.decoder.name
        with progress_bar() as bar:
            return [each.text for each in bar.track(samples_of(plan), len(prompts))]

    def _arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """`generate`'s arguments. An option that isn't the harness's is one of our settings."""
        stops = [options.pop(name, None) or [] for name in ("until", "stop")]
        until = [x for each in stops for x in ([each] if isinstance(each, str) else each)]
        limits = [options.pop(name) for name in _LIMITS if name in options]
        if any(each != limits[0] for each in limits):
            raise InputError(f"A task has the limits {limits}. Give only {_LIMITS[0]}.")
        temperature = options.pop("temperature", None)
        if options.pop("do_sample", bool(temperature)):
            options["temperature"] = 1.0 if temperature is None else temperature
        elif "temperature" in self._model.family.sample_settings:
            options["temperature"] = 0.0
        return options | {
            "stop": list(filter(None, until)),
            "max_new_tokens": check_value(_LIMITS[0], [*limits, _DEFAULT_LIMIT][0], int, POSITIVE),
        }

    def _prompt(self, context: str, limit: int) -> str:
        """Cuts a context's start, so that its continuation fits the window beside it."""
        if self._model.responds or not self._model.family.continues_text:
            return context
        ids = encode_prompt(self._model, context)
        if self._tokenizer.conventions.start == "separator":
            ids = self.tok_encode(self._tokenizer.trimmed(context)) or [self.prefix_token_id]
        room = self.max_length - limit
        return EncodedPrompt.with_ids(context, ids[-room:] if room > 0 else ids)
