"""What users call: `load`, `fit`, and the `LanguageModel` that both return."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int
from ml_collections import ConfigDict, FrozenConfigDict

from ssd_jax.config.files import chosen_values
from ssd_jax.config.rules import check_value
from ssd_jax.config.sections import DEFAULT_DRAWS, SEED, Config
from ssd_jax.data.dataset import batch_of_texts, without_long_padding
from ssd_jax.data.rows import Batch
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.evaluation import likelihood
from ssd_jax.families.embedding.control.classifier import LatentClassifier
from ssd_jax.families.family import Model
from ssd_jax.families.registry import family_of, open_model
from ssd_jax.families.text_codec import encode_prompt
from ssd_jax.guidance.guide import Guide
from ssd_jax.guidance.rewards import Reward
from ssd_jax.nn.weights import weights_of, with_stored_weights
from ssd_jax.protocols import Process, Sample
from ssd_jax.sampling.editing import DEFAULT_AMOUNT, edits_of, plan_edit
from ssd_jax.sampling.pipeline import samples_of, with_misses_counted
from ssd_jax.sampling.plan import make_plan
from ssd_jax.sampling.request import Prompt, prompt_text
from ssd_jax.sampling.search.base import Search
from ssd_jax.sampling.search.scores import Ranking
from ssd_jax.storage import hub
from ssd_jax.storage.card import as_base_model, public_name
from ssd_jax.storage.export import write_export
from ssd_jax.storage.locate import read_model
from ssd_jax.storage.stored import StoredModel
from ssd_jax.training.callbacks import Callback
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import user_path
from ssd_jax.utils.progress import progress_bar

if TYPE_CHECKING:
    from ssd_jax.evaluation.harness import HarnessModel


def load(model: str | os.PathLike[str] = "demo", *, dtype: str | None = None) -> "LanguageModel":
    """Opens a language model, and turns on JAX's compile cache unless you have configured that.

    Args:
        model: A run's work directory, an export's folder or Hub id, a bundled model's name,
            a checkpoint of the authors of SSD-LM, MDLM or BD3-LM, a masked LM such as RoBERTa,
            GPT-2, or a model of the Llama family.
        dtype: The type of the arithmetic, in place of the model's. "bfloat16" suits accelerators.
    """
    return LanguageModel(read_model(model), source=str(model), dtype=dtype)


def fit(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    *,
    callbacks: Sequence[Callback] = (),
) -> Any:
    """Trains in `workdir`, going on from its latest checkpoint if it has one.

    On several hosts, call `jax.distributed.initialize` first, and then this in every process.

    Args:
        callbacks: Functions that get a `TrainingProgress` at each logged step. One may return
            a dictionary of numbers, which is added to that step's metrics.

    Returns:
        A `LanguageModel`, or a `LatentClassifier` if that is the config's family.
    """
    from ssd_jax.training.fit import train  # sampling needs none of what this imports

    def wrap(stored: StoredModel) -> Any:
        return (LanguageModel if family_of(stored.config).writes_text else LatentClassifier)(stored)

    return train(chosen_values(config), workdir, callbacks, wrap)()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mean_loss(config: Config, vocab_size: int, network: Any, batch: Batch, seed: Any) -> Array:
    from ssd_jax.training.step import batch_sums

    objective = family_of(config).objective(config, vocab_size)
    loss = batch_sums(objective, network, batch, jax.random.key(seed), training=False)["loss"]
    return loss.sum / loss.weight


class LanguageModel:
    """A trained model, from `ssd_jax.load` or `ssd_jax.fit`. The constructor is private."""

    def __init__(self, stored: StoredModel, source: str = "", dtype: str | None = None) -> None:
        self._source = source or "The model"
        self._model = open_model(stored, self._source, dtype)
        self._stored, self._public_name = stored._replace(weights={}), public_name(source)

    @property
    def config(self) -> FrozenConfigDict:
        """The model's config, read-only. `ConfigDict(lm.config)` is a copy that you can change.

        An export doesn't keep the data, optimizer and training settings, so they show as defaults.
        """
        return FrozenConfigDict(dataclasses.asdict(self._model.config))

    @property
    def params(self) -> dict[str, Array]:
        """The weights, in a new flat dictionary with names such as "head.dense.kernel"."""
        return weights_of(self._model.network)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @property
    def process(self) -> Process | None:
        """The schedule and the embedding of tokens, or None if this is not a diffusion model."""
        return self._model.family.process(self._model)

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def with_params(self, params: Mapping[str, ArrayLike]) -> "LanguageModel":
        """Returns this model with other weights, of the same names and shapes as `params` gives.

        It can be called under `jax.jit` and `jax.grad`.
        """
        if not isinstance(params, Mapping):
            raise InputError("with_params takes a dictionary of arrays, as lm.params is.")
        network = with_stored_weights(self._model.network, params, "params")
        changed = copy.copy(self)
        changed._model = dataclasses.replace(self._model, network=network)
        changed._stored = self._as_base
        return changed

    @functools.cached_property
    def _as_base(self) -> StoredModel:
        return as_base_model(self._stored, self._public_name)

    def encode(self, prompt: Prompt) -> list[int]:
        """The context that `generate` makes of a prompt: the start token, then the text's.

        A model of pairs gets a second start token after those.
        """
        return encode_prompt(self._model, prompt_text(self._model, prompt))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] = "",
        *,
        num_samples: int = 1,
        max_new_tokens: int | None = None,
        steps: int | None = None,
        block_size: int | None = None,
        projection: str | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        temperature: float | None = None,
        placement: str | None = None,
        noise: str | None = None,
        early_exit: float | None = None,
        stop_at_end: bool | None = None,
        guides: Sequence[Guide] = (),
        require: str | Sequence[str] | Sequence[Sequence[str]] = (),
        ban: str | Sequence[str] | Sequence[Sequence[str]] = (),
        length: tuple[int, int] | Sequence[tuple[int, int]] | None = None,
        template: str | Sequence[str] | None = None,
        best_of: int = 1,
        rank_by: Ranking | None = None,
        seed: int = 0,
        batch_size: int = 16,
        trajectory: bool = False,
        targets: Sequence[Any] | os.PathLike[str] | None = None,
        control: str | Sequence[str] | None = None,
        classifiers: Sequence[LatentClassifier] = (),
        transition: str | None = None,
        eta: float | None = None,
        clamp: bool | None = None,
        allow_unknown: bool | None = None,
        control_updates: int | None = None,
        control_rate: float | None = None,
        fluency_weight: float | None = None,
        shortest_gap: int | None = None,
        longest_gap: int | None = None,
        verify: bool | None = None,
        next_token: bool | None = None,
        draft_length: int | None = None,
        rewards: Sequence[Reward | Guide] = (),
        particles: int | None = None,
        resample_every: int | None = None,
        attempts: int | None = None,
        cfg_scale: float | None = None,
        search: Search | None = None,
        tolerance: float | None = None,
        unmasking: str | None = None,
        fast: bool | None = None,
        refresh_every: int | None = None,
        shortlist: int | None = None,
        stop: str | Sequence[str] | None = None,
        beams: int | None = None,
    ) -> list[Sample]:
        """Continues each prompt `num_samples` times, in order. An empty prompt is unconditional.

        A model that was trained on pairs answers each prompt instead. So does a chat model, if the
        prompt is a list of messages, each a {"role", "content"}.
        A setting that is left at None takes the model's own value, from `lm.config.sample`.

        Args:
            guides: From `Classifier.guide` or `Embedder.guide`, or `Guide`s of your own.
            require, ban: Whole words or phrases, in any letter case, that `text` must have or lack.
                "stand|stood" is either word. A list of lists gives each prompt its own words.
            length: The fewest and the most tokens, within which the text ends, or a list of those.
            stop: Strings that end a sample. Its `text` is cut before the first to be written.
            beams: For next-token decoding with required words: the width of the search for the
                sentence that has them. It is 16 by default, and 1 turns the search off.
            template: The whole of `text`, with ___ for each gap. A list of templates goes with one
                prompt, or with one for each. A sample's `gaps` has what it put in.
            best_of: Each sample is the best of this many candidates.
            rank_by: "reward" or "classifier" (the defaults if there is one), "mbr",
                "likelihood", or a function that scores a list of texts, each with its prompt.
            trajectory: Keep every step's tokens, in each sample's `trajectory`.
            targets: For a Diffusion-LM, in place of prompts: a `Path`, or a list of what a file's
                lines may hold, such as "food=Japanese" or {"pos": [...], "attribute": {...}}.
            control: The parts of each target to apply, such as "attribute,pos". By default, all.
            classifiers: For the targets, in place of those that come with the model.
            verify: For an SSD-LM with a next-token head: diffusion drafts `draft_length` tokens at
                a time, and the head verifies them. The text has exactly the head's distribution.
                By default, drafts are made only where they save time.
            fast: For an SSD-LM with a bidirectional context, as published: every approximation
                that needs no retraining, of which `refresh_every` and `shortlist` are two.
            next_token: Write the same text as `verify`, with no drafts.
            rewards: Functions from a list of texts, each with its prompt and perhaps unfinished, to
                a number for each. Higher is better, and several rewards are summed.
            particles: The candidates of each sample, which are resampled by the rewards as they are
                written. There are 16 by default if there are rewards and no `best_of`.
            resample_every: The tokens between resamplings: 1 by default. Diffusion resamples
                inside a block if this is less than a block, and otherwise after whole blocks.
            attempts: The most times that a steered sample is drawn, until it has its labels and is
                fluent. It is 1 by default under the paper's rule of guidance.
            search: An `extend.BestOf`, `Retry`, `Particles` or `Beams`, with other constants or of
                a subclass of your own. It replaces the default one of its kind.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        return list(self.stream(**arguments))

    def stream(self, prompts: Prompt | Sequence[Prompt] = "", **arguments: Any) -> Iterator[Sample]:
        """Checks `generate`'s arguments at once, then yields its samples as each batch is ready."""
        return samples_of(make_plan(self._model, prompts, **arguments))

    stream.__signature__ = inspect.signature(generate).replace(  # type: ignore[attr-defined]
        return_annotation=Iterator[Sample]
    )

    def edit(
        self,
        texts: str | Sequence[str],
        *,
        guides: Sequence[Guide],
        amount: float = DEFAULT_AMOUNT,
        num_samples: int = 1,
        seed: int = 0,
    ) -> list[Sample]:
        """Noises and denoises a few words of each text, until it satisfies the guides.

        Args:
            guides: As for `generate`. Editing stops once every classifier is sure of its label.
            amount: The largest share of a text's words that may change. Above 0, one always may.

        Returns:
            `num_samples` samples for each text, in order. Each one's `text` is the whole edit.
            One that missed a label has `info["passed"]` false, and a warning counts those.
        """
        arguments = {"guides": guides, "num_samples": num_samples, "seed": seed}
        edit = plan_edit(self._model, texts, amount, **arguments)
        count = len(edit.plan.request.prompts) * num_samples
        with progress_bar() as bar:
            return list(with_misses_counted(bar.track(edits_of(edit), count)))

    def denoise(
        self,
        context_ids: Int[ArrayLike, "batch context"] | Any,
        noisy_logits: Float[ArrayLike, "batch length size"] | Any,
        time: Float[ArrayLike, " batch"] | Any,
        previous: Float[ArrayLike, "batch length size"] | None = None,
    ) -> Float[Array, "batch length size"]:
        """Calls the denoising network once.

        Args:
            context_ids: For an SSD-LM, the clean tokens before the block. For a Diffusion-LM, None.
                For a masked model, either.
            noisy_logits: x_t, which is a block's logits or a Diffusion-LM's whole sequence.
                A masked model takes a block's ids, with `lm.process.mask_id` for each mask.
            time: Each row's t/T, from 0 (clean) to 1 (pure noise).
            previous: This method's result at the step before, for self-conditioning.

        Returns:
            An SSD-LM's logits, or a Diffusion-LM's estimate of x_0, in the shape of x_t.
            A masked model gives logits with one more column, the mask's, which is -inf.
        """
        if (process := self.process) is None:
            family = self._model.family.name
            raise InputError(f"Only a diffusion model can denoise, and this one is {family}.")
        return process.denoise(context_ids, noisy_logits, time, previous)

    def loss(
        self, texts: Sequence[str], seed: int = 0, prompts: Sequence[str] | None = None
    ) -> Float[Array, ""]:
        """Returns the training loss of `texts` as one batch, with no dropout.

        Each text is one row, so it must fit `model.max_length`. `seed` decides the noise.
        With `prompts`, each text is its prompt's response, and only it is scored.
        """
        model = self._model
        seed = check_value("seed", seed, int, SEED)
        if (prompts is None) == model.responds:
            raise InputError("Give prompts to a model that was trained on pairs, and to no other.")
        batch = batch_of_texts(model.tokenizer, texts, model.config.model.max_length, prompts)
        if model.family.continues_text and self.process is None:
            batch = without_long_padding(batch)
        return _mean_loss(model.config, self.vocab_size, model.network, batch, jnp.uint32(seed))

    def log_prob(
        self, texts: str | Sequence[str], prompts: str | Sequence[str] | None = None
    ) -> Float[np.ndarray, " texts"]:
        """Returns each text's exact log-probability, in nats, after the start token and its prompt.

        It leaves out the end token. The model must be autoregressive, or an SSD-LM with a
        next-token head. Text that is longer than the window is read in strides of half a window.

        Args:
            prompts: One for each text, or one for all. As in a `Sample`, `prompt + text` is read
                as a whole, so a text that begins a new word begins with a space. A model of pairs
                reads each text as its prompt's response.
        """
        return likelihood.exact(self._model, texts, prompts).log_probs

    def log_prob_bound(
        self,
        texts: str | Sequence[str],
        prompts: str | Sequence[str] | None = None,
        draws: int = DEFAULT_DRAWS,
        seed: int = 0,
    ) -> Float[np.ndarray, " texts"]:
        """Estimates a variational lower bound on each text's log-probability, with its end.

        The bound is in nats. The model must be masked or a Diffusion-LM. A masked model reads long
        text in strides, and a Diffusion-LM's texts must fit `model.max_length`.

        Args:
            prompts: As for `log_prob`.
            draws: The noisy copies of each text that the network reads. More give a steadier value.
            seed: Decides their noise.
        """
        seed = check_value("seed", seed, int, SEED)
        return likelihood.bounded(self._model, texts, prompts, draws, seed).log_probs

    def for_harness(
        self, *, batch_size: int = 16, draws: int = DEFAULT_DRAWS, seed: int = 0
    ) -> "HarnessModel":
        """This model as an `lm_eval.api.model.LM`, for lm-evaluation-harness's Python interface.

        Args:
            batch_size: The texts that are written at once.
            draws: As for `log_prob_bound`, if the model is scored by a bound.
            seed: Decides those draws, and any sampled text.
        """
        from ssd_jax.evaluation.harness import HarnessModel  # needs the extra `harness`

        return HarnessModel(self._model, self._source, batch_size, draws, seed)

    def save(
        self, folder: str | os.PathLike[str], dtype: str = "float32", *, license: str | None = None
    ) -> None:
        """Exports to a new folder, which `load` opens.

        Args:
            dtype: "float16" halves the size by rounding.
            license: For the card, such as "apache-2.0". By default it is the base model's.
        """
        export = self._model.family.export(self._stored._replace(weights=self.params))
        write_export(user_path(folder), export, dtype, license)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        dtype: str = "float32",
        license: str | None = None,
        private: bool = True,
        overwrite: bool = False,
    ) -> str:
        """Uploads what `save` writes to the Hub as `repo_id`, owner/name, and returns its address.

        Args:
            private: Make a new repository private, and refuse one that is public.
            overwrite: Replace files that the repository has already.
        """
        export = functools.partial(self.save, dtype=dtype, license=license)
        return hub.push(repo_id, export, private, overwrite)


def model_of(language_model: LanguageModel) -> Model:
    """For the commands, which drive the sampling pipeline themselves."""
    return language_model._model
