"""Trains three models for the same time on E2E, and scores them beside human text.

    python benchmarks/e2e_comparison.py trainset.csv devset.csv --workdir runs/comparison

They share the backbone, the tokenizer, the batch and the optimizer, so only the method differs.
Run it on an idle machine. The same command goes on where it stopped.
"""

import argparse
import json
import tempfile
from pathlib import Path

from ml_collections import ConfigDict

import ssd_jax
from ssd_jax import _cli, prepare
from ssd_jax.data.files import read_records
from ssd_jax.evaluation.entries import Entry, read_entries
from ssd_jax.evaluation.sweeps import Point, run_sweep
from ssd_jax.sampling.generation import Order

STEPS = {"autoregressive": [None], "published": [32, 1000], "ours": [8, 32]}


def recipe(name: str, trainset: Path) -> ConfigDict:
    config = ssd_jax.load_config("e2e")
    config.data.path = str(trainset)
    config.model.update(layers=3, width=128, heads=4, mlp_width=384)
    config.train.update(batch_size=32, accumulation=1, eval_samples=0)
    config.train.update(eval_every=10**6, checkpoint_every=1000)
    config.sample.update(max_new_tokens=24, top_p=0.9)
    if name == "autoregressive":
        config.model.family = name
    if name == "published":
        config.diffusion.update(
            ssd_jax.load_config("ssdlm_paper").diffusion.to_dict(), block_size=8
        )
        config.sample.placement = "uniform"
    return config


def step_rates(workdir: Path) -> list[float]:
    rows = (workdir / "metrics.jsonl").read_text().splitlines()
    return [json.loads(row)["steps_per_second"] for row in rows]


def train(config: ConfigDict, minutes: float, workdir: Path) -> ssd_jax.LanguageModel:
    """The learning rate's decay needs the number of steps, so a short trial finds their rate."""
    if (workdir / "run.json").exists():
        steps = json.loads((workdir / "run.json").read_text())["config"]["train"]["steps"]
    else:
        config.train.update(steps=200, log_every=50)
        with tempfile.TemporaryDirectory() as trial:
            ssd_jax.fit(config, trial)
            steps = 100 * max(round(0.6 * minutes * sorted(step_rates(Path(trial))[1:])[1]), 1)
    config.train.update(steps=steps, log_every=100)
    model = ssd_jax.fit(config, workdir)
    spent = sum(100 / rate for rate in step_rates(workdir)) / 60
    size = sum(x.size for x in model._weights.values())
    print(f"{workdir.name}: {size:,} weights, {steps:,} steps, {spent:.1f} minutes", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset", type=Path)
    parser.add_argument("devset", type=Path)
    parser.add_argument("--workdir", type=Path, default=Path("runs/comparison"))
    parser.add_argument("--minutes", type=float, default=6, help="of training, for each model")
    parser.add_argument("--num_prompts", type=int, default=128)
    args = parser.parse_args()

    points = []
    for name, step_counts in STEPS.items():
        model = train(recipe(name, args.trainset), args.minutes, args.workdir / name)
        for steps in step_counts:
            varied = {"model": name} | ({"steps": steps} if steps else {})
            points.append(Point(varied, model, Order({"steps": steps})))

    path = args.workdir / "prompts.jsonl"
    flags = ["--model", args.workdir / "ours", "--data", args.devset, "--column", "ref"]
    flags += ["--prompt_tokens", 4, "--gold_tokens", 24, "--num_prompts", args.num_prompts]
    prepare.main(["prompts", *map(str, flags), f"--output={path}", "--overwrite"])
    prompts = [Entry("", each.text, each.gold) for each in read_entries(path, ["prompt"])]
    corpus = [record.text for record in read_records(args.trainset, ["ref"])]
    evaluator = ssd_jax.Evaluator(training_set=corpus)
    print(run_sweep(args.workdir / "scores", {"steps": STEPS}, points, prompts, evaluator))


if __name__ == "__main__":
    _cli.run(main)
