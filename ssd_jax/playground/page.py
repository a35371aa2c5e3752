"""The page's fields and buttons."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from ssd_jax.playground import views
from ssd_jax.playground.catalog import Catalog
from ssd_jax.playground.form import DECODERS, JOBS, MOST_CHARACTERS

_MOST_WAITING = 16
_NO_ANSWER = "The server refused this or has stopped. If its queue is full, try again later."
_WELCOME = "Choose a job and press Run. A token turns green when a step leaves it unchanged."


def build(catalog: Catalog, answer: Callable[[dict[str, Any]], Iterator[str]]) -> gr.Blocks:
    """`answer` takes the fields by name, and yields the HTML to show, again and again."""
    with gr.Blocks(title="ssd_jax playground", analytics_enabled=False) as page:
        gr.HTML("<h1>ssd_jax playground</h1>")
        with gr.Row():
            with gr.Column(scale=1, min_width=320):
                fields = _fields(catalog)
                with gr.Row():
                    run = gr.Button("Run", variant="primary", min_width=80)
                    stop = gr.Button("Stop", min_width=80)
                fields |= _settings()
            with gr.Column(scale=2, min_width=320):
                output = gr.HTML(views.note(_WELCOME), elem_id="output")

        for name, field in fields.items():
            field.visible = _is_shown(name, "Write")

        def respond(*values: Any) -> Iterator[str]:
            yield from answer(dict(zip(fields, values, strict=True)))

        # These notes are made in the browser, so that they show even when the queue is full.
        run.click(None, None, output, js=_showing("Waiting in the queue…"))
        running = run.click(respond, list(fields.values()), output, show_progress="hidden")
        running.failure(None, None, output, js=_showing(_NO_ANSWER, "mistake"))
        stop.click(None, None, output, js=_showing("Stopped."), cancels=running)
        _follow_choices(fields, catalog)
    return page.queue(api_open=False, max_size=_MOST_WAITING, default_concurrency_limit=1)


def _showing(text: str, kind: str = "") -> str:
    return f"() => {json.dumps(views.note(text, kind))}"


def _fields(catalog: Catalog) -> dict[str, Any]:
    def text(label: str, value: str, info: str | None = None) -> gr.Textbox:
        return gr.Textbox(value, label=label, info=info, max_length=MOST_CHARACTERS, max_lines=8)

    labels = next(iter(catalog.labels.values()))
    return {
        "model": gr.Dropdown(list(catalog.models), label="Model", filterable=False),
        "job": gr.Radio(list(JOBS), value="Write", label="Job"),
        "prompt": text("Prompt", "The Eagle is"),
        "require": text("Require", "riverside, Italian", "Words or phrases, with commas between"),
        "ban": text("Ban", "pub"),
        "template": text("Text with gaps", "The ___ is near the river.", "Write ___ for each gap"),
        "edit": text("Text to edit", "The Mill is a pub with a high customer rating."),
        "targets": text(
            "Target",
            "food=Japanese length=12",
            "For a Diffusion-LM. It may also be a bracketed tree, tags or a span: span=3 6 PP",
        ),
        "classifier": gr.Dropdown(list(catalog.labels), label="Classifier", filterable=False),
        # An NLI model takes any sentence as its label.
        "label": gr.Dropdown(labels, value=labels[0], label="Label", allow_custom_value=True),
        "amount": gr.Slider(0, 1, 0.5, step=0.05, label="Share of words that may change"),
    }


def _settings() -> dict[str, Any]:
    def number(label: str) -> gr.Textbox:  # an empty gr.Number is sent as 0
        return gr.Textbox(label=label, placeholder="the model's own")

    with gr.Accordion("Settings", open=False):
        return {
            "seed": gr.Number(0, label="Seed"),
            "decoder": gr.Dropdown(list(DECODERS), label="Decoder", filterable=False),
            "max_new_tokens": number("Most new tokens"),
            "steps": number("Steps for each block"),
            "temperature": number("Temperature"),
        }


def _is_shown(name: str, job: str) -> bool:
    return name in ("model", "job", "seed", *JOBS.get(job, ()))


def _follow_choices(fields: dict[str, Any], catalog: Catalog) -> None:
    def show(job: str, model: str) -> list[Any]:
        updates = {name: gr.update(visible=_is_shown(name, job)) for name in fields}
        # Of the bundled models, only one takes targets, and it can't do these other jobs.
        if job == "Targets" and model == "demo" and "demo-diffusion-lm" in catalog.models:
            updates["model"] = gr.update(value="demo-diffusion-lm")
        elif job in ("Steer", "Words", "Edit") and model == "demo-diffusion-lm":
            updates["model"] = gr.update(value="demo" if "demo" in catalog.models else model)
        return list(updates.values())

    def offer(classifier: str) -> Any:
        labels = catalog.labels[classifier]
        return gr.update(choices=labels, value=labels[0])

    job, classifier = fields["job"], fields["classifier"]
    job.change(show, [job, fields["model"]], list(fields.values()), show_progress="hidden")
    classifier.change(offer, classifier, fields["label"], show_progress="hidden")
