"""Low-rank adapters (LoRA, Hu et al. 2021), which can be on at some positions and off at others."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn.layers import project
from ssd_jax.nn.weights import Weights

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
            self.adapters: nnx.Dict[Adapter] = nnx.Dict()
            for name, child in list(nnx.iter_children(self)):
                if isinstance(child, nnx.Linear):
                    sizes = child.in_features, child.out_features
                    self.adapters[str(name)] = Adapter(config, *sizes, rngs)

    def mapped(
        self, name: str, x: Float[Array, "length inputs"], adapted: Adapted
    ) -> Float[Array, "length outputs"]:
        y = getattr(self, name)(x)
        if adapted is None:
            return y
        return y + jnp.where(adapted[:, None], self.adapters[name](x), 0).astype(y.dtype)


def merged(weights: Weights) -> Weights:
    """Adds each layer's adapters into their kernels, for a model whose adapters always act."""
    result = {name: x for name, x in weights.items() if ".adapters." not in name}
    for stem in (name.removesuffix(".down") for name in weights if name.endswith(".down")):
        kernel = stem.replace(".adapters.", ".") + ".kernel"
        result[kernel] = result[kernel] + weights[f"{stem}.down"] @ weights[f"{stem}.up"]
    return result
