"""The interfaces between the library's parts. docs/architecture.md shows how they fit together.

A `Family`, in families/family.py, gives the trainer an `Objective`, and gives sampling a `Codec`, a
`Sampler` and any `Guidance`. No code outside `families/` knows which family it has.

Later releases keep the parts that docs/extending.md uses. The rest of this module may change.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from ssd_jax.utils.trajectory import Trajectory

# Training


class Example(NamedTuple):
    """One row of training data. Read its fields by name, since more may be added."""

    tokens: Int[Array, " window"]  # filled out to model.max_length with the end token
    length: Int[Array, ""]  # of the real tokens; 0 marks a row that only fills out a batch
    loss_mask: Bool[Array, " window"]  # false for tokens that are given, and so not scored
    labels: Int[Array, " labels"] | None = None  # a classifier's
    # Only in a row of pairs: each token's place in its own pair, which is all that it may see.
    positions: Int[Array, " window"] | None = None


class WeightedSum(NamedTuple):
    """A weighted mean kept as its two parts, so that it adds exactly over rows and devices."""

    sum: Float[Array, ""]
    weight: Float[Array, ""]


class LossInputs(NamedTuple):
    """What a registered loss is given: one row's predictions, with an entry for each position."""

    losses: Float[Array, " positions"]  # the family's own loss
    logits: Float[Array, "positions vocab"]
    targets: Int[Array, " positions"]
    time: Float[Array, " positions"]  # t/T, from 0 (clean) to 1; 0 in an autoregressive model
    x_0: Float[Array, "positions size"] | None = None  # these two are only Diffusion-LM's
    predicted_x_0: Float[Array, "positions size"] | None = None


class Objective(Protocol):
    def loss(
        self, network: Any, example: Example, key: PRNGKeyArray, training: bool
    ) -> dict[str, WeightedSum]:
        """Returns one row's "loss", which is minimised, and any other figures to report.

        A row of length 0 must have weight 0. Dropout is on only if `training`.
        """


# Sampling

NO_TOKEN = -1  # fills out a draft or a block, or stands for a mask
NOT_FINITE = -2  # stands in for a token whose prediction was NaN or infinite
ContextCache = Any  # what a sampler's `prefill` returns, such as attention's keys and values


class Context(NamedTuple):
    """The clean tokens before a block, aligned to the left."""

    tokens: Int[Array, "*batch capacity"]
    lengths: Int[Array, "*batch"]

    def index_of(self, token: int) -> Int[Array, " batch"]:
        """Where `token` first stands in each row, past its first place, or 0 if nowhere."""
        places = jax.numpy.arange(self.tokens.shape[1])[None]
        return ((self.tokens == token) & (places > 0) & (places < self.lengths[:, None])).argmax(1)

    def without_first(self, counts: Int[Array, " batch"]) -> "Context":
        return Context(jax.vmap(jax.numpy.roll)(self.tokens, -counts), self.lengths - counts)


class Step(NamedTuple):
    """One denoising step of one block, for a batch of samples."""

    number: Int[Array, ""]  # counts up from 0
    keys: Key[Array, " batch"]  # one for each sample, and new at each step
    context: Context
    written: Int[Array, " batch"]  # how many tokens each sample wrote before this block
    is_writing: Bool[ArrayLike, "*batch"] = True  # false for a row whose result is not kept
    is_watched: bool = True  # if not, no guidance reads the prediction, and no frame is shown

    def split_keys(self, count: int) -> Key[Array, "batch count"]:
        """Splits each sample's key, for example into one for each position of the block."""
        return jax.vmap(lambda key: jax.random.split(key, count))(self.keys)


class EarlyExit(NamedTuple):
    """A block is done once `patience` steps in a row, from `first_step` on, changed no token."""

    patience: Int[Array, ""]
    first_step: Int[Array, ""]


class Sampler(Protocol):
    """Writes one block: `init`, then `predict` and `transition` at each step, then `tokens`.

    It is a pytree: its arrays (the weights, top-p) are traced, and its other fields compiled in.
    """

    @property
    def block_size(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def early_exit(self) -> EarlyExit | None: ...

    @property
    def caches_context(self) -> bool:
        """Whether `prefill` makes a cache. If not, each step reprocesses the padded context."""

    @property
    def prefill_predicts(self) -> bool:
        """Whether `prefill` takes a block's first step too, and so is no call of its own."""

    def window_start(self, length: int, longest: int) -> int:
        """How many tokens a context of that length loses, so as to have at most `longest`."""

    def prefill(self, context: Context, earlier: ContextCache = None) -> ContextCache:
        """Encodes a context. `earlier` is the result for the same context less its last block."""

    @property
    def refresh_every(self) -> Int[Array, ""] | None:
        """The steps between calls of `refresh`, or None if it is never called."""

    def refresh(self, cache: ContextCache, state: Any, step: Step) -> ContextCache:
        """Calls the network, and returns the cache for this step and the next few."""

    def init(self, keys: Key[Array, " batch"]) -> Any:
        """Returns the state of a block of pure noise. Its arrays have the rows' axis first."""

    def predict(self, cache: ContextCache, state: Any, step: Step) -> Any:
        """Calls the network, and returns the prediction that the family's guidance acts on."""

    def transition(self, state: Any, prediction: Any, step: Step) -> Any:
        """Returns the state at the next noise level, given the guided prediction."""

    def tokens(self, state: Any) -> Int[Array, "batch block"]:
        """Returns the block's tokens as they stand, with `NOT_FINITE` where arithmetic failed.

        A block that is shorter than `block_size` ends in `NO_TOKEN`s.
        """

    def settled(self, state: Any) -> Bool[Array, "batch block"] | None:
        """The positions that no later step will change, or None if the sampler can't say."""


class Blocks(Protocol):
    """What a codec and guidance need to know of a decoder."""

    @property
    def block_size(self) -> int:
        """The tokens that one prediction covers."""

    @property
    def steps(self) -> int:
        """The predictions for each block."""

    @property
    def caches_context(self) -> bool:
        """If not, each step reads the whole context, and padding costs as much as text."""

    def window_start(self, length: int, longest: int) -> int:
        """How many tokens a context of that length loses, so as to have at most `longest`."""


class Drafts(Protocol):
    """A pytree that guesses the next few tokens of one row, for next-token decoding to verify."""

    def read(
        self,
        cache: ContextCache,
        tokens: Int[Array, " length"],
        cached: Int[Array, ""],
        places: Int[Array, " places"],
    ) -> tuple[Float[Array, "places width"], ContextCache, Any]:
        """Reads `tokens` after `cached` others. Gives the states at `places`, a cache and notes."""

    def guess(
        self,
        notes: Any,
        logits: Float[Array, "places vocab"],
        accepted: Int[Array, ""],
        text: Context,
        keys: Key[Array, " draft"],
        projection: Any,
    ) -> Int[Array, " draft"]:
        """Guesses the tokens that `keys` will give after `text`, with no call of the network."""


class Guidance(Protocol):
    """A pytree that changes each prediction. Its `state` has an entry for each sample."""

    @property
    def last_step(self) -> Int[ArrayLike, ""]:
        """Early exit waits until after this step, the last that is guided. -1 means no wait."""

    def __call__(self, prediction: Any, step: Step, state: Any, /) -> tuple[Any, Any]:
        """Returns the changed prediction, and the state for the next step."""

    def advance(
        self,
        state: Any,
        written: Int[Array, " batch"],
        tokens: Int[Array, "batch block"],
        counts: Int[Array, " batch"],
    ) -> Any:
        """Returns the state after a finished block, of which each row keeps `counts` tokens."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """One generated text. `prompt + text` reads as a whole, unless the text `is_response`."""

    prompt: str
    text: str  # the continuation alone
    tokens: list[int]  # the continuation's ids, without the end token that stopped it
    ended: bool  # whether it stopped by itself or at a stop string, and not at `max_new_tokens`
    prompt_tokens_cut: int  # dropped from the prompt's start, for want of room in the window
    network_calls: int  # passes of the Transformer, one after another, summed over all candidates
    trajectory: Trajectory | None = dataclasses.field(default=None, repr=False)  # if asked for
    # Only from a Diffusion-LM:
    words: list[str] | None = None  # of `text`, one for each token
    target: Any = None  # as it was given
    control: str | None = None  # the parts of the target that applied, with commas between
    gaps: list[str] | None = None  # what was written in each gap of a template, in any family
    is_response: bool = False  # to messages, or from a model of pairs: it stands by itself
    # Its "decoder", its "attempts", its "scores", and whether it "passed". See docs/sampling.md.
    info: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def whole(self) -> str:
        """The text to read or to score: a continuation after its prompt, or a response alone."""
        return self.text if self.is_response else self.prompt + self.text


class Frame(NamedTuple):
    """One sample's block after one step. A round of verification is a block of up to two steps."""

    prompt: int
    sample: int
    block: int
    step: int
    tokens: list[int]


@dataclasses.dataclass
class Continuation:
    """The tokens of one candidate for a sample, as the sampling loop writes them."""

    prompt: int  # its prompt's index
    sample: int  # its number among that prompt's candidates
    tokens: list[int] = dataclasses.field(default_factory=list)  # without a final stop token
    unsettled: list[int] = dataclasses.field(default_factory=list)  # a block that is paused
    ended: bool = False  # by a stop token
    is_finished: bool = False
    calls: int = 0
    attempts: int = 1
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # those computed so far
    gaps: list[str] | None = None  # of a template, if they were written apart from its text
    frames: list[Frame] = dataclasses.field(default_factory=list)  # if they are recorded

    def copy(self, **changes: Any) -> Self:
        own: Any = {"tokens": list(self.tokens), "frames": list(self.frames)}
        return dataclasses.replace(self, **own | changes)


class Codec(Protocol):
    """Turns one request's prompts into contexts, and the written tokens into `Sample`s."""

    longest_context: int
    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    next_document: list[int] | None  # a context to go on from after a stop token, or None to end
    window_token: int | None  # a BOS that opens every window

    def context(self, continuation: Continuation) -> list[int]: ...

    def decode(self, continuation: Continuation) -> Sample: ...

    def text_before(self, prompt: int) -> str:
        """The text to show before the sampler's blocks, while they are watched."""


class Process(Protocol):
    """A model's diffusion process, for your own sampling loop. Time is t/T, and 1 is noisiest."""

    @property
    def noise_scale(self) -> float:
        """The deviation of pure noise: K for SSD-LM, 1 for Diffusion-LM, and 0 with masks."""

    def times(self, steps: int) -> Float[np.ndarray, " steps"]:
        """The falling times at which `generate` calls the network."""

    def alpha_bar(self, time: Float[ArrayLike, "*any"]) -> Float[Array, "*any"]:
        """The schedule ᾱ: the share of x_t's variance that is signal."""

    def embed(self, tokens: Int[ArrayLike, "*any"]) -> Float[Array, "*any size"]:
        """The clean x_0 of tokens: almost-one-hot logits, or word embeddings."""

    def round(self, x_0: Float[ArrayLike, "*any size"]) -> Int[Array, "*any"]:
        """The tokens that are nearest to x_0."""

    def denoise(self, context: Any, x_t: Any, time: Any, previous: Any = None) -> Array:
        """Calls the network once. `LanguageModel.denoise` describes the arguments."""


# Scoring


class NextTokenModel(Protocol):
    """A network, as a pytree, that gives each token's exact probability given those before it."""

    def encode_causally(
        self, tokens: Int[Array, " length"]
    ) -> tuple[Float[Array, "length width"], ContextCache]: ...

    def extend(
        self, cache: ContextCache, tokens: Int[Array, " new"], start: Int[Array, ""]
    ) -> tuple[Float[Array, "new width"], ContextCache]:
        """Reads more tokens after the `start` that the cache holds."""

    def logits(self, hidden: Float[Array, "n width"]) -> Float[Array, "n vocab"]:
        """The logits of the token that follows each hidden state's."""


class LikelihoodBound(Protocol):
    def __call__(
        self, example: Example, mark: Float[Array, ""], key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """One draw of a lower bound on a row's log-probability. It is a pytree.

        `mark` decides the noise level. It is uniform on [0, 1), and stratified over the draws.
        """


class MaskReader(Protocol):
    @property
    def word_table(self) -> Float[np.ndarray, "vocab width"]: ...

    def __call__(
        self, rows: Sequence[Sequence[int]], places: Sequence[Sequence[int]]
    ) -> list[Float[np.ndarray, "_places vocab"]]:
        """Each row's log-probabilities at its `places`, given both sides. `NO_TOKEN` is a mask."""
