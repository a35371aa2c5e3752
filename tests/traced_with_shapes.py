"""Traces every family's training and sampling with the annotations checked. It compiles nothing.

The checks are put in as modules are imported, so `test_shapes.py` runs this in a new process.
"""

import functools

import beartype
import jax
import jaxtyping
import numpy as np


def check_arrays(function):
    """Checks the annotations that have shapes. The others are mypy's to check."""
    hints = function.__annotations__.items()
    function.__annotations__ = {name: hint for name, hint in hints if "jaxtyping" in repr(hint)}
    return beartype.beartype(function)


LAYERS = "nn", "families", "guidance", "sampling", "training", "protocols", "diffusion"
jaxtyping.install_import_hook([f"ssd_jax.{layer}" for layer in LAYERS], "__main__.check_arrays")

import helpers  # noqa: E402

import ssd_jax  # noqa: E402
from ssd_jax.data.dataset import batch_of_texts  # noqa: E402
from ssd_jax.nn.rope import apply_rope  # noqa: E402
from ssd_jax.sampling import batching  # noqa: E402
from ssd_jax.training.step import Stepper  # noqa: E402


def only_traced(loop, max_blocks):
    def run(shared, rows):
        shapes = jax.eval_shape(functools.partial(loop, max_blocks), *shared, rows)
        return jax.tree.map(lambda x: np.full(x.shape, 3, x.dtype), shapes)

    return run


def trace_training(config, vocab_size, tokenizer):
    stepper = Stepper.of(config, vocab_size)
    batch = batch_of_texts(tokenizer, ["a b c"] * 3, config.model.max_length)
    state = jax.eval_shape(stepper.init, {})
    sums = jax.eval_shape(
        stepper.held_out_sums, state.weights, jax.tree.map(lambda x: x[None], batch)
    )
    assert sums["loss"].sum.shape == ()


def main():
    batching._compiled = only_traced
    classifier, one_layer = ssd_jax.Classifier(helpers.REFERENCE / "classifier"), {"layers": 1}
    steering = {"guides": [classifier.guide(0)], "require": "a", "num_samples": 2}
    for family, arguments in [
        ({}, steering | {"attempts": 1}),
        ({}, steering | {"verify": True, "particles": 2}),
        ({}, {"next_token": True}),
        (helpers.PUBLISHED, {"projection": "multi_hot"}),
        ({"diffusion": {"noise": "sparse"}}, {}),
        (helpers.AUTOREGRESSIVE, {}),
    ]:
        config = helpers.tiny_config(family, model=one_layer)
        model = helpers.random_model(config, helpers.tokenizer_of(classifier))
        trace_training(config, model.vocab_size, model.tokenizer)
        assert model.generate(**arguments)

    model = ssd_jax.load(helpers.TESTS / "stored/v1/diffusion-lm")
    trace_training(model._model.config, model.vocab_size, model.tokenizer)
    targets = ["pos=DET NOUN", "span=0 1 NP", "animal=fox", "The ___"]
    assert model.generate(targets=targets)
    tokens, process = np.zeros((2, model.config.model.max_length), int), model.process
    jax.eval_shape(lambda: process.round(model.denoise(None, process.embed(tokens), [0.5, 1])))

    try:
        apply_rope(jax.numpy.zeros((2, 5, 8)), jax.numpy.arange(4), 9)
    except jaxtyping.TypeCheckError:
        print("A wrong shape is caught.")


if __name__ == "__main__":
    main()
