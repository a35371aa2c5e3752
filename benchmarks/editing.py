"""Edits held-out reviews toward the other label, and has an outside classifier judge them.

    python -m benchmarks.editing REVIEWS

An edit counts only if it keeps at least half of the review's words.
"""

import difflib
import re
import time

import numpy as np

import ssd_jax
from benchmarks import reviews
from ssd_jax.cli import common


def share_kept(before: str, after: str) -> float:
    """The share of the words of `before` that `after` still has, in their order."""
    old, new = (re.findall(r"[\w']+", text.lower()) for text in (before, after))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / len(old)


def main() -> None:
    args = reviews.parser(__doc__).parse_args()
    data = reviews.read(args.reviews)
    lm, classifier = reviews.train(data, args.workdir), ssd_jax.Classifier(reviews.GUIDE)
    outside, judge = reviews.outside_classifier(data), ssd_jax.Evaluator()
    for label, wanted in (reviews.LABELS, reviews.LABELS[::-1]):
        texts, began = [text for text, own in data.held_out if own == label], time.perf_counter()
        edited = [x.text for x in lm.edit(texts, guides=[classifier.guide(wanted)], seed=args.seed)]
        seconds = (time.perf_counter() - began) / len(texts)
        pairs = list(zip(texts, edited, strict=True))
        kept = np.array([share_kept(*pair) for pair in pairs])
        had, has = (np.array(outside(each)) == wanted for each in (texts, edited))
        before, after = (judge.score(x)["scores"]["perplexity"]["value"] for x in (texts, edited))
        print(f"{len(texts)} reviews, from {label} to {wanted}, at {seconds:.1f} seconds each")
        print(f"  judged {wanted}: {had.mean():.1%} before, and {has.mean():.1%} after")
        print(f"  judged so, with half of their words or more: {(has & (kept >= 0.5)).mean():.1%}")
        print(f"  words kept: {kept.mean():.1%}; perplexity: from {before:.0f} to {after:.0f}")
        print(*(f"  {old} → {new}" for old, new in pairs[:8]), sep="\n", flush=True)


if __name__ == "__main__":
    common.run(main)
