"""Low-rank adapters (LoRA, Hu et al. 2021), which can be on at some positions and off at others."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.layers import project

Adapted = Bool[Array, " length"] | None  # where the adapters act; None is nowhere


class Adapter(nnx.Module):
    """Starts at zero, and so changes nothing until it is trained."""

    def __init__(self, config: ModelConfig, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.dtype, rank = config.dtype, config.adapter_rank
        self.down = nnx.Param(jax.random.normal(rngs.params(), (inputs, rank)) * inputs**-0.5)
        self.up = nnx.Param(jnp.zeros((rank, outputs)))

    def __call__(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        return project(project(x, self.down[...], self.dtype), self.up[...], self.dtype)


class Adaptable(nnx.Module):
    """A module whose linear maps may each have an adapter beside them."""

    def add_adapters(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        if config.adapter_rank:
            maps = ((k, x) for k, x in nnx.iter_children(self) if isinstance(x, nnx.Linear))
            self.adapters = nnx.Dict(
                {name: Adapter(config, x.in_features, x.out_features, rngs) for name, x in maps}
            )

    def mapped(
        self, name: str, x: Float[Array, "length inputs"], adapted: Adapted
    ) -> Float[Array, "length outputs"]:
        y = getattr(self, name)(x)
        if adapted is None:
            return y
        return y + jnp.where(adapted[:, None], self.adapters[name](x), 0).astype(y.dtype)
