"""The rules of docs/architecture.md, read off the source. Each is also shown to catch a breach."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "ssd_jax"
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in sorted(PACKAGE.rglob("*.py"))
}
LAYERS = [  # from the top down; those on one line don't import each other
    "train sample evaluate sweep compare convert prepare selftest playground",
    "cli",
    "__init__",
    "api extend diffusion",
    "training",
    "evaluation",
    "sampling",
    "families",
    "guidance",
    "storage",
    "nn data parallel",
    "config",
    "utils",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
HOMES = {"orbax": "storage", "torch": "storage", "tensorflow_datasets": "data"}
HOMES |= {"gradio": "playground", "starlette": "playground"}
FAMILIES = {"ssd-lm", "diffusion-lm", "latent-classifier", "autoregressive", "masked"}
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def imports(tree):
    """Every dotted name that is imported, even if only for type checking."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        else:
            yield from imports(node)


def wrong_imports(module, tree):
    own = module.split(".")[0]
    for name in imports(tree):
        library, layer = [*name.split("."), "__init__"][:2]
        if library != "ssd_jax":
            if not library or HOMES.get(library, own) != own:
                yield name
        elif own == "protocols":  # every layer may import it, so it needs next to nothing
            if not name.startswith("ssd_jax.utils."):
                yield name
        elif layer not in (own, "protocols") and DEPTH.get(layer, DEPTH["__init__"]) <= DEPTH[own]:
            yield name


def private_names(module, tree):
    """A private attribute is the module's own if the module defines or assigns it."""
    nodes = list(ast.walk(tree))
    definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    own = {x.name for x in nodes if isinstance(x, definition)}
    own |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    stored = (x for x in attributes if isinstance(x.ctx, ast.Store))
    own |= {x.attr for x in stored if ast.unparse(x.value) == "self"}
    used = {x.attr for x in attributes} - own - OF_NAMED_TUPLES
    used |= {part for name in imports(tree) for part in name.split(".")}
    return sorted(name for name in used if name.startswith("_") and not name.endswith("__"))


def family_branches(module, tree):
    """Comparisons of a family or lookups by one, and imports of one family's own code."""
    if module.startswith("families.") or module == "extend":  # which checks users' families
        return
    for node in ast.walk(tree):
        tested = []
        if isinstance(node, ast.Compare):
            tested = [node.left, *node.comparators]
        elif isinstance(node, ast.Subscript):
            tested = [node.slice]
        elif isinstance(node, ast.Match):
            tested = [node.subject]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            tested = node.args[:1]
        for each in tested:
            is_family = ast.unparse(each).removesuffix(".name").split(".")[-1] == "family"
            if is_family or FAMILIES & {getattr(x, "value", None) for x in ast.walk(each)}:
                yield ast.unparse(node)
    if module not in ("__init__", "api", "diffusion"):  # which offer users the families' names
        folders = tuple(
            f"ssd_jax.families.{x}." for x in ("simplex", "embedding", "autoregressive", "masked")
        )
        yield from (name for name in imports(tree) if name.startswith(folders))


@pytest.mark.parametrize("rule", [wrong_imports, private_names, family_branches])
def test_the_package_keeps_the_rule(rule):
    breaches = {module: list(rule(module, tree)) for module, tree in SOURCES.items()}
    assert len(breaches) > 100 and not {module: x for module, x in breaches.items() if x}


@pytest.mark.parametrize(
    "rule, module, source",
    [
        (wrong_imports, "sampling.loop", "def f():\n from ssd_jax.training.step import Stepper"),
        (wrong_imports, "storage.run", "from ssd_jax import sampling"),
        (wrong_imports, "evaluation.judge", "import ssd_jax"),
        (wrong_imports, "evaluation.judge", "from ssd_jax import load"),
        (wrong_imports, "nn.layers", "from ..families import base"),
        (wrong_imports, "protocols", "from ssd_jax.nn.weights import Weights"),
        (wrong_imports, "training.state", "from orbax.checkpoint import v1"),
        (wrong_imports, "cli.sample", "import gradio"),
        (private_names, "cli.sample", "model._network"),
        (private_names, "cli.sample", "from ssd_jax.api import _as_list"),
        (family_branches, "training.fit", "if config.model.family != OTHER: pass"),
        (family_branches, "training.fit", "x = name in ('ssd-lm', 'other')"),
        (family_branches, "training.fit", "x = TABLE[model.family.name]"),
        (family_branches, "training.fit", "isinstance(family, Other)"),
        (family_branches, "sampling.loop", "from ssd_jax.families.simplex import sparse"),
    ],
)
def test_the_rule_catches_a_breach(rule, module, source):
    assert list(rule(module, ast.parse(source)))
