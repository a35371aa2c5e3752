"""What decides a job's samples, so that a stopped output file or sweep resumes only the same job.

The keys and the spellings here are stored in users' files.
"""

import dataclasses
from typing import Any

from ssd_jax.config import extensions
from ssd_jax.config.rules import changed_fields, stored_spelling
from ssd_jax.data.split import Fingerprint
from ssd_jax.guidance.rewards import KnownReward
from ssd_jax.protocols import GenerationRequest, Model
from ssd_jax.storage.stored import checksum

# Any other setting is spelled only if it is off its default, so that older files can be finished.
_STORED_SETTINGS = (
    "max_new_tokens steps block_size projection top_p min_p temperature placement noise early_exit "
    "stop_at_end transition eta clamp allow_unknown control_updates control_rate fluency_weight "
    "shortest_gap longest_gap"
)


def own_settings(model: Model) -> str:
    settings = model.config.sample
    others = sorted(changed_fields(settings).keys() - _STORED_SETTINGS.split())
    return stored_spelling("SampleConfig", settings, " ".join([_STORED_SETTINGS, *others]))


def targets(request: GenerationRequest) -> dict[str, Any]:
    """The targets, and the weights of their latent classifiers."""
    return {
        "list of targets": str(Fingerprint(repr(each.given) for each in request.targets)),
        "classifier": [x.checksum() for x in request.guides if x.checksum and not x.text_scorer],
    }


def classifiers(request: GenerationRequest) -> list[list[int]]:
    """Each classifier's weights, and its guide's targets, which hold a latent one's factors."""
    return [
        [each.checksum(), checksum({} if each.targets is None else {"targets": each.targets})]
        for each in request.guides
        if each.checksum
    ]


def rewards(request: GenerationRequest) -> list[int]:
    """The checksum of each reward's weights or file."""
    return [each.checksum() for each in request.rewards if isinstance(each, KnownReward)]


def own_code(model: Model, request: GenerationRequest) -> list[str]:
    """A hash of each of the user's extensions that sampling runs."""
    sections = extensions.sampling_sections(
        dataclasses.replace(model.config, sample=request.settings)
    )
    return [record["digest"] for record in extensions.records(sections)]
