"""Compiles training and sampling for an H100, and lowers them for a TPU. Nothing is run.

    python -m benchmarks.accelerators

The models have RoBERTa-large's size, in bfloat16. It needs the h100 extra, and no accelerator.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tabulate import tabulate

import ssd_jax
from benchmarks.plans import Plan
from benchmarks.speed.ours import config_of
from benchmarks.speed.setting import BLOCK, WINDOW, Setting
from ssd_jax import parallel
from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config, check_config
from ssd_jax.families.registry import network_template
from ssd_jax.families.simplex.drafts import DiffusionDrafts
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.guidance.encoders.reader import LabelGoal, TokenReader, Wrapping, score_in_context
from ssd_jax.guidance.gradient import BoundGuide, LogitGuidance, first_states
from ssd_jax.guidance.guide import from_classifier, spec_of
from ssd_jax.guidance.projection import GumbelProjection
from ssd_jax.nn.precision import with_matrices_as
from ssd_jax.nn.text_models import SequenceClassifier
from ssd_jax.parallel.accelerators import compile_ahead, planning_for
from ssd_jax.parallel.arrays import mesh_sharding
from ssd_jax.protocols import Context
from ssd_jax.sampling.decoders.diffusion import Diffusion
from ssd_jax.sampling.decoders.next_token import NextToken
from ssd_jax.sampling.loop import Limits, Rows, decode
from ssd_jax.training.dry_run import abstract_step

STEPS, CAPACITY = 32, WINDOW - BLOCK
# SmolLM2-1.7B's shape, which has the Llama architecture.
LLAMA = {"layers": 24, "width": 2048, "heads": 32, "mlp_width": 8192, "max_length": 512}
LLAMA |= {"norm_kind": "rms", "gated_mlp": True, "biases": "none", "activation": "silu"}
LLAMA_VOCABULARY = 49152

Program = tuple[Any, tuple[Any, ...], int]  # a jitted function, its arguments, and its steps


def _config(setting: Setting, layers: int) -> Config:
    config = config_of(setting, setting.model._replace(layers=layers), muon=True)
    heads = {"next_token_weight": 1.0, "joint_projection": True}
    return updated(config, {"diffusion": heads, "sample": {"early_exit": 0.1}})


def _zeros(template: Any) -> Any:
    return with_matrices_as(jax.tree.map(jnp.zeros_like, template), "bfloat16")


def _program(function: Callable[..., Any], make: Callable[[], tuple], steps: int) -> Program:
    """`make` gives the function's arguments, of which only the shapes are kept."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(make))
    placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=mesh_sharding()) for x in leaves]
    return jax.jit(lambda flat: function(*jax.tree.unflatten(tree, flat))), (placed,), steps


def _guidance(setting: Setting, decoder: Diffusion, **settings: float) -> tuple[Any, Any]:
    """A classifier of DistilRoBERTa's size, set up as `Classifier.guide` does it."""
    shape = setting.classifier
    config = dataclasses.replace(config_of(setting, shape, roberta=True).model, max_length=512)
    network = _zeros(
        nnx.eval_shape(lambda: SequenceClassifier(config, shape.vocab, 2, "tanh", nnx.Rngs(0)))
    )
    goal, table = LabelGoal(jnp.int32(1), jnp.bool(False), False), network.word_table[...]
    reader = TokenReader(network, table, Wrapping(table[:1], table[0], table[:1]), 0, goal)
    guide = ssd_jax.Guide(score_in_context, **settings)
    spec = spec_of(
        from_classifier(guide, params_for=lambda *x: reader.replace(pools_gradient=x[2]))
    )
    states = first_states([spec], setting.batch, (BLOCK, shape.vocab))
    return LogitGuidance((BoundGuide.for_logits(spec, None, decoder),)), states


def sampling(
    setting: Setting, layers: int, guide: dict[str, float] | None = None, verify: bool = False
) -> Program:
    """The loop's body counts once: a block, or a round of verification."""
    config, zeros = _config(setting, layers), jnp.zeros(setting.batch, jnp.int32)

    def make() -> tuple:
        network = _zeros(network_template(config, setting.model.vocab))
        decoder: Any = Diffusion(SimplexSampler.create(network, config.sample))
        if verify:
            drafts = DiffusionDrafts(network, network.pure_noise())
            projection = GumbelProjection.create(config.sample)
            decoder = NextToken(network, projection, drafts, draft_length=7)
        context = Context(jnp.zeros((setting.batch, CAPACITY), jnp.int32), zeros)
        guided = [] if guide is None else [_guidance(setting, decoder, **guide)]
        limits = Limits(jnp.uint32(0), zeros[0], zeros[:1], zeros[:1].repeat(2))
        start = Rows.after(context, BLOCK), decoder.begin(context), tuple(x for _, x in guided)
        return decoder, [x for x, _ in guided], limits, start

    return _program(decode, make, 1 if verify else STEPS)


def training(config: Config, vocab_size: int) -> Program:
    step = abstract_step(config, vocab_size)
    return step.function, step.arguments, 1


def programs(args: argparse.Namespace) -> dict[str, Callable[[], Program]]:
    setting, layers = Setting("large", args.batch, "bfloat16", STEPS), args.layers
    if args.sharded:
        model = LLAMA | {"layers": layers, "dtype": "bfloat16", "remat": True}
        train = {"batch_size": 8 * args.batch, "shard_weights": True}
        llama = check_config({"model": model, "train": train})
        return {"Sharded Llama": lambda: training(llama, LLAMA_VOCABULARY)}
    paper = ssd_jax.load_config("ssdlm_paper")
    paper.model.update(layers=layers, dtype="bfloat16")
    paper.train.batch_size = paper.train.rows_at_once
    ours = updated(_config(setting, layers), {"train": {"batch_size": paper.train.batch_size}})
    return {
        "Default sampling": lambda: sampling(setting, layers),
        "Guided, default rule": lambda: sampling(setting, layers, {}),
        "Guided, paper's rule": lambda: sampling(setting, layers, {"weight": 100.0}),
        "Verified sampling": lambda: sampling(setting, layers, verify=True),
        "Training, published": lambda: training(check_config(paper.to_dict()), setting.model.vocab),
        "Training, default": lambda: training(ours, setting.model.vocab),
    }


def row(name: str, build: Callable[[], Program]) -> dict[str, str]:
    with planning_for("tpu"):
        function, arguments, _ = build()
        compile_ahead(function, *arguments)
    with planning_for("h100"):
        function, arguments, steps = build()
        plan = Plan.of(compile_ahead(function, *arguments))
    return {
        "": name,
        "GB kept": f"{plan.kept_bytes / 1e9:.2f}",
        "GB working": f"{plan.working_bytes / 1e9:.2f}",
        "Kernels a step": f"{plan.kernels / steps:,.0f}",
        "Waits a step": f"{plan.host_waits / steps:.3g}",
        "Collectives": plan.listed_collectives,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accelerators",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--batch", type=int, default=4, help="rows on a device, but in training 24")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names start so")
    parser.add_argument("--sharded", action="store_true", help="train a 1.7B Llama on 8 devices")
    args = parser.parse_args()
    parallel.use_virtual_devices(8 if args.sharded else 1)
    chosen = {x: build for x, build in programs(args).items() if x.startswith(tuple(args.only))}
    rows = [row(*each) for each in chosen.items()]
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))
    print("\nEach program also lowers for a TPU.")


if __name__ == "__main__":
    main()
