"""Diffusion language models in JAX.

The public interface is the names in `__all__`, the modules `diffusion` and `extend`, the commands
and the config fields. Every other module is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssd_jax import diffusion, extend
    from ssd_jax.api import LanguageModel, fit, load
    from ssd_jax.config.files import default_config, load_config
    from ssd_jax.evaluation.evaluator import Evaluator
    from ssd_jax.families.embedding.control.classifier import LatentClassifier
    from ssd_jax.guidance.encoders.classifier import Classifier
    from ssd_jax.guidance.encoders.embedder import Embedder
    from ssd_jax.guidance.guide import Draft, Guide
    from ssd_jax.protocols import Sample
    from ssd_jax.training.callbacks import TrainingProgress
    from ssd_jax.utils.errors import InputError
    from ssd_jax.utils.trajectory import Trajectory

__version__ = "0.3.0"
__all__ = [
    "Classifier",
    "Draft",
    "Embedder",
    "Evaluator",
    "Guide",
    "InputError",
    "LanguageModel",
    "LatentClassifier",
    "Sample",
    "TrainingProgress",
    "Trajectory",
    "default_config",
    "diffusion",
    "extend",
    "fit",
    "load",
    "load_config",
]

# Imported on first use, so that `--help` doesn't wait for JAX.
_HOMES = {
    "Classifier": "guidance.encoders.classifier",
    "Draft": "guidance.guide",
    "Embedder": "guidance.encoders.embedder",
    "Evaluator": "evaluation.evaluator",
    "Guide": "guidance.guide",
    "InputError": "utils.errors",
    "LanguageModel": "api",
    "LatentClassifier": "families.embedding.control.classifier",
    "Sample": "protocols",
    "TrainingProgress": "training.callbacks",
    "Trajectory": "utils.trajectory",
    "default_config": "config.files",
    "fit": "api",
    "load": "api",
    "load_config": "config.files",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ssd_jax' has no attribute {name!r}")
    module = importlib.import_module(f"ssd_jax.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return list(__all__)
