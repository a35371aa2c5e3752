"""The models and classifiers that were named at the start. The page can open no others."""

from collections.abc import Sequence

import ssd_jax

BUNDLED = "demo", "demo-e2e", "demo-diffusion-lm"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Catalog:
    """Opens all that the user named at once, so that a wrong name fails before the page starts."""

    def __init__(self, models: Sequence[str], classifiers: Sequence[str]) -> None:
        self.models = {name: ssd_jax.load(name) for name in models or BUNDLED}
        self._classifiers = {name: ssd_jax.Classifier(name) for name in classifiers}
        self.labels = {name: list(x.labels) for name, x in self._classifiers.items()}
        self.labels = self.labels or {SENTIMENT: ["NEGATIVE", "POSITIVE"]}

    def model(self, name: str) -> "ssd_jax.LanguageModel":
        _check_named("model", name, list(self.models))
        return self.models[name]

    def classifier(self, name: str) -> "ssd_jax.Classifier":
        _check_named("classifier", name, list(self.labels))
        if name not in self._classifiers:  # the default one is a download, which may not be needed
            self._classifiers[name] = ssd_jax.Classifier(name)
        return self._classifiers[name]


def _check_named(kind: str, name: str, names: list[str]) -> None:
    if name not in names:
        raise ssd_jax.InputError(f"Choose a {kind} that the page began with: {', '.join(names)}.")
