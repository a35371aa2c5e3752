"""The self-test's checks. Each returns what it found, or raises."""

import functools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import ssd_jax
from ssd_jax.nn.attention import KeyValues, attend

_STORED = Path(__file__).parent.parent / "models/demo/selftest.json"
_TEXTS = ["The Eagle is a cheap pub near the river.", "Cotto serves food by the Burger King"]
_SAMPLES = 16


class Failed(Exception):
    """A check found a wrong result."""


def _verdict(holds: object, found: str) -> str:
    if not holds:
        raise Failed(found)
    return found


def numbers_of(model: ssd_jax.LanguageModel) -> Float[np.ndarray, " numbers"]:
    """Log-probabilities and a sample of the denoiser's logits, which selftest.json stores."""
    noisy = 5 * np.sin(np.arange(8 * model.vocab_size)).reshape(1, 8, -1)
    with jax.default_matmul_precision("highest"):
        logits = model.denoise([model.encode(_TEXTS[1])], noisy, [0.3], previous=noisy)
    return np.append(model.log_prob(_TEXTS), np.ravel(logits)[::131])


def parity(name: str) -> str:
    error = np.abs(numbers_of(ssd_jax.load(name)) - json.loads(_STORED.read_bytes())).max()
    return _verdict(
        error < 1e-3, f"demo's numbers are within {error:.0e} of those stored from a CPU"
    )


def _short_run(folder: str, **train: Any) -> Any:
    config = ssd_jax.load_config("quickstart")
    config.model.update(layers=2, width=32, heads=2, mlp_width=64)
    config.optimizer.update(warmup_steps=2, learning_rate=0.02)
    config.train.update(steps=20, batch_size=8, log_every=10, eval_samples=0, **train)
    config.data.update(toy_documents=200, validation_fraction=0.0, cache=f"{folder}/tokens")
    return config


def _losses(config: Any, workdir: str, resumes: bool = False) -> Float[np.ndarray, " logged"]:
    rows: list[dict[str, Any]] = []
    record = [lambda progress: rows.append(progress.metrics)]
    if resumes:
        ssd_jax.fit(config, workdir, callbacks=[*record, ssd_jax.TrainingProgress.stop])
    ssd_jax.fit(config, workdir, callbacks=record)
    return np.array([row["loss"] for row in rows])


def training(_: str) -> str:
    """A run that is stopped and resumed ends where an unbroken one does."""
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        config = _short_run(folder)
        whole = ssd_jax.fit(config, f"{folder}/whole", callbacks=[lambda x: rows.append(x.metrics)])
        ssd_jax.fit(config, f"{folder}/broken", callbacks=[ssd_jax.TrainingProgress.stop])
        resumed = ssd_jax.fit(config, f"{folder}/broken")
    error = max(np.abs(x - resumed.params[name]).max() for name, x in whole.params.items())
    (first, last), speed = (row["loss"] for row in rows), rows[-1]["steps_per_second"]
    return _verdict(
        last < 0.9 * first and error < 1e-3,
        f"The loss went from {first:.2f} to {last:.2f}, at {speed:.0f} steps a second. "
        f"A resumed run's weights are within {error:.0e}",
    )


def sharding(_: str) -> str:
    """Weights that are divided among the devices train and resume as whole ones do."""
    with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision("highest"):
        whole = _losses(_short_run(folder), f"{folder}/whole")
        sharded = _losses(_short_run(folder, shard_weights=True), f"{folder}/sharded", resumes=True)
    error = np.abs(sharded - whole).max()
    return _verdict(
        error < 1e-3, f"With sharded weights and a resume, the losses are within {error:.0e}"
    )


def verified(name: str) -> str:
    """Drafts change the number of calls, and not the text."""
    generate = functools.partial(ssd_jax.load(name).generate, num_samples=_SAMPLES)
    plain, drafted = generate(next_token=True), generate(verify=True, draft_length=7)
    began = time.perf_counter()
    generate(verify=True, draft_length=7)
    seconds, tokens = time.perf_counter() - began, sum(len(x.tokens) + x.ended for x in drafted)
    same = sum(a.tokens == b.tokens for a, b in zip(plain, drafted, strict=True))
    per_call = tokens / sum(each.network_calls for each in drafted)
    return _verdict(
        same >= _SAMPLES - 1 and per_call > 2,  # rounding may flip a near tie
        f"{same} of {_SAMPLES} samples equal plain decoding's, at {per_call:.1f} tokens a call "
        f"and {tokens / seconds:,.0f} a second",
    )


def _wants_token(draft: ssd_jax.Draft) -> Float[Array, ""]:
    return jnp.log(draft.probs[:, draft.params].max() + 1e-9)


def guided(name: str) -> str:
    """In diffusion, a guide's gradient brings a word that it otherwise seldom writes."""
    model = ssd_jax.load(name)
    token = model.encode("Japanese")[-1]
    counts = []
    for weight in 0.0, 30.0:
        guide = ssd_jax.Guide(_wants_token, params=token, weight=weight)
        samples = model.generate(
            guides=[guide], num_samples=_SAMPLES, max_new_tokens=16, verify=False
        )
        counts.append(sum(token in each.tokens for each in samples))
    found = "{1} of {2} guided samples have the word, and {0} unguided".format(*counts, _SAMPLES)
    return _verdict(counts[1] >= counts[0] + _SAMPLES // 2, found)


def attention(_: str) -> str:
    """Attention's output and gradients, with a mask and grouped queries, against JAX's own."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(3, heads, 21, 16)).astype(np.float32) for heads in (4, 2, 2)]
    mask = (rng.random((3, 21, 21)) < 0.5) | np.eye(21, dtype=bool)

    def reference(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        swapped = (x.swapaxes(0, 1) for x in (queries, keys, values))
        return jax.nn.dot_product_attention(*swapped, mask=mask[None]).swapaxes(0, 1)  # type: ignore[call-overload]

    def ours(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        return attend(queries, [KeyValues(keys, values)], mask)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def results(kernel: Any, dtype: str) -> Array:
        cast = (jnp.asarray(x, dtype) for x in inputs)
        mixed, pull_back = jax.vjp(lambda *x: jax.vmap(kernel)(*x, mask), *cast)
        return jnp.hstack([x.ravel().astype(jnp.float32) for x in (mixed, *pull_back(mixed))])

    bounds = {"float32": 1e-4, "bfloat16": 0.05}
    with jax.default_matmul_precision("highest"):
        wanted = results(reference, "float32")
        errors = {
            x: np.linalg.norm(results(ours, x) - wanted) / np.linalg.norm(wanted) for x in bounds
        }
    found = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    return _verdict(all(errors[x] < bounds[x] for x in bounds), f"Relative errors: {found}")
