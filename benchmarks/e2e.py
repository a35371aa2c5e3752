"""What the benchmarks on E2E share: small recipes, training for a set time, and scoring."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

import ssd_jax
from ssd_jax.cli import prepare
from ssd_jax.data.files import read_records
from ssd_jax.evaluation.entries import Entry, read_entries
from ssd_jax.evaluation.sweeps import Point, run_sweep


def arguments(
    about: str, name: str, minutes: float, num_prompts: int, models: Sequence[str] = ()
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset", type=Path)
    parser.add_argument("devset", type=Path)
    parser.add_argument("--workdir", type=Path, default=Path("runs") / name)
    parser.add_argument("--minutes", type=float, default=minutes, help="of training, for a model")
    parser.add_argument("--num_prompts", type=int, default=num_prompts)
    if models:
        parser.add_argument("--models", nargs="+", choices=models, default=models)
    return parser.parse_args()


def recipe(name: str, trainset: Path) -> ConfigDict:
    """`name` is ours, head, published, diffusion-lm or autoregressive. All share a backbone.

    `ours` is our recipe with separate draws, and `head` adds the next-token head to it.
    """
    config = ssd_jax.load_config("e2e_diffusion_lm" if name == "diffusion-lm" else "e2e")
    config.data.path = str(trainset)
    config.model.update(layers=3, width=128, heads=4, mlp_width=384)
    config.train.update(batch_size=32, accumulation=1, eval_samples=0)
    config.train.update(eval_every=10**6, eval_rows=2000, checkpoint_every=1000)
    config.sample.update(steps=64, max_new_tokens=24, top_p=0.9)
    if name == "autoregressive":
        config.model.family = name
    if name == "head":
        config.diffusion.joint_projection = False
    if name == "ours":
        config.diffusion.update(next_token_weight=0.0, joint_projection=False)
    if name == "published":
        config.diffusion.update(
            ssd_jax.load_config("ssdlm_paper").diffusion.to_dict(), block_size=8
        )
        config.sample.update(placement="uniform", early_exit=0.0)
    return config


def _last_row(workdir: Path) -> dict[str, float]:
    return json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])


def train(
    config: ConfigDict, minutes: float, workdir: Path, as_long_as: Path | None = None
) -> ssd_jax.LanguageModel:
    """Trains for `minutes`, or for as many steps as the run `as_long_as`, which costs the same."""
    if as_long_as:
        config.train.steps = _last_row(as_long_as)["step"]
    else:
        config.train.update(minutes=minutes, steps=10**7)
    model, last = ssd_jax.fit(config, workdir), _last_row(workdir)
    size = sum(x.size for x in model.params.values())
    print(f"{workdir.name}: {size:,} weights, {last['step']:,} steps")
    scores = (f"{k} {x:.4f}" for k, x in last.items() if "held_out" in k and "noise" not in k)
    print(*scores, flush=True)
    return model


def dev_prompts(args: argparse.Namespace, tokenized_as: str) -> list[Entry]:
    """Four tokens of a development sentence each, with the next 24 as gold."""
    path = args.workdir / "prompts.jsonl"
    flags = ["--model", args.workdir / tokenized_as, "--data", args.devset, "--column", "ref"]
    flags += ["--prompt_tokens", 4, "--gold_tokens", 24, "--num_prompts", args.num_prompts]
    prepare.main(["prompts", *map(str, flags), f"--output={path}", "--overwrite"])
    return [Entry("", each.text, each.gold) for each in read_entries(path, ["prompt"])]


def known_4grams(samples: Sequence[ssd_jax.Sample], trainset: Path) -> float:
    """The percentage of the samples' word 4-grams that occur in the training set."""
    corpus = [record.text for record in read_records(trainset, ["ref"])]
    scores = ssd_jax.Evaluator(judge=None, training_set=corpus).score(samples)
    return scores["scores"]["known_4grams"]["value"]


def score(args: argparse.Namespace, points: Sequence[Point], tokenized_as: str = "ours") -> str:
    corpus = [record.text for record in read_records(args.trainset, ["ref"])]
    about = {"points": [point.name for point in points]}
    evaluator = ssd_jax.Evaluator(training_set=corpus)
    return run_sweep(
        args.workdir / "scores", about, points, dev_prompts(args, tokenized_as), evaluator
    )
