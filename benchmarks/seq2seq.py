"""Scores models that describe a restaurant from its attributes, on E2E's development set.

    python -m benchmarks.seq2seq trainset.csv devset.csv demo-e2e --settings "" cfg_scale=1.2

Attributes are checked by patterns, which approximate a reader. The human references show how often
those err, or people do.
"""

import argparse
import ast
import collections
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sacrebleu
from tabulate import tabulate

import ssd_jax
from ssd_jax.cli import common
from ssd_jax.config.sections import DataConfig
from ssd_jax.data.labels import parse_attributes
from ssd_jax.data.pairs import references_of
from ssd_jax.data.sources import read_documents
from ssd_jax.data.words import split_words
from ssd_jax.evaluation.control import family_friendliness

# None is in E2E, or comes from the generator that makes up names for training.
NAMES = re.split(
    r",\s+",
    """Zanzibar, The Copper Kettle, Marrakesh, Bellissimo, The Drunken Duck, Okonomi, Juniper,
    The Salty Anchor, Kowloon Garden, Fitzgerald, La Trattoria, The Velvet Fox, Saffron, Quimby,
    Old Harbour Grill, The Lantern, Wagtail, Casa Bonita, The Hungry Monk, Nandini, Osprey,
    Blue Lagoon, The Thirsty Scholar, Umami, Pemberton Arms, Valhalla, The Crooked Spoon, Yamato,
    Mango Tree, Huckleberry, The Red Lion, Ziggurat, Maison Bleue, The Jolly Sailor, Kensington,
    Paprika, Little Saigon, The White Hart, Gustavo, Thistle Inn""",
)
_RATED = r"(ly)?[- ](customer |consumer )?(rat|review|recommend|satisf)"
_RATING_IS = r"(rating|rated|reviews?)( \w+){0,2} "
_PRICED = r"(ly|er)?[- ](pric|cost)"
_PRICE_IS = r"(prices?|price range|priced)( is| are| of)? "
# For each field, what says each value. People use a rating's two scales for each other, and so on.
SAYS = {
    "eatType": {"pub": r"\bpub", "coffee shop": r"coffee|caf[eé]"},
    "food": {x: x for x in ("chinese", "french", "indian", "italian", "japanese")}
    | {"english": "english|british", "fast food": "fast[- ]food"},
    "area": {"riverside": "river", "city centre": "cent(re|er)"},
    "priceRange": {
        "cheap|less than £20": rf"cheap|inexpensive|(than|under|below) £?20|low{_PRICED}"
        rf"|{_PRICE_IS}low",
        "moderate|£20-25": rf"moderate(?!{_RATED})|20 ?(-|to|and) ?£?25|(average|mid){_PRICED}",
        "high|more than £30": rf"\bexpensive|£ ?30|30 pounds|high{_PRICED}|{_PRICE_IS}high",
    },
    "customer rating": {
        "low|1 out of 5": rf"\b(1|one)[- ](out|star)|(low|poor){_RATED}|{_RATING_IS}(low|poor)",
        "average|3 out of 5": rf"\b(3|three)[- ](out|star)|average{_RATED}|{_RATING_IS}average",
        "high|5 out of 5": rf"\b(5|five)[- ](out|star)|high{_RATED}|{_RATING_IS}high(?!{_PRICED})",
    },
}


def faults(prompt: str, text: str) -> tuple[bool, int, int, int]:
    """Whether the name is right, and the attributes in all, those missing and those wrong."""
    wanted = {field: value.lower() for field, value in parse_attributes(prompt).items()}
    text, missing, wrong = text.lower(), 0, 0
    has_name = wanted["name"] in text
    for name in filter(None, map(wanted.get, ("name", "near"))):
        missing, text = missing + (name not in text), text.replace(name, "it")
    said = {field: [x for x in says if re.search(says[x], text)] for field, says in SAYS.items()}
    said["familyFriendly"] = [*filter(None, [family_friendliness(split_words(text))])]
    if wanted.get("eatType") == "restaurant" and "restaurant" in text:
        said["eatType"].append("restaurant")
    for field, values in said.items():
        is_right = [wanted.get(field) in value.split("|") for value in values]
        missing, wrong = missing + (field in wanted and not values), wrong + (not all(is_right))
    return has_name, len(wanted), missing, wrong


def attribute_rates(prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
    names, attributes, missing, wrong = np.sum(list(map(faults, prompts, texts)), axis=0)
    return [100 * names / len(texts), 100 * missing / attributes, 100 * wrong / attributes]


def recombined(prompts: Sequence[str], known: Sequence[str]) -> list[str]:
    """The prompts with each value drawn at random, so that no field tells another."""
    rng, values = np.random.default_rng(0), collections.defaultdict(set)
    for field, value in (pair for each in known for pair in parse_attributes(each).items()):
        values[field].add(value)
    fields = map(parse_attributes, prompts)
    return [", ".join(f"{x}[{rng.choice(sorted(values[x]))}]" for x in each) for each in fields]


def renamed(prompts: Sequence[str], field: str) -> list[tuple[str, str]]:
    """Some of the prompts that have the field, each with one of `NAMES` there, and that name."""
    having = [each for each in prompts if f"{field}[" in each]
    chosen = np.random.default_rng(0).choice(having, 3 * len(NAMES), replace=False)
    value = re.compile(rf"(?<={field}\[)[^\]]+")
    return [(value.sub(name, x), name) for x, name in zip(chosen, 3 * NAMES, strict=True)]


def share_copied(
    model: ssd_jax.LanguageModel, pairs: Sequence[tuple[str, str]], **settings: Any
) -> float:
    samples = model.generate([prompt for prompt, _ in pairs], **settings)
    found = zip(pairs, samples, strict=True)
    return 100 * np.mean([bool(re.search(rf"\b{name}\b", x.text)) for (_, name), x in found])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trainset")
    parser.add_argument("devset")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--settings", nargs="+", default=[""], help="each a row, as a=1,b=2")
    args = parser.parse_args()
    trained, pairs = (
        read_documents(DataConfig(path=path, prompt_column="mr", column="ref"))
        for path in (args.trainset, args.devset)
    )
    prompts, gold = zip(*references_of(pairs).items(), strict=True)
    novel = recombined(prompts, list(references_of(trained)))
    evaluator = ssd_jax.Evaluator(judge=None, lowercase=True)

    rows = [["The references", None, None, None, *attribute_rates(*zip(*pairs, strict=True))]]
    for name in args.models:
        model = ssd_jax.load(name)
        for spelled in args.settings:
            given = (each.split("=") for each in spelled.split(",") if each)
            settings = {key: ast.literal_eval(value) for key, value in given}
            samples, others = (model.generate(each, **settings) for each in (prompts, novel))
            texts = [each.text for each in samples]
            scores = evaluator.score(samples, gold=gold)["scores"]
            calls = sum(each.network_calls for each in samples)
            row = [f"{name} {spelled}", *(scores[x]["value"] for x in ("bleu", "chrf", "rouge_l"))]
            tokens = sum(len(each.tokens) + each.ended for each in samples)
            row += [*attribute_rates(prompts, texts), tokens / calls]
            rows.append(row + attribute_rates(novel, [each.text for each in others]))
            rows[-1] += [
                share_copied(model, renamed(prompts, x), **settings) for x in ("name", "near")
            ]
            print(
                row[0],
                scores["bleu"],
                *texts[:3],
                novel[99],
                others[99].text,
                sep="\n  ",
                flush=True,
            )
    headers = ["", "BLEU", "chrF", "ROUGE-L", "Right name, %", "Missing, %", "Wrong, %"]
    print(
        tabulate(
            rows,
            [
                *headers,
                "Tokens a call",
                "Recombined: name",
                "Missing",
                "Wrong",
                "New name, %",
                "New near, %",
            ],
            "github",
            floatfmt=".1f",
        )
    )
    print(f"sacrebleu {sacrebleu.__version__}, lower-cased, on {len(prompts)} prompts.")


if __name__ == "__main__":
    common.run(main)
