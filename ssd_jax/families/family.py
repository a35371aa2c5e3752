"""What a family, which is a kind of model, gives the trainer and the sampler."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from flax import nnx

from ssd_jax.config.sections import SAMPLE_SETTINGS, Config, SampleConfig
from ssd_jax.data.dataset import TrainingData
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.guidance.guide import GuideSpec
from ssd_jax.guidance.lexical.constraints import LexicalConstraints
from ssd_jax.protocols import (
    Blocks,
    Codec,
    Drafts,
    Guidance,
    LikelihoodBound,
    MaskReader,
    NextTokenModel,
    Objective,
    Process,
    Sampler,
)
from ssd_jax.storage.card import CardText
from ssd_jax.storage.export import Export
from ssd_jax.storage.stored import StoredModel
from ssd_jax.utils.errors import InputError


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

    @property
    def has_next_token_probabilities(self) -> bool:
        with contextlib.suppress(InputError):
            return self.family.next_token_model(self) is not None
        return False


@dataclasses.dataclass(frozen=True)
class Request:
    """What one call of `generate` asks a family to write."""

    prompts: list[str]
    settings: SampleConfig  # the model's own, with the caller's in their place
    named: Mapping[str, Any]  # the settings that the caller gave
    changed: set[str]  # the names of those that differ from the model's own
    guides: list[GuideSpec]
    constraints: LexicalConstraints
    targets: Any  # these three are for a family that takes targets, which checks them
    control: Any
    classifiers: Sequence[Any]
    num_samples: int
    seed: int
    batch_size: int
    trajectory: bool
    stop: Sequence[str] = ()
    warns_of_prompts: bool = True
    is_edit: bool = False  # then the prompts are texts to change

    @property
    def is_joint(self) -> bool:
        """Whether it is written under the joint projection, once its family has checked it."""
        return self.settings.projection == "joint"


class TrainingStart(NamedTuple):
    """What a run begins or resumes with."""

    config: Config  # completed by whatever the pretrained model or the data decides
    weights: dict[str, Any]  # these replace the network's initial weights of the same names
    read_data: Callable[[], TrainingData]  # may be slow, so it is called after all the checks
    sample: SampleConfig | None = None  # a pretrained model's, for settings that the user left


class Family:
    """A kind of model. `extend.TextFamily` has all but `network`, `objective` and `sampler`."""

    name = ""
    sections: tuple[str, ...] = ()  # the config sections of its own, which an export keeps
    custom_settings: Mapping[str, Any] = {}  # the fields of `config.custom`, with their defaults
    sample_settings: ClassVar[tuple[str, ...]] = ()  # the fields of `config.sample` that it reads
    unused_fields: tuple[str, ...] = ("train.loss",)  # prefixes of other fields that it ignores
    writes_text = True
    continues_text = False  # from left to right, by predicting logits

    # Training

    def check_config(self, config: Config) -> None:
        """Refuses a config that this family can't train."""

    def network(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        """Builds the network. All of its arrays must be `nnx.Param`s, stored under their names."""
        raise NotImplementedError

    def is_trained(self, config: Config, name: str) -> bool:
        """Whether training changes the weight of that name. The others need no optimizer state."""
        return not config.model.adapter_rank or "adapter" in name

    def objective(self, config: Config, vocab_size: int) -> Objective:
        """Returns the training loss. It is a plain object, and gets the network as an argument."""
        raise NotImplementedError

    def outline(self, config: Config) -> tuple[Config, Tokenizer | None]:
        """The config and tokenizer as a pretrained model sets them, without reading its weights."""
        raise NotImplementedError

    def start(self, config: Config, resumed: StoredModel | None) -> TrainingStart:
        """Finds a run's first weights and its data. `resumed` is its latest checkpoint, if any."""
        raise NotImplementedError

    def diagnose(self, model: Callable[[], Model], samples: Sequence[str]) -> Iterable[str]:
        """Yields warnings about a run at each evaluation. `model()` fetches its weights."""
        return ()

    # Sampling

    def unused_settings(self, settings: SampleConfig) -> set[str]:
        return SAMPLE_SETTINGS.keys() - set(self.sample_settings)

    def check_settings(self, config: Config, settings: SampleConfig) -> None:
        """Refuses sampling settings that conflict, before training and before each request."""

    def check_request(self, model: Model, request: Request) -> Request:
        """Refuses what this family can't do, and returns the request with what it implies added."""
        return request

    def sampler(self, model: Model, settings: SampleConfig) -> Sampler | None:
        """The sampler of a block. A family with none writes by its `next_token_model`."""
        return None

    def drafts(self, model: Model) -> Drafts:
        """What guesses ahead for next-token decoding, in a family that has the setting `verify`."""
        raise NotImplementedError

    def mask_reader(self, model: Model) -> MaskReader | None:
        """What fills the gaps of templates and edits, if the family can do that by masks."""
        return None

    def fills_only(self, model: Model) -> bool:
        """Whether the model needs the text on both sides of whatever it writes."""
        return False

    def codec(self, model: Model, request: Request, blocks: Blocks) -> Codec:
        raise NotImplementedError

    def guidance(
        self, model: Model, request: Request, blocks: Blocks
    ) -> list[tuple[Guidance, Any]]:
        """The guidance to apply in order, each with its first state for every prompt."""
        return []

    def process(self, model: Model) -> Process | None:
        """Returns what `lm.process` offers, or None if the family has no such process."""
        return None

    # Scoring and exporting

    def next_token_model(self, model: Model) -> NextTokenModel:
        """Returns the network that scores text exactly, or raises an error that says why not."""
        raise InputError(f"A model of the family {self.name} gives no next-token probabilities.")

    def likelihood_bound(self, model: Model) -> LikelihoodBound | None:
        """Returns the bound that stands in for exact scores, if the family has one."""
        return None

    def describe(self, config: Config) -> CardText:
        """The family's part of a model card."""
        return CardText(f"A language model of the family {self.name}")

    def export(self, stored: StoredModel) -> Export:
        """Says what an exported folder holds: config sections, a card and companion models."""
        return Export(stored, self.sections, self.describe(stored.config))
