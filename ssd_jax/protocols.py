"""The interfaces between the library's parts. docs/architecture.md shows how they fit together.

A `Family` is a kind of model. It gives the trainer an `Objective`, and gives the sampling pipeline
a `Codec`, a `Sampler` and any `Guidance`. No code outside `families/` knows which family it has.

Later releases keep the parts that docs/extending.md uses. The rest of this module may change.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from ssd_jax.config.sections import Config, SampleConfig
from ssd_jax.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ssd_jax.data.dataset import TrainingData
    from ssd_jax.data.targets import Target
    from ssd_jax.guidance.guide import GuideSpec
    from ssd_jax.guidance.lexical import LexicalConstraints
    from ssd_jax.sampling.trajectory import Trajectory
    from ssd_jax.sampling.watching import Frame
    from ssd_jax.storage.export import Export
    from ssd_jax.storage.stored import StoredModel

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


class TrainingStart(NamedTuple):
    """What a run begins or resumes with."""

    config: Config  # completed by whatever the pretrained model or the data decides
    weights: dict[str, Any]  # these replace the network's initial weights of the same names
    read_data: Callable[[], "TrainingData"]  # may be slow, so it is called after all the checks
    sample: SampleConfig | None = None  # a pretrained model's, for settings that the user left


# Sampling

NOT_FINITE = -2  # stands in for a token whose prediction was NaN or infinite
ContextCache = Any  # what a sampler's `prefill` returns, such as attention's keys and values


class Context(NamedTuple):
    """The clean tokens before a block, aligned to the left."""

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]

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
    is_writing: Bool[Array, " batch"] | None = None  # false for a row whose result is not kept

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

    def prefill(self, context: Context, earlier: ContextCache = None) -> ContextCache:
        """Encodes a context. `earlier` is the result for the same context less its last block."""

    def init(self, keys: Key[Array, " batch"]) -> Any:
        """Returns the state of a block of pure noise."""

    def predict(self, cache: ContextCache, state: Any, step: Step) -> Any:
        """Calls the network, and returns the prediction that the family's guidance acts on."""

    def transition(self, state: Any, prediction: Any, step: Step) -> Any:
        """Returns the state at the next noise level, given the guided prediction."""

    def tokens(self, state: Any) -> Int[Array, "batch block"]:
        """Returns the block's tokens as they stand, with `NOT_FINITE` where arithmetic failed."""


@runtime_checkable
class DraftingSampler(Protocol):
    """Writes a token at a time, and reads a draft of the next few in the same network call.

    It is a pytree. `verdicts` are what a call gives for the last token and for each drafted one.
    """

    block_size: int  # these three are 1, 1 and true, for codecs and guidance
    steps: int
    caches_context: bool

    @property
    def window(self) -> int: ...

    @property
    def draft_length(self) -> int: ...

    def begin(self, context: Context) -> tuple[ContextCache, Any]:
        """Returns the context's cache, with room for a draft, and its last token's verdict."""

    def verify(
        self, cache: ContextCache, tokens: Int[Array, "batch places"], cached: Int[Array, " batch"]
    ) -> tuple[ContextCache, Any]:
        """Reads the last token and the draft after `cached` others. Returns cache and verdicts."""

    def predict(self, verdicts: Any, place: Int[Array, ""], step: Step) -> Any:
        """The `TokenPrediction` for what follows `place` accepted tokens of the draft."""

    def draft(
        self,
        verdicts: Any,
        accepted: Int[Array, " batch"],
        texts: Context,
        keys: Key[Array, "batch draft"],
    ) -> Int[Array, "batch draft"]:
        """Guesses the tokens that `keys` will give after `texts`, with no call of the network."""


AnySampler = Sampler | DraftingSampler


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
class GenerationRequest:
    """All that one call of `generate` asks for, once it has been checked."""

    prompts: list[str]
    settings: SampleConfig  # the model's own, with the caller's in their place
    chosen: frozenset[str]  # the names of the settings that the caller gave
    guides: "list[GuideSpec]"
    constraints: "LexicalConstraints"
    targets: "list[Target]"
    classifiers: Sequence[Any]  # of latents, for the targets
    num_samples: int
    best_of: int
    rank_by: str | Callable[[list[str]], Any]
    seed: int
    batch_size: int
    trajectory: bool
    rewards: Sequence[Callable[[list[str]], Any]] = ()
    particles: int = 1  # for each candidate
    resample_every: int | None = None  # in tokens
    attempts: int = 1  # the most times that a candidate is drawn, until it passes its checks
    edit_amount: float | None = None  # set if the prompts are texts to edit


@dataclasses.dataclass(frozen=True)
class Sample:
    """One generated text. `prompt + text` reads as a whole, unless the text `is_response`."""

    prompt: str
    text: str  # the continuation alone
    tokens: list[int]  # the continuation's ids, without the end token that stopped it
    ended: bool  # whether it stopped by itself, and not at `max_new_tokens`
    prompt_tokens_cut: int  # dropped from the prompt's start, for want of room in the window
    network_calls: int  # denoising steps, next tokens or rounds of verification, of all candidates
    trajectory: "Trajectory | None" = dataclasses.field(default=None, repr=False)  # if asked for
    # Only from a Diffusion-LM:
    words: list[str] | None = None  # of `text`, one for each token
    target: Any = None  # as it was given
    control: str | None = None  # the parts of the target that applied, with commas between
    gaps: list[str] | None = None  # what was written in each gap
    is_response: bool = False  # the model was trained on pairs, so the text stands by itself

    @property
    def whole(self) -> str:
        """The text to read or to score: a continuation after its prompt, or a response alone."""
        return self.text if self.is_response else self.prompt + self.text


@dataclasses.dataclass
class Continuation:
    """The tokens of one sample, as the sampling loop writes them."""

    prompt: int  # its prompt's index
    sample: int  # its number among that prompt's samples
    tokens: list[int] = dataclasses.field(default_factory=list)  # without a final stop token
    ended: bool = False
    calls: int = 0
    frames: "list[Frame]" = dataclasses.field(default_factory=list)  # if they are recorded


class Codec(Protocol):
    """Turns one request's prompts into contexts, and the written tokens into `Sample`s."""

    longest_context: int
    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    next_document: list[int] | None  # a context to go on from after a stop token, or None to end

    def context(self, continuation: Continuation) -> list[int]: ...

    def decode(self, continuation: Continuation) -> Sample: ...

    def text_before(self, prompt: int) -> str:
        """The text to show before the sampler's blocks, while they are watched."""


class Process(Protocol):
    """A model's diffusion process, for your own sampling loop. Time is t/T, and 1 is noisiest."""

    @property
    def noise_scale(self) -> float:
        """The deviation of pure noise: K for SSD-LM, and 1 for Diffusion-LM."""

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

    def logits(self, hidden: Float[Array, "n width"]) -> Float[Array, "n vocab"]:
        """The logits of the token that follows each hidden state's."""


class LikelihoodBound(Protocol):
    def __call__(self, example: Example, key: PRNGKeyArray) -> Float[Array, ""]:
        """A random estimate of a lower bound on a row's log-probability. It is a pytree."""


# Families


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A network with its weights, and all that a family needs to sample from it."""

    family: "Family"
    config: Config
    tokenizer: Tokenizer
    network: Any
    home: str = ""  # its run, folder or Hub id
    companions: dict[str, Any] = dataclasses.field(default_factory=dict)  # classifiers, once read

    @property
    def responds(self) -> bool:
        """Whether it was trained on pairs, and so answers a prompt instead of continuing it."""
        return bool(self.config.data.prompt_column)


class Family(Protocol):
    """A kind of model. `extend.TextFamily` has all but `network`, `objective` and `sampler`."""

    name: str
    sections: tuple[str, ...]  # the config sections of its own, which an export keeps
    custom_settings: Mapping[str, Any]  # the fields of `config.custom`, with their defaults
    unused_fields: tuple[str, ...]  # prefixes of other fields that it ignores, such as "data.pack"
    writes_text: bool
    continues_text: bool  # from left to right, by predicting logits

    def check_config(self, config: Config) -> None:
        """Refuses a config that this family can't train."""

    def unused_settings(self, settings: SampleConfig) -> set[str]:
        """The names of the sampling settings that don't apply to this family."""

    def resolve_settings(
        self, settings: SampleConfig, chosen: Collection[str], guides: "Sequence[GuideSpec]"
    ) -> SampleConfig:
        """Lets the model's own settings give way to the `chosen` ones, and to what guides need."""

    def check_settings(self, config: Config, settings: SampleConfig) -> None:
        """Refuses sampling settings that conflict, before training and before each request."""

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        """Builds the network. All of its arrays must be `nnx.Param`s, stored under their names."""

    def is_trained(self, config: Config, name: str) -> bool:
        """Whether training changes the weight of that name. The others need no optimizer state."""

    def objective(self, config: Config, vocab_size: int) -> Objective:
        """Returns the training loss. It is a plain object, and gets the network as an argument."""

    def outline(self, config: Config) -> tuple[Config, Tokenizer | None]:
        """The config and tokenizer as a pretrained model sets them, without reading its weights."""

    def start(self, config: Config, resumed: "StoredModel | None") -> TrainingStart:
        """Finds a run's first weights and its data. `resumed` is its latest checkpoint, if any."""

    def diagnose(self, model: Callable[[], Model], samples: Sequence[str]) -> Iterable[str]:
        """Yields warnings about a run at each evaluation. `model()` fetches its weights."""

    def check_request(self, model: Model, request: GenerationRequest) -> GenerationRequest:
        """Refuses what this family can't do, and returns the request with what it implies added."""

    def sampler(self, model: Model, settings: SampleConfig) -> AnySampler:
        """Returns a sampler of `model.network`, for one request's checked settings."""

    def codec(self, model: Model, request: GenerationRequest, sampler: AnySampler) -> Codec:
        """Returns the codec of the request's prompts."""

    def guidance(
        self, model: Model, request: GenerationRequest, sampler: AnySampler
    ) -> list[tuple[Guidance, Any]]:
        """The guidance to apply in order, each with its first state for every prompt."""

    def process(self, model: Model) -> Process | None:
        """Returns what `lm.process` offers, or None if the family has no such process."""

    def next_token_model(self, model: Model) -> NextTokenModel:
        """Returns the network that scores text exactly, or raises an error that says why not."""

    def likelihood_bound(self, model: Model) -> LikelihoodBound | None:
        """Returns the bound that stands in for exact scores, if the family has one."""

    def export(self, stored: "StoredModel") -> "Export":
        """Says what an exported folder holds: config sections, a card and companion models."""
