"""A sweep's plots: quality against cost, and control against fluency. Each has diversity too."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssd_jax.evaluation.report import SCORES, Column
from ssd_jax.utils.text import printable

log = logging.getLogger(__name__)

_LOGARITHMIC = ("perplexity", "network_calls", "seconds", "steps")
_TITLES = {name: title for name, (title, _) in SCORES.items()} | {"steps": "Steps a block"}


def describe(settings: Mapping[str, Any]) -> str:
    """Names a sweep's point by its settings, as in "demo steps=8"."""
    return " ".join(
        value if name == "model" else f"{name}={value}".removesuffix(".0")
        for name, value in settings.items()
    )


def draw(folder: Path, columns: Mapping[str, Column]) -> None:
    try:
        import matplotlib
    except ModuleNotFoundError:
        log.warning("For the plots, install the `eval` extra and run the same command again.")
        return
    with matplotlib.rc_context({"text.parse_math": False}):  # a model's name is only text
        figure(folder / "quality_cost.png", columns, ["network_calls", "seconds"], ["steps"])
        along = ["guidance_strength", "guidance_weight", "best_of"]
        figure(folder / "control_fluency.png", columns, ["accuracy"], along)


def figure(
    path: Path,
    columns: Mapping[str, Column],
    across: Sequence[str],
    along: Sequence[str],
    up: Sequence[str] = ("perplexity", "entropy", "distinct_trigrams"),
) -> None:
    """Plots each score in `up` against each in `across`, and saves it at `path`.

    A line joins the points that differ only in one setting: the first of `along` that they have.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    points = [_with_steps(column) for column in columns.values() if "settings" in column]
    xs, ys = (
        [name for name in names if any(name in point["scores"] for point in points)]
        for names in (across, up)
    )
    if not (xs and "distinct_trigrams" in ys):
        return
    lines: dict[str, list[tuple[Any, Column]]] = {}
    for point in points:
        others = dict(point["settings"])
        step = next(([name, others.pop(name)] for name in along if name in others), None)
        title = " ".join([describe(others), f"by {step[0]}" if step else ""]).strip()
        lines.setdefault(printable(title), []).append((step[1] if step else None, point))

    canvas = Figure(figsize=(2 + 4 * len(xs), 1 + 3 * len(ys)), layout="constrained")
    panels = canvas.subplots(len(ys), len(xs), squeeze=False, sharex="col", sharey="row")
    for row, y in zip(panels, ys, strict=True):
        for panel, x in zip(row, xs, strict=True):
            for title, line in lines.items():
                _line(panel, title, sorted(line, key=lambda each: each[0] or 0), x, y)
            if human := columns.get("human", {}).get("scores", {}).get(y):
                panel.axhline(human["value"], color="grey", linestyle="--", label="human")
            panel.set(xlabel=_TITLES[x], ylabel=_TITLES[y])
            for name, axis, key in ((x, panel.xaxis, "xscale"), (y, panel.yaxis, "yscale")):
                if name in _LOGARITHMIC:
                    panel.set(**{key: "log"})
                    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
                    axis.set_minor_formatter(NullFormatter())
            panel.grid(alpha=0.3)
            panel.label_outer()
    handles, titles = panels[0, 0].get_legend_handles_labels()
    canvas.legend(handles, titles, loc="outside lower center", ncols=2, frameon=False)
    canvas.savefig(path, dpi=100)


def _with_steps(point: Column) -> Column:
    """Copies a point's `steps` setting into its scores, so that it can be an axis."""
    steps = point["settings"].get("steps")
    return {**point, "scores": point["scores"] | {"steps": {"value": steps}}} if steps else point


def _line(panel: Any, title: str, line: Sequence[tuple[Any, Column]], x: str, y: str) -> None:
    shown = [(mark, point["scores"]) for mark, point in line if {x, y} <= point["scores"].keys()]
    places = [[scores[name]["value"] for _, scores in shown] for name in (x, y)]
    (drawn,) = panel.plot(*places, marker="o", label=title)
    faint = {"color": drawn.get_color(), "alpha": 0.4}
    for mark, scores in shown:
        at = scores[x]["value"], scores[y]["value"]
        if "low" in scores[x]:
            panel.hlines(at[1], scores[x]["low"], scores[x]["high"], **faint)
        if "low" in scores[y]:
            panel.vlines(at[0], scores[y]["low"], scores[y]["high"], **faint)
        if mark is not None and x != "steps":
            panel.annotate(f"{mark:g}", at, (4, 4), textcoords="offset points", fontsize=8)
