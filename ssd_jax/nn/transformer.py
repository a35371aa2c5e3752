"""The backbone: embeddings and a mask in, hidden states out.

Like every module here it takes one sequence, and `jax.vmap` makes batches of it. Each sequence
can then have its own dropout key, so results don't depend on how a batch is split.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import ModelConfig
from ssd_jax.nn import masks
from ssd_jax.nn.adapters import Adaptable, Adapted
from ssd_jax.nn.attention import Attention, Cache, KeyValues, Wanted, write_cache
from ssd_jax.nn.layers import ACTIVATIONS, dropout, layer_norm, linear, split_key, table
from ssd_jax.utils.deferred import fetched, has_deferred

EVERY_POSITION = slice(None)


class Layer(Adaptable):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention = Attention(config, rngs)
        self.attention_norm = layer_norm(config, rngs)
        has_bias = config.biases == "all"
        self.expand = linear(config, config.width, config.mlp_width, rngs, has_bias)
        self.contract = linear(config, config.mlp_width, config.width, rngs, has_bias)
        if config.gated_mlp:
            self.gate = linear(config, config.width, config.mlp_width, rngs, has_bias)
        self.mlp_norm = layer_norm(config, rngs)
        self.add_adapters(config, rngs)

    def __call__(
        self,
        x: Float[Array, "length width"],
        positions: Int[Array, " length"],
        mask: Bool[Array, "length keys"],
        cached: KeyValues | None,
        dropout_key: PRNGKeyArray | None,
        adapted: Adapted,
        wanted: Wanted,
    ) -> tuple[Float[Array, "wanted width"], KeyValues]:
        rate, pre_norm = self.config.dropout, self.config.norm == "pre"
        weights_key, attention_key, mlp_key = split_key(dropout_key, 3)

        branch = self.attention_norm(x) if pre_norm else x
        branch, own = self.attention(branch, positions, mask, cached, weights_key, wanted, adapted)
        x = x[wanted] + dropout(branch, rate, attention_key)
        x = x if pre_norm else self.attention_norm(x)

        branch = self.mlp_norm(x) if pre_norm else x
        branch = self._feed_forward(branch, None if adapted is None else adapted[wanted])
        x = x + dropout(branch, rate, mlp_key)
        return x if pre_norm else self.mlp_norm(x), own

    def _feed_forward(
        self, x: Float[Array, "length width"], adapted: Adapted
    ) -> Float[Array, "length width"]:
        activation, wide = ACTIVATIONS[self.config.activation], self.mapped("expand", x, adapted)
        if self.config.gated_mlp:
            return self.mapped(
                "contract", activation(self.mapped("gate", x, adapted)) * wide, adapted
            )
        return self.mapped("contract", activation(wide), adapted)


@functools.partial(jax.jit, static_argnums=0)  # so that one trace serves all the layers
def _run_layer(span: tuple[Any, ...], layer: Layer, rows: Any, *arguments: Any) -> Any:
    """The wanted positions come as the bounds of a slice, or else as `rows`."""

    def run(layer: Layer, rows: Any, *arguments: Any) -> tuple[Array, KeyValues]:
        return fetched(layer)(*arguments, wanted=slice(*span) if span else rows)  # type: ignore[misc]

    if layer.config.remat or has_deferred(layer):
        run = jax.checkpoint(run, policy=None if layer.config.remat else _is_not_a_weight)
    return run(layer, rows, *arguments)


def _is_not_a_weight(operation: Any, *_: Any, **__: Any) -> bool:
    """What the backward pass may keep. It gathers and casts a sharded layer's weights again."""
    return operation.name not in ("all_gather", "convert_element_type")


def layer_prefixes(network: nnx.Module) -> tuple[str, ...]:
    """How the names of its Transformer layers' weights begin. A layer fetches `Deferred` ones."""
    layers = (path for path, module in nnx.iter_modules(network) if isinstance(module, Layer))
    return tuple("".join(f"{part}." for part in path) for path in layers)


class Transformer(nnx.Module):
    """A stack of Transformer layers over one sequence, with no token embeddings and no head.

    Args:
        config: A config's `model` section, which sets the sizes, norms, positions and dropout.
        rngs: The random streams that initialise the weights.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        if config.positions == "learned":
            self.position_table = table(config, config.max_length, rngs)
        if config.norm == "post":
            self.token_type = nnx.Param(jnp.zeros((1, config.width)))
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.layers)])
        self.norm = layer_norm(config, rngs)  # before post-norm layers, after pre-norm ones

    def __call__(
        self,
        embeddings: Float[Array, "length width"],
        positions: Int[Array, " length"],
        mask: Bool[Array, "length keys"],
        cache: Cache | None = None,
        dropout_key: PRNGKeyArray | None = None,
        wanted: Wanted = EVERY_POSITION,
        adapted: Bool[Array, " length"] | bool = True,
    ) -> tuple[Float[Array, "wanted width"], Cache]:
        """Encodes one sequence. Use `jax.vmap` for a batch.

        Args:
            embeddings: Each token's input vector. Position encodings are applied here.
            positions: Each token's position, which is less than `config.max_length`.
            mask: Entry [i, j] says whether token i attends to token j. Cached tokens come first.
            cache: Each layer's keys and values for earlier tokens, as a previous call returned.
            dropout_key: The random key for dropout, which is off without one.
            wanted: The positions whose hidden states are needed. The last layer skips the others.
            adapted: Where any adapters act: at every position, at none, or at those marked.

        Returns:
            The hidden states at the `wanted` positions, and each layer's keys and values for the
            tokens of this call, without those of `cache`.
        """
        config = self.config
        embedding_key, *layer_keys = split_key(dropout_key, config.layers + 1)
        x = embeddings.astype(jnp.float32)
        if config.positions == "learned":
            x = x + self.position_table[positions]
        if config.norm == "post":
            x = self.norm(x + self.token_type[...])
        x = dropout(x, config.dropout, embedding_key)

        is_off = adapted is False or not config.adapter_rank
        where, written = None if is_off else jnp.broadcast_to(adapted, len(x)), []
        layers, is_sharded = list(self.layers), has_deferred(self.layers[0])
        for index, key in enumerate(layer_keys):
            is_last = index == config.layers - 1
            if is_sharded and not is_last:
                # The next layer is gathered while this one runs, and no sooner.
                layers[index + 1], x = jax.lax.optimization_barrier((layers[index + 1], x))
            kept, cached = wanted if is_last else EVERY_POSITION, cache[index] if cache else None
            span = (kept.start, kept.stop, kept.step) if isinstance(kept, slice) else ()
            rows = None if span else kept
            x, own = _run_layer(span, layers[index], rows, x, positions, mask, cached, key, where)
            written.append(own)
        return self.norm(x) if config.norm == "pre" else x, tuple(written)

    def extend(
        self,
        cache: Cache,
        embeddings: Float[Array, "new width"],
        start: Int[Array, ""],
        adapted: bool = True,
    ) -> tuple[Float[Array, "new width"], Cache]:
        """Encodes tokens causally after the `start` that `cache` holds, and adds them to it."""
        size, capacity = len(embeddings), cache[0].keys.shape[1]
        mask = jnp.hstack([masks.prefixes(jnp.full(size, start), capacity), masks.causal(size)])
        hidden, new = self(embeddings, start + jnp.arange(size), mask, cache, adapted=adapted)
        return hidden, write_cache(cache, new, start, hidden)
