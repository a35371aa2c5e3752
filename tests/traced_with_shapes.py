"""Traces every family's training and sampling with the annotations checked. It compiles nothing.

The checks are put in as modules are imported, so `test_shapes.py` runs this in a new process.
"""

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
from ssd_jax.protocols import Context  # noqa: E402
from ssd_jax.sampling.loop import Limits, Rows, decode  # noqa: E402
from ssd_jax.sampling.plan import make_plan  # noqa: E402
from ssd_jax.training.step import Stepper  # noqa: E402


def trace_sampling(model, **arguments):
    codec, decoder, guidance, states, *_ = make_plan(model._model, **arguments).writer

    def trace(decoder, guidance, states):
        ones = jax.numpy.ones((1, codec.longest_context), int)
        context, one = Context(ones, ones[:, 0]), ones[0, 0]
        start = Rows.after(context, decoder.block_size), decoder.begin(context), states
        decode(decoder, guidance, Limits(one.astype("uint32"), one, ones[0], ones[0, :2]), start)

    jax.eval_shape(trace, decoder, guidance, jax.tree.map(lambda x: x[:1], states))


def trace_training(config, vocab_size, tokenizer):
    stepper = Stepper.of(config, vocab_size)
    batch = batch_of_texts(tokenizer, ["a b c"] * 3, config.model.max_length)
    state = jax.eval_shape(stepper.init, {})
    sums = jax.eval_shape(
        stepper.held_out_sums, state.weights, jax.tree.map(lambda x: x[None], batch)
    )
    assert sums["loss"].sum.shape == ()


def main():
    classifier, one_layer = ssd_jax.Classifier(helpers.REFERENCE / "classifier"), {"layers": 1}
    steering = {"guides": [classifier.guide(0, confidence=0.9)], "require": "a", "num_samples": 2}
    for family, arguments in [
        ({}, steering | {"particles": 2}),
        ({}, steering | {"verify": True, "draft_length": 7}),
        ({}, {"next_token": True}),
        (helpers.PUBLISHED, {"projection": "multi_hot"}),
        ({"diffusion": {"noise": "sparse"}}, {}),
        (helpers.AUTOREGRESSIVE, {}),
    ]:
        config = helpers.tiny_config(family, model=one_layer)
        model = helpers.random_model(config, helpers.tokenizer_of(classifier))
        trace_training(config, model.vocab_size, model.tokenizer)
        trace_sampling(model, **arguments)

    model = ssd_jax.load(helpers.TESTS / "stored/v1/diffusion-lm")
    trace_training(model._model.config, model.vocab_size, model.tokenizer)
    targets = ["pos=DET NOUN", "span=0 1 NP", "animal=fox", "The ___"]
    trace_sampling(model, targets=targets)
    tokens, process = np.zeros((2, model.config.model.max_length), int), model.process
    jax.eval_shape(lambda: process.round(model.denoise(None, process.embed(tokens), [0.5, 1])))

    try:
        apply_rope(jax.numpy.zeros((2, 5, 8)), jax.numpy.arange(4), 9)
    except jaxtyping.TypeCheckError:
        print("A wrong shape is caught.")


if __name__ == "__main__":
    main()
