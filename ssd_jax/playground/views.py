"""The HTML of progress, results and messages. All text reaches it through `_tag`, as text."""

import difflib
import html
from collections.abc import Iterator, Sequence

import regex

from ssd_jax.data.words import SPELLED_WORD
from ssd_jax.playground.work import Result, Step
from ssd_jax.utils.text import printable

CSS = """
.html-container { padding: 0 !important }
input[role=combobox], input[role=listbox] { margin-right: 32px !important; text-overflow: ellipsis }
#output .cards { display: grid; gap: 0 12px;
  grid-template-columns: repeat(auto-fit, minmax(260px, 1fr)) }
#output .card, #output .note { border: 1px solid var(--border-color-primary); border-radius: 8px;
  padding: 12px 16px; margin: 0 0 12px !important; min-width: 0; overflow-wrap: anywhere }
#output h3, #output p { margin: 0 0 10px }
#output .text { font-size: 1.1rem; line-height: 1.7; white-space: pre-wrap }
#output .given, #output .facts, #output summary { opacity: 0.7 }
#output ins, #output .kept { background: #22c55e40; text-decoration: none }
#output del, #output .mistake { background: #ef444430 }
#output .changing { background: #80808030 }
#output .warning { background: #eab30825 }
#output .command { display: block; padding: 8px; white-space: pre-wrap; user-select: all;
  overflow-wrap: anywhere; font-size: 0.8rem; background: var(--background-fill-secondary) }
#output details { margin-top: 10px }
#output .steps { overflow: auto; max-height: 420px }
#output svg { max-width: none; zoom: 0.85 }
#output .flag { white-space: pre }
"""
_PASSED = {True: "passed", False: "did not pass", None: "not checked"}
_WORD = regex.compile(rf"\s+|{SPELLED_WORD}")


def _tag(name: str, kind: str, text: str) -> str:
    shown = "\n".join(map(printable, text.split("\n")))
    return f'<{name} class="{kind}">{html.escape(shown)}</{name}>'


def note(text: str, kind: str = "") -> str:
    return _tag("p", f"note {kind}", text)


def progress(stage: str, seconds: float, step: Step | None) -> str:
    parts = [_tag("p", "facts", f"{stage}… {seconds:.0f} s")]
    if step:
        pieces = (_tag("span", "kept" if same else "changing", x) for x, same in step.pieces)
        place = f"block {step.frame.block + 1}, step {step.frame.step + 1}"
        parts += [f'<p class="text">{_tag("span", "", step.before)}{"".join(pieces)}</p>']
        parts += [_tag("p", "facts place", place)]
    return f'<div class="card working">{"".join(parts)}</div>'


def results(found: Sequence[Result], warnings: Sequence[str]) -> str:
    notes = (note(each, "warning") for each in dict.fromkeys(warnings))
    return f'<div class="cards">{"".join(map(_card, found))}</div>{"".join(notes)}'


def _card(result: Result) -> str:
    call, sample, seconds, trajectory = result
    if "edit" in call.flags:
        text = "".join(_changes(call.flags["edit"], sample.text))
    else:
        prompt = "" if sample.is_response else sample.prompt
        text = _tag("span", "given", prompt) + _tag("span", "", sample.text)
    calls = f"{sample.network_calls:,} network call{'s' * (sample.network_calls != 1)}"
    facts = [sample.info["decoder"], calls, f"{seconds:.2f} s"]
    facts += [f"{sample.info['attempts']} attempts"] * (sample.info["attempts"] > 1)
    runs = regex.split(r"(--\w+)", call.command)  # or a line might break after a flag's hyphens
    command = (_tag("span", "flag" * (n % 2), run) for n, run in enumerate(runs))
    parts = [
        _tag("h3", "", call.title),
        f'<p class="text">{text}</p>',
        _tag("p", "facts", " · ".join([*facts, _PASSED[sample.info["passed"]]])),
        f'<code class="command">{"".join(command)}</code>',
    ]
    if trajectory and trajectory.blocks:
        picture = f'<div class="steps">{trajectory.svg()}</div>'  # which escapes its own text
        parts += [f"<details open><summary>The steps. Green is final.</summary>{picture}</details>"]
    return f'<div class="card result">{"".join(parts)}</div>'


def _changes(before: str, after: str) -> Iterator[str]:
    old, new = _WORD.findall(before), _WORD.findall(after)
    for change, a, b, c, d in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if change != "equal" and a < b:
            yield _tag("del", "", "".join(old[a:b]))
        if c < d:
            yield _tag("span" if change == "equal" else "ins", "", "".join(new[c:d]))
