import io
import sys
from xml.etree import ElementTree

import jax
import pytest
from helpers import ONE_LAYER, random_model, tiny_config

import ssd_jax
from ssd_jax import sample
from ssd_jax.cli.watch import Screen
from ssd_jax.protocols import Frame

pytestmark = pytest.mark.usefixtures("shared_shapes")
MARKUP = ["<script>", "[red]", "&amp;", "\x1b[2J", "$x$", "\uffff"]


@pytest.fixture(scope="module")
def model():
    return random_model(
        tiny_config(ONE_LAYER, sample={"steps": 12, "early_exit": 0.2}, data={"pack": True})
    )


@pytest.mark.parametrize("best_of", [1, 2])
def test_a_trajectory_has_every_step_and_ends_in_the_sample(model, best_of):
    settings = {"num_samples": 2, "best_of": best_of, "stop_at_end": False, "top_p": 0.3}
    plain = model.generate(["a b", ""], **settings)
    recorded = model.generate(["a b", ""], trajectory=True, **settings)
    for expected, found in zip(plain, recorded, strict=True):
        blocks = found.trajectory.blocks
        assert expected.trajectory is None and expected.tokens == blocks[0][-1] + blocks[1][-1]
        assert best_of > 1 or sum(1 + len(steps) for steps in blocks) == expected.network_calls
    assert any(each.trajectory.blocks[0][0] != each.tokens[:4] for each in recorded)


def test_the_picture_shows_text_as_text():
    trajectory = ssd_jax.Trajectory([[[0, 1, 2], [3, 4, 2]], [[5]]], dict(enumerate(MARKUP)))
    picture = ElementTree.fromstring(trajectory._repr_svg_())
    assert {each.tag.split("}")[1] for each in picture} == {"rect", "text"}
    assert [each.text for each in picture if each.text] == [
        *("step 1", "<script>", "[red]", "&amp;"),
        *("step 2", "\\x1b[2J", "$x$", "&amp;"),
        *("step 1", "\\uffff"),
    ]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    def attach():  # inside the test, since pytest swaps the streams as that starts
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    return attach


def test_the_terminal_shows_text_as_text(model, terminal):
    shown, screen = terminal(), Screen(model.tokenizer, lambda prompt: "".join(MARKUP))
    screen(Frame(0, 0, 0, 0, [3, 4]))
    screen.clear()
    assert "<script>[red]&amp;\\x1b[2J$x$\\uffff" in shown.getvalue()


def test_watching_draws_each_step_and_changes_no_sample(finished_run, terminal, capsys):
    flags = [f"--model={finished_run}", "--num_samples=2", "--stop_at_end=false"]
    sample.main(flags)
    expected = capsys.readouterr().out
    with pytest.raises(ssd_jax.InputError, match="not a terminal"):
        sample.main([*flags, "--watch"])
    shown = terminal()
    sample.main([*flags, "--watch"])
    assert capsys.readouterr().out == expected
    assert all(f"block {b}, step {s}" in shown.getvalue() for b in (1, 2) for s in (1, 2, 3))


@pytest.mark.exact_shapes
def test_interactive_compiles_once_and_outlives_a_bad_prompt(finished_run, monkeypatch, capsys):
    compiles, at_each_prompt = [], []

    class Typed(io.StringIO):
        def readline(self):
            at_each_prompt.append(len(compiles))
            return super().readline()

    def listen(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    monkeypatch.setattr(sys, "stdin", Typed("A shy\n\ud800\nAt dusk, a fox found\n\nA shy\n"))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        sample.main([f"--model={finished_run}", "--interactive", "--steps=5"])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    output = capsys.readouterr()
    lines = output.out.splitlines()
    assert len(lines) == 4 and lines[0] != lines[3] and lines[1].startswith("At dusk, a fox found")
    assert "isn't Unicode" in output.err
    assert at_each_prompt[0] < at_each_prompt[1] == at_each_prompt[-1]
