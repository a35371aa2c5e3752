import math
import re

import jax
import numpy as np
import optax
import pytest
from helpers import example, tiny_config

from ssd_jax.families.registry import network_template
from ssd_jax.families.simplex.objective import SimplexObjective
from ssd_jax.nn.cross_entropy import cross_entropy


@pytest.mark.parametrize("vocab, layers", [(50, 1), (4097, 1), (9001, 1), (4097, 99)])
def test_slices_give_the_loss_and_gradients_of_the_whole(vocab, layers):
    """A deep model's logits are not sliced, and have a derivative of their own."""
    model = tiny_config(model={"layers": layers}).model
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in [(5, 8), (vocab, 8), (vocab,)]]
    targets, weights = np.array([0, vocab - 1, 7, 7, vocab // 2]), np.arange(1.0, 6.0)

    def whole(hidden, table, bias):
        logits = hidden @ table.T + bias[None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets) @ weights

    def sliced(*inputs):
        return cross_entropy(*inputs, targets, model) @ weights

    found, wanted = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (sliced, whole))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-5), found, wanted)


def test_a_training_step_never_holds_all_of_its_logits():
    rows, length, vocab = 64, 200, 50265
    model = {"max_length": length, "layers": 1, "width": 1024}
    config = tiny_config(model=model, diffusion={"block_size": 25})
    objective = SimplexObjective(config, vocab)

    def loss(network, tokens, keys):
        row_loss = jax.vmap(
            lambda row, key: objective.loss(network, example(row, length), key, True)
        )
        return row_loss(tokens, keys)["loss"].sum.sum()

    keys, network = jax.random.split(jax.random.key(0), rows), network_template(config, vocab)
    program = jax.jit(jax.grad(loss)).lower(network, np.zeros((rows, length), int), keys).as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", program))
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    assert vocab <= largest < rows * length * vocab / 7
