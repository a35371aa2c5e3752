"""What decides a job's samples, so that a stopped file or sweep resumes only the same job."""

import dataclasses
from typing import Any

from ssd_jax.config import extensions
from ssd_jax.data.split import Fingerprint
from ssd_jax.guidance.text_score import TextScore
from ssd_jax.nn.weights import weights_of
from ssd_jax.sampling.plan import Plan
from ssd_jax.storage.stored import checksum


def weights_fingerprint(plan: Plan) -> int:
    return checksum(weights_of(plan.model.network))


def fingerprints(plan: Plan) -> dict[str, Any]:
    """All but the model's weights and the arguments. Each key is a name for messages."""
    model, request = plan.model, plan.request
    sections = extensions.sampling_sections(
        dataclasses.replace(model.config, sample=request.settings)
    )
    classifiers = [guide for guide in request.guides if guide.checksum]
    return {
        "set of the model's own settings": dataclasses.asdict(model.config.sample),
        "list of targets": str(Fingerprint(repr(each.given) for each in request.targets or ())),
        # A latent classifier's factors are in its guide's targets.
        "set of classifier weights": [
            [x.checksum(), checksum({} if x.targets is None else {"targets": x.targets})]  # type: ignore[misc]
            for x in classifiers
        ],
        "set of rewards": [x.checksum() for x in plan.scorer.rewards if isinstance(x, TextScore)],
        "version of your own code": [each["digest"] for each in extensions.records(sections)],
    }
