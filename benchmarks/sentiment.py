"""Steers a small review model at the defaults and by best-of-n, under judges that never steer.

    python -m benchmarks.sentiment REVIEWS PROMPTS

The labels are negative and positive, which half of the unguided samples have, and a topic that few
have. Run it on an idle machine. The same command goes on where it stopped.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssd_jax
from benchmarks import reviews
from ssd_jax import extend
from ssd_jax.api import model_of
from ssd_jax.cli import common
from ssd_jax.data.prompts import read_prompts
from ssd_jax.evaluation.entries import Entry
from ssd_jax.evaluation.sweeps import Point, run_sweep
from ssd_jax.guidance.encoders import reader

TOPIC = "This text is about the price."
TOPIC_GUIDE, TOPIC_JUDGE = "cross-encoder/nli-MiniLM2-L6-H768", "FacebookAI/roberta-large-mnli"
LENGTH = (6, 15)  # the reviews are short, and the model would often end right after the prompt


def ways(
    classifier: ssd_jax.Classifier, label: str, best_of: Sequence[int]
) -> list[tuple[dict, dict[str, Any]]]:
    """Each way's name in the table, and its arguments of `generate`."""
    guide, gradient = (classifier.guide(label, rule=x) for x in (None, extend.DefaultRule(draws=0)))
    return [
        ({"model": "unguided"}, {}),
        ({"model": "defaults"}, {"guides": [guide]}),
        ({"model": "gradient alone"}, {"guides": [gradient], "attempts": 1}),
        *(({"best_of": n}, {"rewards": [guide], "best_of": n}) for n in best_of),
    ]


def main() -> None:
    parser = reviews.parser(__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--num_samples", type=int, default=20, help="for each prompt and label")
    parser.add_argument("--best_of", type=int, nargs="*", default=[8])
    labels = [*reviews.LABELS, "topic"]
    parser.add_argument("--labels", nargs="+", choices=labels, default=labels)
    parser.add_argument("--only", choices=["unguided", "defaults", "gradient alone"])
    parser.add_argument("--dense", action="store_true", help="the guide reads the whole vocabulary")
    args = parser.parse_args()
    if args.dense:
        reader.DENSE_UP_TO = sys.maxsize

    data = reviews.read(args.reviews)
    model = model_of(reviews.train(data, args.workdir))
    for name in args.labels:
        is_topic = name == "topic"
        label = TOPIC if is_topic else name
        steering = ssd_jax.Classifier(TOPIC_GUIDE if is_topic else reviews.GUIDE)
        judge = ssd_jax.Classifier(TOPIC_JUDGE) if is_topic else reviews.outside_classifier(data)
        evaluator = ssd_jax.Evaluator(training_set=dict(data.for_model), classifier=judge)
        seed = len(labels) * args.seed + labels.index(name)
        shared = {"length": LENGTH, "num_samples": args.num_samples, "seed": seed}
        points = [
            Point(title, model, shared | own)
            for title, own in ways(steering, label, args.best_of)
            if args.only in (None, title.get("model"))
        ]
        prompts = [Entry("", each.text, label=label) for each in read_prompts(args.prompts)]
        about = shared | {"best_of": args.best_of, "dense": args.dense}
        print(name, run_sweep(args.workdir / name, about, points, prompts, evaluator), sep="\n")


if __name__ == "__main__":
    common.run(main)
