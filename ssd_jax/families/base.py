"""The parts of `Family` and `Sampler` that most families share."""

import functools
import logging
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from ssd_jax.config.sections import Config
from ssd_jax.data.dataset import read_text_data
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.families import pretrained
from ssd_jax.families.family import Family, Model, Request, TrainingStart
from ssd_jax.families.text_codec import ResponseCodec, TextCodec
from ssd_jax.guidance.draws import DrawGuidance, DrawState, reads_draws
from ssd_jax.guidance.gradient import BoundGuide, LogitGuidance, first_states
from ssd_jax.guidance.lexical.constraints import build_constraint
from ssd_jax.guidance.lexical.spacing import NewWord
from ssd_jax.nn.weights import Weights
from ssd_jax.protocols import Blocks, Codec, Context, ContextCache, EarlyExit, Guidance, Step
from ssd_jax.storage.architectures import Task
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)


def warn_of_idle(request: Request, names: Collection[str], reason: str) -> None:
    """Names the settings that the caller changed, but that the rest of the request leaves idle."""
    if idle := sorted(request.changed & set(names)):
        log.warning(f"These settings don't apply {reason}: {', '.join(idle)}.")


class BaseSampler(struct.PyTreeNode):
    """A sampler with no cache and no early exit. Subclasses declare their fields as a dataclass."""

    @property
    def early_exit(self) -> EarlyExit | None:
        return None

    @property
    def caches_context(self) -> bool:
        return False

    @property
    def prefill_predicts(self) -> bool:
        return False

    def window_start(self, length: int, longest: int) -> int:
        """As in SSD-LM, the context keeps all that fits."""
        return max(length - longest, 0)

    def prefill(self, context: Context, earlier: ContextCache = None) -> ContextCache:
        return None

    @property
    def refresh_every(self) -> Int[Array, ""] | None:
        return None

    def refresh(self, cache: ContextCache, state: Any, step: Step) -> ContextCache:
        return cache

    def settled(self, state: Any) -> Bool[Array, "batch block"] | None:
        return None


class BaseFamily(Family):
    """A family that trains on a corpus of text, and can start from a model of its own kind."""

    pretrained_tasks: ClassVar[tuple[Task, ...]] = ()  # what it starts from in transformers' layout
    other_bases: ClassVar[tuple[str, ...]] = ()  # the other families that it can start from
    cuts_documents: ClassVar[bool] = False  # if not, a long document goes on in the next row

    def outline(self, config: Config) -> tuple[Config, Tokenizer | None]:
        return pretrained.outline(config, self.pretrained_tasks)

    def start(self, config: Config, resumed: StoredModel | None) -> TrainingStart:
        if config.model.adapter_rank and "causal LM" not in self.pretrained_tasks:
            raise InputError(f"A model of the family {self.name} takes no model.adapter_rank.")
        if config.data.prompt_column and config.data.pack and not self._keeps_pairs_apart(config):
            raise InputError(
                f"The objective of {self.name} may let packed pairs see each other. Set "
                "data.pack=false, or give that objective's class keeps_pairs_apart = True."
            )
        earlier, weights, sample = resumed, {}, None
        if config.model.init_from:
            if earlier is None:  # a resumed run needs nothing more from it, and it may be gone
                kinds = [getattr(each, "name", None) for each in type(self).__mro__]
                earlier = pretrained.read(
                    config, self.pretrained_tasks, [*kinds, *self.other_bases]
                )
                weights = self.adapt_weights(config, earlier.config, earlier.weights)
            config, sample = pretrained.shaped_like(config, earlier.config), earlier.config.sample
        tokenizer = earlier.tokenizer if earlier else None
        read_data = functools.partial(read_text_data, config, tokenizer, self.cuts_documents)
        return TrainingStart(config, weights, read_data, sample)

    def _keeps_pairs_apart(self, config: Config) -> bool:
        objective = self.objective(config, config.tokenizer.vocab_size)
        return vars(type(objective)).get("keeps_pairs_apart", False)  # a subclass must say so too

    def adapt_weights(self, config: Config, theirs: Config, weights: Weights) -> Weights:
        """Fits a pretrained model's weights to this config, or says which field is in the way."""
        return weights


class TextFamily(BaseFamily):
    """A family that continues a prompt block by block, and whose sampler predicts logits.

    A subclass defines `network`, `objective` and `sampler`, and adds to `sample_settings` any
    other setting that its sampler reads. If the sampler's `predict` returns a `TokenPrediction`,
    guides and lexical constraints work with it.
    """

    continues_text = True
    writes_short_blocks: ClassVar[bool] = False  # and so needs room for only one more token
    sample_settings: ClassVar[tuple[str, ...]] = (
        *("max_new_tokens", "stop_at_end", "cfg_scale"),
        *("projection", "top_p", "min_p", "temperature"),
    )

    def check_request(self, model: Model, request: Request) -> Request:
        if request.targets or request.control or request.classifiers:
            raise InputError(
                f"Targets are for a Diffusion-LM, and this model is {self.name}. "
                "Try demo-diffusion-lm."
            )
        settings = request.settings
        if request.is_joint and "tolerance" not in self.sample_settings:
            raise InputError(f"A model of the family {self.name} has no joint projection.")
        if settings.projection == "greedy" or not settings.temperature:
            idle = ["top_p", "min_p"] + ["temperature"] * bool(settings.temperature)
            warn_of_idle(request, idle, "when the best token is always taken")
        return request

    def codec(self, model: Model, request: Request, blocks: Blocks) -> Codec:
        room = 1 if self.writes_short_blocks else blocks.block_size
        return (ResponseCodec if model.responds else TextCodec)(model, request, blocks, room)

    def guidance(
        self, model: Model, request: Request, blocks: Blocks
    ) -> list[tuple[Guidance, Any]]:
        found: list[tuple[Guidance, Any]] = []
        tokenizer, count = model.tokenizer, len(request.prompts)
        specs = [each for each in request.guides if each.steers]
        guides = tuple(BoundGuide.for_logits(each, tokenizer, blocks) for each in specs)
        separator = tokenizer.start_id if model.responds else None
        block = blocks.block_size, tokenizer.vocab_size
        by_draws = request.is_joint and reads_draws(specs)
        if specs and not by_draws:
            found.append((LogitGuidance(guides, separator), first_states(specs, count, block)))
        prompts = [""] * count if model.responds else request.prompts
        is_spaced = np.array([bool(tokenizer.cut_space(prompt)) for prompt in prompts])
        if is_spaced.any() and request.constraints.template is None:
            found.append((NewWord(tokenizer.follows_a_space), is_spaced))
        if constraint := build_constraint(
            request.constraints, tokenizer, request.settings, prompts, request.stop
        ):
            found.append(constraint)
        if specs and by_draws:  # last, since it draws under all the other guidance
            guidance = DrawGuidance(guides, np.array(tokenizer.end_ids), separator)
            found.append((guidance, DrawState.first(len(guides), count, *block)))
        return found
