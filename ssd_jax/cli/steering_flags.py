"""The sampling command's flags for guides, rewards, searches and ranking."""

import argparse
import functools
import zlib
from collections.abc import Callable
from typing import Any

import ssd_jax
from ssd_jax.config.files import import_file
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.files import user_path

_MODELS = {"classifier", "embedder"}  # each of these flags begins a guide
_AIMS = {"classifier": ("label", "avoid_label"), "embedder": ("close_to", "far_from")}
_OF_GRADIENTS = {"strength", "weight", "during", "every", "context", "rule"}


class _ToGuide(argparse.Action):
    """Sets an option of the latest guide. A second model's flag begins the next one."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if not args.guides or (self.dest in _MODELS and _MODELS & args.guides[-1].keys()):
            args.guides = [*args.guides, {}]
        if self.dest in args.guides[-1]:
            raise InputError(f"{flag} is given twice. Begin each guide with its own --classifier.")
        args.guides[-1][self.dest] = self.const if self.nargs == 0 else value


def add_reward_flag(add: Callable[..., object]) -> None:
    add(
        "--reward",
        action="append",
        metavar="FILE.py:FUNCTION",
        help="a function from a list of texts to a number for each; may be repeated",
    )


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(guides=[])
    group = parser.add_argument_group(
        "guides (repeat --classifier or --embedder, each with its flags after it)"
    )
    add: Callable[..., object] = functools.partial(group.add_argument, action=_ToGuide)
    add(
        "--classifier",
        help="Hub id or folder of a RoBERTa, BERT or DistilBERT classifier. "
        "With --targets and no label, a classifier of a Diffusion-LM's latents",
    )
    add("--label", help="steer toward this label: its name, its index or an NLI model's sentence")
    add("--avoid_label", metavar="LABEL", help="steer away from this label")
    for place, order in (("before", "first"), ("after", "second")):
        meaning = f"for a classifier of pairs: the text that it reads {order}"
        add(f"--pair_{place}", dest=place, metavar="TEXT", help=meaning)
    add("--embedder", help="Hub id or folder of a sentence-transformers model")
    add("--close_to", metavar="TEXT", help="steer toward this text's meaning")
    add("--far_from", metavar="TEXT", help="steer away from this text's meaning")
    add("--as_reward", nargs=0, const=True, help="steer by particles, with no gradient")
    add(
        "--guidance_strength",
        dest="strength",
        type=float,
        help="the most, in nats, that a step moves a logit (default: 8); 0 only ranks",
    )
    add(
        "--guidance_weight",
        dest="weight",
        type=float,
        help="use the SSD-LM paper's rule, with this as λ, the gradient's factor",
    )
    add(
        "--guidance_during",
        dest="during",
        type=float,
        nargs=2,
        metavar=("START", "STOP"),
        help="the fraction of each block's steps to guide (default: 0 1)",
    )
    add("--guidance_every", dest="every", type=int, help="guide only every Nth of those steps")
    add("--guidance_rule", dest="rule", metavar="FILE.py:NAME", help="a rule of your own")
    add("--confidence", type=float, help="the probability at which the label counts as met")
    add(
        "--guidance_block_only",
        dest="context",
        nargs=0,
        const=False,
        help="show the classifier only the block, and not its context",
    )

    add = parser.add_argument_group("rewards, checks and ranking").add_argument
    add_reward_flag(add)
    add("--particles", type=int, help="candidates that the rewards resample (default: 16 with one)")
    add("--resample_every", type=int, metavar="TOKENS", help="(default: 1)")
    add(
        "--beams",
        type=int,
        help="in next-token decoding, the width of the search for required words (default: 16)",
    )
    add("--search", metavar="FILE.py:NAME", help="a search of your own")
    add(
        "--attempts",
        type=int,
        help="the most times to draw a steered sample, until it has its labels and is fluent",
    )
    add("--best_of", type=int, default=1, help="keep the best of this many candidates (default: 1)")
    add(
        "--rank_by",
        help="how to rank candidates: reward or classifier (the defaults when there is one), "
        "mbr (minimum Bayes risk) or likelihood",
    )


def _reads_latents(args: argparse.Namespace, options: dict[str, Any]) -> bool:
    """Whether one --classifier is a Diffusion-LM's: there are targets, and it has no label."""
    is_of_text = options.keys() & {"label", "avoid_label", "embedder", "as_reward"}
    return bool(args.targets) and "classifier" in options and not is_of_text


def latent_classifiers(args: argparse.Namespace) -> list["ssd_jax.LatentClassifier"]:
    built = []
    for options in (each for each in args.guides if _reads_latents(args, each)):
        if options.keys() - {"classifier", "weight"}:
            raise InputError(
                "Of the --guidance flags, a classifier of latents takes only the weight."
            )
        weight = options.get("weight", 1.0)
        built.append(ssd_jax.LatentClassifier(options["classifier"], weight=weight))
    return built


def _check(options: dict[str, Any]) -> None:
    given = options.keys()
    if "embedder" in given:
        if given & {*_AIMS["classifier"], "before", "after", "context", "confidence"}:
            raise InputError(
                "A label, a pair, --confidence and --guidance_block_only are for a --classifier."
            )
        if len(given & set(_AIMS["embedder"])) != 1:
            raise InputError("Give an embedder --close_to or --far_from. For both, repeat it.")
    elif given & set(_AIMS["embedder"]):
        raise InputError("--close_to and --far_from need an --embedder.")
    elif "classifier" not in given:
        raise InputError("--label and the --guidance flags need a --classifier.")
    elif given >= set(_AIMS["classifier"]):
        raise InputError("Give a classifier --label or --avoid_label. For both, repeat it.")
    if "as_reward" in given and given & _OF_GRADIENTS:
        raise InputError("The --guidance flags set a gradient, and --as_reward takes none.")


def guides_and_rewards(args: argparse.Namespace) -> tuple[list["ssd_jax.Guide"], list[Any]]:
    for options in args.guides:
        _check(options)
    guides: list[ssd_jax.Guide] = []
    rewards = reward_functions(args.reward)
    loaded: dict[tuple[str, str], Any] = {}
    for options in (dict(each) for each in args.guides if not _reads_latents(args, each)):
        (kind,) = _MODELS & options.keys()
        if (key := (kind, options.pop(kind))) not in loaded:
            opener = ssd_jax.Classifier if kind == "classifier" else ssd_jax.Embedder
            loaded[key] = opener(key[1], dtype=args.dtype or "float32")
        model, (toward, away) = loaded[key], _AIMS[kind]
        is_away = away in options
        aim = options.pop(away if is_away else toward, None)
        if aim is None and len(model.labels) > 1:
            raise InputError(f"{key[1]} needs a --label: one of {', '.join(model.labels)}.")
        if "rule" in options:
            options["rule"] = _instance("--guidance_rule", options["rule"])
        chosen = rewards if options.pop("as_reward", False) else guides
        chosen.append(model.guide(aim, away=is_away, **options))
    return guides, rewards


def reward_functions(names: list[str] | None) -> list[Any]:
    from ssd_jax.guidance.text_score import TextScore  # after --help, since it imports NumPy

    found = []
    for name in names or []:
        if not callable(function := _from_file("--reward", name)):
            raise InputError(f"{name} is not a function.")
        file, _, own_name = name.rpartition(":")
        found.append(TextScore(own_name, function, functools.partial(_checksum, file)))
    return found


def search(args: argparse.Namespace) -> Any:
    return args.search and _instance("--search", args.search)


def own_files(args: argparse.Namespace) -> list[str]:
    names = *(args.reward or ()), args.search, *(each.get("rule") for each in args.guides)
    return [name.rpartition(":")[0] for name in names if name]


def file_checksums(args: argparse.Namespace) -> list[int]:
    return list(map(_checksum, own_files(args)))


def _checksum(file: str) -> int:
    return zlib.crc32(user_path(file).read_bytes())


@functools.lru_cache(maxsize=16)
def _run_once(file: str, checksum: int | None) -> dict[str, Any]:
    return import_file(file)


def _from_file(flag: str, given: str) -> Any:
    file, _, name = given.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{flag} takes a file and a name in it, as in mine.py:score.")
    names = _run_once(file, _checksum(file) if user_path(file).is_file() else None)
    if name not in names:
        raise InputError(f"{file} has no {name}.")
    return names[name]


def _instance(flag: str, given: str) -> Any:
    """An object from a user's file, or an instance of a class there, at its defaults."""
    found = _from_file(flag, given)
    return found() if isinstance(found, type) else found
