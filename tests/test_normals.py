import jax
import numpy as np
import pytest

from ssd_jax.utils.normals import standard_normal


@pytest.mark.parametrize(
    ("generator", "partitionable"), [("threefry2x32", True), ("threefry2x32", False), ("rbg", True)]
)
def test_the_numbers_are_those_of_jax(generator, partitionable):
    def draws(normal):
        return jax.jit(jax.vmap(lambda key: normal(key, (3, 7, 1001))))(keys)

    with jax.threefry_partitionable(partitionable):
        keys = jax.random.split(jax.random.key(5, impl=generator), 4)
        np.testing.assert_array_equal(draws(standard_normal), draws(jax.random.normal))


def test_a_cpu_draws_with_no_loop():
    key = jax.random.PRNGKey(3)  # a raw key works too
    draw = jax.jit(lambda key: standard_normal(key, (50,)))
    assert "while" not in draw.lower(key).as_text()
    np.testing.assert_array_equal(draw(key), jax.random.normal(key, (50,)))
