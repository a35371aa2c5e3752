"""ssd_jax's own compiled steps, with random weights. Early exit is off: this is a step's cost."""

import contextlib
import resource
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import ssd_jax
from benchmarks.speed.setting import (
    BLOCK,
    CONTEXT,
    TOP_P,
    WINDOW,
    Job,
    Setting,
    Shape,
    Work,
)
from ssd_jax import parallel
from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config, check_config
from ssd_jax.data.rows import Batch
from ssd_jax.families.registry import network_template
from ssd_jax.families.simplex.fast import FastSampler, fast_settings
from ssd_jax.families.simplex.joint import JointSampler
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.guidance.encoders.reader import LabelGoal, TokenReader, Wrapping, score_in_context
from ssd_jax.guidance.gradient import BoundGuide, LogitGuidance, first_states
from ssd_jax.guidance.guide import Draft, spec_of
from ssd_jax.guidance.rules import DefaultRule, Rule
from ssd_jax.nn.few_positions import for_input_gradients
from ssd_jax.nn.padding import bucket, close_bucket
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.nn.text_models import SequenceClassifier
from ssd_jax.nn.weights import Weights, weights_of, with_weights
from ssd_jax.protocols import Context, Example, Guidance, Sampler
from ssd_jax.sampling.decoders.diffusion import Diffusion
from ssd_jax.sampling.loop import Limits, Rows, decode
from ssd_jax.training.step import Stepper

_UNTIL_EXIT = contextlib.ExitStack()


def config_of(setting: Setting, shape: Shape, roberta: bool = False, muon: bool = False) -> Config:
    config = ssd_jax.load_config("ssdlm_paper") if roberta else ssd_jax.default_config()
    config.model.update(layers=shape.layers, width=shape.width, mlp_width=4 * shape.width)
    config.model.update(heads=shape.heads, max_length=WINDOW, dtype=setting.dtype, dropout=0.0)
    config.model.remat = False
    config.diffusion.update(block_size=BLOCK, next_token_weight=0.0)  # the baseline has no head
    config.sample.update(steps=setting.steps, top_p=TOP_P, early_exit=0.0)
    config.optimizer.learning_rate, config.train.batch_size = 1e-4, setting.batch
    if not muon:  # the baseline's optimizer
        config.optimizer.update(name="adamw", ema=0.0, clip_norm=0.0)
    return check_config(config.to_dict())


def _random_weights(template: Any) -> Weights:
    """As transformers starts RoBERTa, so that both sides' logits are equally flat."""
    rng = np.random.default_rng(0)
    return {
        name: jnp.asarray(0.02 * rng.standard_normal(x.shape, np.float32) + name.endswith("scale"))
        for name, x in weights_of(template).items()
    }


def _random_network(template: Any, dtype: str) -> Any:
    return with_matrices_as(with_weights(template, _random_weights(template)), dtype)


def _sampler(setting: Setting, kind: str) -> tuple[Sampler, Context]:
    """`kind` is published, fast, joint, separate or shortlist. The last three share a network."""
    config, vocab = (
        config_of(setting, setting.model, kind in ("published", "fast")),
        setting.model.vocab,
    )
    settings, sampler_class = config.sample, SimplexSampler
    if kind in ("fast", "shortlist"):  # one exact pass, and the steps until the next
        settings = updated(settings, fast_settings(settings, vocab) | {"early_exit": 0.0})
        settings, sampler_class = updated(settings, {"steps": settings.refresh_every}), FastSampler
    if kind == "joint":  # each step settles three tokens or so, as those of a trained model do
        config = updated(config, {"diffusion": {"next_token_weight": 1, "joint_projection": True}})
        settings, sampler_class = updated(settings, {"steps": 8, "tolerance": 0}), JointSampler
    network = _random_network(network_template(config, vocab), setting.dtype)
    sampler = sampler_class.create(network, settings)
    capacity = bucket(CONTEXT) if sampler.caches_context else close_bucket(CONTEXT)  # as in a batch
    tokens = jax.random.randint(jax.random.key(0), (setting.batch, capacity), 0, network.vocab_size)
    return jax.device_put(sampler), Context(tokens, jnp.full(setting.batch, CONTEXT))


def _score_without_context(draft: Draft) -> Any:
    """The default reading of a text, on as much text as the baseline's classifier reads."""
    return score_in_context(draft._replace(context=draft.context[:0]))


def _guidance(setting: Setting, decoder: Diffusion, guide: str) -> tuple[Guidance, Any]:
    """A classifier that reads the block alone and gives a gradient at every step, and its state."""
    rule = Rule() if guide == "exact" else DefaultRule(gradients=decoder.steps, unguided_share=0.0)
    shape = setting.classifier
    config = config_of(setting, shape, roberta=True).model
    template = nnx.eval_shape(
        lambda: SequenceClassifier(config, shape.vocab, 2, "tanh", nnx.Rngs(0))
    )
    network = _random_network(template, setting.dtype)
    goal = LabelGoal(jnp.int32(1), jnp.bool(False), independent=False)
    table = network.word_table[...]
    wrapping, network = Wrapping(table[:0], table[0], table[:0]), for_input_gradients(network)
    reader = TokenReader(network, table, wrapping, 0, goal, rule.pools_positions)
    spec = spec_of(ssd_jax.Guide(_score_without_context, params=reader, rule=rule))
    bound = BoundGuide.for_logits(spec, None, decoder).replace(trims_context=False)
    states = first_states([spec], setting.batch, (BLOCK, shape.vocab))
    return jax.device_put((LogitGuidance((bound,)), states))


def sampling(setting: Setting, kind: str, guide: str = "") -> Job:
    """A `guide` is "default", with the default rule, or "exact", with a rule that doesn't pool."""
    sampler, context = _sampler(setting, kind)
    decoder = Diffusion(sampler)
    guidance, states = zip(_guidance(setting, decoder, guide), strict=True) if guide else ((), ())
    # A joint block's first step is taken as the last block is encoded, so that pass is timed too.
    tokens = BLOCK + sampler.prefill_predicts
    limits = Limits(np.uint32(1), tokens, np.array([-1]), np.array([0, sampler.steps]))
    start = Rows.after(context, BLOCK), jax.jit(Diffusion.begin)(decoder, context), states
    # Flattened once, as a call has too few steps to hide that.
    leaves, tree = jax.tree.flatten((decoder, guidance, limits, start))
    write = jax.jit(
        lambda leaves: decode(*jax.tree.unflatten(tree, leaves))[: 1 + (kind == "joint")]
    )

    def run() -> None:
        rows = jax.device_get(jax.block_until_ready(write(leaves))[0])
        if rows.calls.min() < sampler.steps or rows.tokens.min() < 0:
            raise RuntimeError("A step was skipped, or its logits were not finite.")

    return Job(run, sampler.steps, _work(setting, kind, guide, sampler))


def _work(setting: Setting, kind: str, guide: str, sampler: Any) -> Work:
    shape, classifier, share = setting.model, setting.classifier, 1 / sampler.steps
    listed = getattr(sampler, "shortlist", shape.vocab) / shape.vocab
    reused = shape.body + listed * shape.table, BLOCK
    passes = {
        "published": [(shape.body, CONTEXT + BLOCK), (2 * shape.table, BLOCK)],
        "fast": [reused, (share * shape.body, CONTEXT + BLOCK), (share * shape.table, BLOCK)],
        "joint": [(shape.body, (1 + share) * BLOCK), (share * BLOCK * shape.table, 1)],
        "separate": [reused],
        "shortlist": [reused, (share * (shape.body + shape.table), BLOCK)],
    }[kind]
    guided = bool(guide)
    passes += 2 * guided * [(classifier.body + (guide == "exact") * classifier.table, BLOCK)]
    passes += (guide == "default") * [(classifier.table, 1)]
    skipped = shape.unread * CONTEXT * {"published": 1, "fast": share}.get(kind, 0)
    return Work.of(setting, *passes, skipped=skipped + 2 * guided * classifier.unread * (BLOCK - 1))


def training(setting: Setting, muon: bool = False, head: bool = False) -> Job:
    parallel.tune_for_training()  # as the train command does
    shape, config = setting.model, config_of(setting, setting.model, muon=muon)
    config = updated(
        config, {"diffusion": {"next_token_weight": float(head), "joint_projection": head}}
    )
    stepper = Stepper.of(config, shape.vocab)
    state = jax.jit(stepper.init, donate_argnums=0)(_random_weights(stepper.template))
    state = parallel.replicate(state)
    layout = parallel.DeviceLayout(setting.batch)
    take_step = layout.train_step(stepper.compute_gradients, stepper.apply_gradients)

    def make_batch(step: int, _: slice) -> Batch:
        tokens = np.random.default_rng(step).integers(shape.vocab, size=(setting.batch, WINDOW))
        lengths = np.full(setting.batch, WINDOW, np.int32)
        examples = Example(tokens.astype(np.int32), lengths, np.ones(tokens.shape, bool))
        return Batch(examples, np.arange(setting.batch, dtype=np.int32))

    batches = layout.prefetch(make_batch, range(10**6))

    _UNTIL_EXIT.enter_context(parallel.keeping_freed_memory())  # as the training loop does

    def run() -> None:
        nonlocal state
        for _ in range(setting.updates):
            state, report = take_step(state, next(batches))
        if not np.isfinite(jax.block_until_ready((state, report))[1].loss):
            raise RuntimeError("The loss is not finite.")

    blocks = stepper.objective.draws.count
    trained, first_pass = blocks * BLOCK, (blocks + 1) // 2 * BLOCK
    passes = 3 * [(shape.body, WINDOW - BLOCK + trained), (shape.table, trained)]
    passes.append((shape.body + shape.table, first_pass))
    passes += 3 * head * [(shape.table, WINDOW - BLOCK)]  # the drafter is left out
    work = Work.of(setting, *passes, skipped=0 if head else 3 * shape.unread * (WINDOW - BLOCK))
    return Job(run, setting.updates, work, setting.batch * trained)


def matrix_product(setting: Setting) -> Job:
    side = setting.model.width * (4 if jax.default_backend() == "cpu" else 8)
    matrix = jax.random.normal(jax.random.key(0), (side, side), setting.dtype)

    def run() -> None:
        jax.block_until_ready([matrix @ matrix for _ in range(setting.updates)])

    return Job(run, setting.updates, Work(2 * side**3, 0))


def peak_bytes() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def describe() -> dict[str, str]:
    device = jax.local_devices()[0]
    return {"device": device.platform, "kind": device.device_kind, "jax": jax.__version__}
