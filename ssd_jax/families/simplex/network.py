"""SSD-LM's denoiser: a clean context and noisy blocks in, logits of the blocks' tokens out."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ssd_jax.config.sections import Config
from ssd_jax.families.simplex.drafter import Drafter
from ssd_jax.families.simplex.sparse import SparseProbs, is_sparse, likeliest
from ssd_jax.nn import masks
from ssd_jax.nn.adapters import Adapter
from ssd_jax.nn.attention import Cache, write_cache
from ssd_jax.nn.heads import MaskedLMHead, OutputHead
from ssd_jax.nn.layers import project, table
from ssd_jax.nn.transformer import Transformer

Noisy = Float[Array, "*lead vocab"] | SparseProbs  # x_t, or an approximation of its softmax
Feedback = Float[Array, "*lead vocab"] | SparseProbs  # an earlier prediction's probabilities


class Denoiser(nnx.Module):
    def __init__(self, config: Config, vocab_size: int, rngs: nnx.Rngs) -> None:
        self.model, self.diffusion, self.vocab_size = config.model, config.diffusion, vocab_size
        self.is_sparse = is_sparse(config.diffusion.noise, vocab_size)
        self.word_table = table(config.model, vocab_size, rngs)
        if config.model.adapter_rank:  # two more tables would be most of the weights to train
            width = config.model.width
            self.simplex_adapter = Adapter(config.model, width, width, rngs)
            if config.diffusion.self_conditioning:
                self.feedback_adapter = Adapter(config.model, width, width, rngs)
        else:
            self.simplex_table = nnx.Param(self.word_table[...].copy())
            if config.diffusion.self_conditioning:
                self.feedback_table = nnx.Param(jnp.zeros_like(self.word_table[...]))
        bound = config.diffusion.time_init
        self.time_slope, self.time_bias = (
            nnx.Param(rngs.params.uniform((config.model.width,), minval=-bound, maxval=bound))
            for _ in range(2)
        )
        self.transformer = Transformer(config.model, rngs)
        is_plain = config.model.output_head == "linear"
        self.head = (
            OutputHead(config.model, vocab_size)
            if is_plain
            else MaskedLMHead(config.model, vocab_size, rngs)
        )
        if not config.model.tied_output:
            self.output_table = table(config.model, vocab_size, rngs)
        if config.diffusion.next_token_weight:
            self.drafter = Drafter(config, rngs)

    @property
    def output_rows(self) -> Float[Array, "vocab width"]:
        return (self.word_table if self.model.tied_output else self.output_table)[...]

    def adapted(self, clean: int, noisy: int) -> Bool[Array, " length"]:
        """Where adapters act, in a pass over so many clean tokens and then so many noisy ones."""
        return (jnp.arange(clean + noisy) >= clean) | self.model.adapt_context

    def encode_causally(
        self,
        tokens: Int[Array, " length"],
        dropout_key: PRNGKeyArray | None = None,
        positions: Int[Array, " length"] | None = None,
    ) -> tuple[Float[Array, "length width"], Cache]:
        """Encodes clean tokens. With a next-token head, a state's `logits` are the next token's."""
        positions, mask = masks.causal_layout(len(tokens), positions)
        x, adapted = self.word_table[tokens], self.model.adapt_context
        return self.transformer(x, positions, mask, None, dropout_key, adapted=adapted)

    def prefill(
        self,
        context: Int[Array, " capacity"],
        dropout_key: PRNGKeyArray | None = None,
        positions: Int[Array, " capacity"] | None = None,
    ) -> Cache | None:
        """Returns the context's keys and values, or None if they depend on the block."""
        if self.diffusion.context == "bidirectional":
            return None
        return self.encode_causally(context, dropout_key, positions)[1]

    def extend(
        self, cache: Cache, tokens: Int[Array, " new"], start: Int[Array, ""]
    ) -> tuple[Float[Array, "new width"], Cache]:
        x = self.word_table[tokens]
        return self.transformer.extend(cache, x, start, self.model.adapt_context)

    def read_with_blocks(
        self,
        cache: Cache | None,
        tokens: Int[Array, " length"],
        cached: Int[Array, ""],
        starts: Int[Array, " blocks"],
        embedded: Float[Array, "blocks block width"],
    ) -> tuple[Float[Array, "length width"], Float[Array, "blocks block width"], Cache]:
        """One pass over clean tokens that follow `cached` others, and over blocks among them.

        Returns the states of both, and the cache with the clean tokens added.
        """
        block_size = embedded.shape[1]
        starts, embedded = self._shifted(tokens, starts, embedded)
        length, size = len(tokens), embedded.shape[1]
        noisy = (starts[:, None] + jnp.arange(size)[None, :]).ravel()
        positions = cached + jnp.hstack([jnp.arange(length), noisy])
        x = jnp.vstack([self.word_table[tokens], jax.lax.collapse(embedded, 0, 2)])
        block_mask = masks.blocks_after_context(starts, size, length)
        mask = jnp.vstack([masks.causal(len(x))[:length], block_mask])
        if cache is not None:
            cache_mask = masks.prefixes(jnp.full(len(x), cached), cache[0].keys.shape[1])
            mask = jnp.hstack([cache_mask, mask])
        positions = jnp.minimum(positions, self.model.max_length - 1)
        adapted = self.adapted(length, len(noisy))
        hidden, new = self.transformer(x, positions, mask, cache, adapted=adapted)

        new = jax.tree.map(lambda part: part[:, :length], new)
        cache = new if cache is None else write_cache(cache, new, cached, hidden)
        return hidden[:length], hidden[length:].reshape(embedded.shape)[:, :block_size], cache

    def _shifted(
        self,
        tokens: Int[Array, " length"],
        starts: Int[Array, " blocks"],
        embedded: Float[Array, "blocks block width"],
    ) -> tuple[Int[Array, " blocks"], Float[Array, "blocks read width"]]:
        """With shifted labels, a block opens with the token before it, which predicts its first."""
        if not self.diffusion.shift_labels:
            return starts, embedded
        return starts - 1, jnp.hstack([self.word_table[tokens[starts - 1]][:, None], embedded])

    @property
    def _simplex_rows(self) -> Float[Array, "vocab width"]:
        return (self.word_table if self.model.adapter_rank else self.simplex_table)[...]

    def _with_adapter(self, x: Float[Array, "*lead width"]) -> Float[Array, "*lead width"]:
        return x + self.simplex_adapter(x) if self.model.adapter_rank else x

    def mean_row(self) -> Float[Array, " width"]:
        """The mean row of the simplex table, which embeds the uniform distribution."""
        return self._simplex_rows.mean(axis=0, dtype=jnp.float32)

    def pure_noise(self, mean_row: Float[Array, " width"] | None = None) -> Float[Array, " width"]:
        """The mean embedding of x_T, from which every draft starts."""
        mean_row = self.mean_row() if mean_row is None else mean_row
        return self._with_adapter(mean_row) + self.time_slope[...] + self.time_bias[...]

    def __call__(
        self,
        context: Int[Array, " capacity"],
        cache: Cache | None,
        starts: Int[Array, " blocks"],
        embedded: Float[Array, "blocks block width"],
        dropout_key: PRNGKeyArray | None = None,
        packed: Int[Array, " window"] | None = None,
    ) -> tuple[Float[Array, "blocks block width"], Cache]:
        """Each block's hidden states, given the tokens `context[:start]`, and the context's cache.

        With a bidirectional context, there must be only one block. `packed` has the positions of
        a row of pairs, in which a block sees only its own pair.
        """
        predicted = embedded.shape[1]
        starts, embedded = self._shifted(context, starts, embedded)
        block_size, capacity = embedded.shape[1], len(context)
        x = embedded.reshape(-1, self.model.width)
        own_starts = starts if packed is None else packed[starts]
        positions = (own_starts[:, None] + jnp.arange(block_size)[None, :]).ravel()
        mask = masks.blocks_after_context(starts, block_size, capacity)
        if packed is not None:
            mask &= ~masks.prefixes(jnp.repeat(starts - own_starts, block_size), mask.shape[1])
        noisy_count = len(x)

        if cache is None:
            if self.diffusion.context == "causal":
                context_mask = masks.causal(capacity + noisy_count)[:capacity]
            else:
                context_mask = jnp.tile(mask[:1], (capacity, 1))
            x = jnp.vstack([self.word_table[context], x])
            of_context = jnp.arange(capacity) if packed is None else packed[:capacity]
            positions = jnp.hstack([of_context, positions])
            mask = jnp.vstack([context_mask, mask])

        wanted, adapted = slice(-noisy_count, None), self.adapted(len(x) - noisy_count, noisy_count)
        hidden, new = self.transformer(x, positions, mask, cache, dropout_key, wanted, adapted)
        cache = cache or jax.tree.map(lambda part: part[:, :capacity], new)
        return hidden.reshape(embedded.shape)[:, :predicted], cache

    def embed(
        self,
        noisy: Noisy,
        time: Float[Array, " blocks #block"],
        mean_row: Float[Array, " width"] | None,
    ) -> Float[Array, "blocks block width"]:
        """Embeds x_t and its times. `SparseProbs` need `mean_row()`, which a loop computes once."""
        if isinstance(noisy, SparseProbs):
            x = noisy.embed(self._simplex_rows, mean_row)
        else:
            x = project(jax.nn.softmax(noisy), self._simplex_rows, self.model.dtype)
        x = self._with_adapter(x)
        x += time[..., None] * self.time_slope[None, None] + self.time_bias[None, None]
        if self.diffusion.joint_projection:  # x_T says nothing, so its mean stands for it
            return jnp.where(time[..., None] >= 1, self.pure_noise(mean_row)[None, None], x)
        return x

    def feedback(self, logits: Float[Array, "*lead vocab"]) -> Feedback:
        """Turns logits into probabilities for self-conditioning: just the top few, if sparse."""
        return likeliest(logits) if self.is_sparse else jax.nn.softmax(logits)

    def embed_feedback(self, feedback: Feedback) -> Float[Array, "*lead width"]:
        """Embeds the self-conditioning input, to add to `embed`'s result. Zeros mean none."""
        rows = (self.word_table if self.model.adapter_rank else self.feedback_table)[...]
        if isinstance(feedback, SparseProbs):
            x = feedback.embed(rows)
        else:
            x = project(feedback, rows, self.model.dtype)
        return self.feedback_adapter(x) if self.model.adapter_rank else x

    def logits(self, hidden: Float[Array, "*lead width"]) -> Float[Array, "*lead vocab"]:
        flat = self.head(hidden.reshape(-1, self.model.width), self.output_rows)
        return flat.reshape(*hidden.shape[:-1], -1)

    def losses(
        self, hidden: Float[Array, "*lead width"], targets: Int[Array, "*lead"]
    ) -> Float[Array, "*lead"]:
        flat = hidden.reshape(-1, self.model.width)
        return self.head.losses(flat, self.output_rows, targets.ravel()).reshape(targets.shape)
