"""The playground's server, and its page in headless Chromium.

To keep the screenshots, give pytest --basetemp.
"""

import contextlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
import types
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import pytest
from helpers import (
    DIFFUSION_LM,
    ONE_LAYER,
    TESTS,
    finish,
    free_port,
    random_model,
    random_word_model,
    read_rows,
    start_python,
    tiny_config,
)
from safetensors.numpy import load_file, save_file

import ssd_jax
from ssd_jax import playground, sample
from ssd_jax.playground.work import Work

pytestmark = pytest.mark.playground

QUIET = "quic", "gpu", "background-networking", "component-update", "sync"
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def served(tmp_path_factory, shallow_classifier):
    """A page with two tiny models, in a folder whose files Gradio is allowed to serve."""
    pytest.importorskip("gradio")
    folder = tmp_path_factory.mktemp("served")
    # An edit changes a word only if its model hardly minds, and its classifier minds a lot.
    model = random_model(tiny_config(ONE_LAYER))
    model.with_params({k: x / 4 for k, x in model.params.items()}).save(ssd := folder / "my model")
    weights = shutil.copytree(shallow_classifier, folder / "classifier") / "model.safetensors"
    save_file(
        {k: x * (20 if "out_proj" in k else 1) for k, x in load_file(weights).items()}, weights
    )
    random_word_model(tiny_config(DIFFUSION_LM, ONE_LAYER)).save(latent := folder / "latent")
    (folder / "secret.txt").write_text("secret")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_ALLOWED_PATHS", str(folder))
        page = playground.launch([ssd, latent], weights.parent, port=free_port())
    with contextlib.closing(page):
        yield types.SimpleNamespace(url=page.url, folder=folder, ssd=str(ssd), latent=str(latent))


@pytest.fixture(scope="module")
def browser(served):
    api = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=[f"--disable-{x}" for x in QUIET])


@pytest.fixture(scope="module")
def tab(browser, served):
    """One tab serves all the tests, since loading it is slow. It may ask no other server."""
    tab, outside, errors = browser.new_page(viewport=LAPTOP), [], []
    tab.set_default_timeout(240_000)
    tab.route(lambda url: not url.startswith(served.url), lambda x: [outside.append(x), x.abort()])
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(served.url)
    yield tab
    assert not outside and not errors


def choose(tab, label, option):
    tab.get_by_label(label, exact=True).click()
    tab.get_by_role("option", name=option, exact=True).click()


def start(tab, job, model, **fields):
    tab.get_by_role("radio", name=job).check()
    choose(tab, "Model", model)
    for label, text in fields.items():
        tab.get_by_role("textbox", name=re.compile(f"^{label}")).fill(text)
    tab.evaluate("document.querySelectorAll('.result, .mistake').forEach(x => x.dataset.old = '')")
    tab.get_by_role("button", name="Run").click()


def run(tab, job, model, **fields):
    """Returns the texts of the results, once each one's command has repeated it."""
    start(tab, job, model, **fields)
    tab.wait_for_selector(":is(.result, .mistake):not([data-old])")
    assert not tab.locator(".mistake").all_inner_texts()
    return [checked(card) for card in tab.locator(".result").all()]


def checked(card):
    text = card.locator(".text").evaluate(
        "x => [...x.children].filter(y => y.tagName != 'DEL').map(y => y.textContent).join('')"
    )
    words = shlex.split(card.locator(".command").inner_text())
    assert words[:3] == ["python", "-m", "ssd_jax.sample"]
    sample.main([*words[3:], "--output=row.jsonl", "--overwrite"])
    (row,) = read_rows(Path("row.jsonl"))
    passed = {True: "passed", False: "did not pass", None: "not checked"}[row["info"]["passed"]]
    facts = rf"{row['info']['decoder']} · {row['network_calls']} network calls? · \d+\.\d\d s"
    assert text == row["prompt"] + row["text"]
    assert re.fullmatch(
        rf"{facts}( · \d+ attempts)? · {passed}", card.locator(".facts").inner_text()
    )
    return text


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def held(monkeypatch):
    """Holds the next job at its start until it is told to stop. The events tell of each."""
    began, stopped, check = threading.Event(), threading.Event(), Work.check

    def hold(work):
        if not began.is_set():
            began.set()
            deadline = time.monotonic() + 120
            while not work.is_stopped and time.monotonic() < deadline:
                time.sleep(0.02)
            if work.is_stopped:
                stopped.set()
        check(work)

    monkeypatch.setattr(Work, "check", hold)
    return began, stopped


def test_writing_shows_the_steps_and_then_the_text(tab, served):
    tab.wait_for_selector("#output .note")
    tab.evaluate("""() => {
        window.places = new Set();
        const read = () => places.add(document.querySelector('.place')?.innerText);
        const changes = {subtree: true, childList: true, characterData: true};
        new MutationObserver(read).observe(document.querySelector('#output'), changes);
    }""")
    (text,) = run(tab, "Write", served.ssd, Prompt="a b")
    assert re.fullmatch(r"a b(\s[a-q])+", text) and tab.locator(".steps svg").is_visible()
    places = tab.evaluate("[...places].filter(Boolean)")
    assert len(places) > 1 and all(re.fullmatch(r"block \d, step \d", x) for x in places)


def test_steered_text_is_beside_the_unsteered_on_a_laptop_and_above_it_on_a_phone(tab, served):
    _, unsteered = run(tab, "Steer", served.ssd, Prompt="a b")
    assert unsteered == ssd_jax.load(served.ssd).generate("a b")[0].whole
    assert "--label negative" in tab.locator(".command").first.inner_text()
    for size, same in ((PHONE, "x"), (LAPTOP, "y")):
        tab.set_viewport_size(size)
        tab.screenshot(path=f"{size['width']}.png", full_page=True)
        first, second = (card.bounding_box() for card in tab.locator(".result").all())
        assert first[same] == second[same] and second["x"] + second["width"] <= size["width"]
        assert tab.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_words_are_required_and_banned(tab, served):
    (text,) = run(tab, "Words", served.ssd, Prompt="", Require="c d, q", Ban="a")
    assert "c d" in text and "q" in text.split() and "a" not in text.split()


def test_a_template_is_filled(tab, served):
    (text,) = run(tab, "Template", served.ssd, Text="a ___ c")
    assert re.fullmatch("a .+ c", text)


def test_an_edit_has_its_changes_marked(tab, served):
    (text,) = run(tab, "Edit", served.ssd, **{"Text to edit": (given := "g h i j k l")})
    assert text != given and tab.locator("#output :is(ins, del)").count()
    assert "".join(tab.locator(".text > :not(ins)").all_text_contents()) == given


def test_a_diffusion_lm_meets_its_target(tab, served):
    (text,) = run(tab, "Targets", served.latent, Target="a ___ c length=5")
    assert re.fullmatch(r"a \w \w \w c", text)


def test_users_text_stays_text_in_a_result_and_in_a_message(tab, served):
    markup = "-<img/src=x/onerror=alert(1)>${7*7}{{value}}`'\"**b**"
    (text,) = run(tab, "Write", served.ssd, Prompt=markup)
    assert text.startswith(markup) and not tab.locator("#output img").count()
    start(tab, "Targets", served.latent, Target="length=<b>${7*7}</b>")
    message = tab.locator(".mistake").inner_text()
    assert "must be a whole number" in message and "<b>${7*7}</b>" in message


def test_stop_ends_the_work_and_the_page_goes_on(tab, served, held):
    began, stopped = held
    start(tab, "Write", served.ssd, Prompt="a b")
    tab.wait_for_selector(".working")
    tab.get_by_role("button", name="Stop").click()
    assert began.is_set() and stopped.wait(60)
    tab.get_by_text("Stopped.").wait_for()
    assert run(tab, "Write", served.ssd)[0].startswith("a b")


def ask(url, body=None):
    """Returns the status and the text of the answer."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def join(served, session, **changes):
    """Presses Run with the page's first values, but for the fields with these labels."""
    config = json.loads(ask(f"{served.url}config")[1])
    fields = {each["id"]: each["props"] for each in config["components"]}
    (job,) = (each for each in config["dependencies"] if each["api_name"] == "respond")
    data = [changes.get(fields[n]["label"], fields[n].get("value")) for n in job["inputs"]]
    body = {"data": data, "fn_index": job["id"], "session_hash": session}
    return ask(f"{served.url}gradio_api/queue/join", body)


def outcome(served, session):
    return ask(f"{served.url}gradio_api/queue/data?session_hash={session}")[1]


def test_requests_wait_in_a_queue_of_limited_size(tab, served, held):
    began, stopped = held
    event = json.loads(join(served, "first", Prompt="a")[1])["event_id"]
    assert began.wait(60)
    with tab.expect_response("**/queue/join*"):
        tab.get_by_role("button", name="Run").click()
    tab.get_by_text("Waiting in the queue").wait_for()
    with tab.expect_response("**/cancel"):  # which gives up its place
        tab.get_by_role("button", name="Stop").click()
    assert [join(served, "others", Seed=-1)[0] for _ in range(17)] == [200] * 16 + [503]
    tab.get_by_role("button", name="Run").click()
    assert "queue is full" in tab.locator(".mistake").inner_text()
    cancel = {"session_hash": "first", "fn_index": 1, "event_id": event}
    assert ask(f"{served.url}gradio_api/cancel", cancel)[0] == 200 and stopped.wait(60)
    assert outcome(served, "others").count('"process_completed"') == 16


def test_a_request_can_name_no_other_model_or_classifier(served):
    join(served, "model", Model="demo")
    assert "not in the list of choices" in outcome(served, "model")
    join(served, "classifier", Job="Steer", Classifier=str(TESTS / "reference/classifier"))
    assert "not in the list of choices" in outcome(served, "classifier")


def test_no_file_can_be_read_or_uploaded(served):
    secret = served.folder / "secret.txt"
    for path in (f"gradio_api/file={secret}", f"gradio_api/file/{secret}", "config?deep_link=a"):
        assert ask(served.url + path)[0] == 404
    for path in ("upload", "component_server", "vibe-code", "run/respond", "call/respond"):
        assert ask(f"{served.url}gradio_api/{path}", {})[0] == 404
    for path in ("static", "assets", "svelte"):
        assert ask(f"{served.url}{path}/{'..%2F' * 20}{secret}")[0] in (403, 404)
    file = {"path": str(secret), "meta": {"_type": "gradio.FileData"}}
    assert join(served, "file", Prompt=file)[0] == 400


def test_a_request_has_a_limit_of_size(served):
    assert join(served, "large", Prompt="a" * 100_000)[0] == 413
    assert ask(f"{served.url}gradio_api/queue/join", b"[" * 50_000)[0] == 400
    join(served, "long", Prompt="a" * 2001)
    assert "may have 2,000 characters" in outcome(served, "long")


def test_the_environment_cant_make_it_public_or_send_analytics(served, monkeypatch):
    import gradio

    called = []
    monkeypatch.setattr(gradio.networking, "setup_tunnel", lambda **_: called.append("tunnel"))
    for name in ("version_check", "initiated_analytics", "launched_analytics"):
        monkeypatch.setattr(gradio.analytics, name, lambda *_, name=name: called.append(name))
    monkeypatch.setenv("GRADIO_SHARE", "true")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "True")
    monkeypatch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
    with contextlib.closing(playground.launch(served.ssd, port=(port := free_port()))) as page:
        assert page.url == f"http://127.0.0.1:{port}/" and not called
    socket.create_server(("127.0.0.1", port)).close()  # it is free again


def test_a_port_that_is_taken_gets_a_message(served):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = "Can't listen on 127.0.0.1:.*another port"
        with pytest.raises(ssd_jax.InputError, match=message):
            playground.launch(served.ssd, port=taken.getsockname()[1])


def test_it_starts_from_a_wheel_outside_the_checkout(tmp_path):
    pytest.importorskip("gradio")
    for name in ("ssd_jax", "configs"):
        shutil.copytree(TESTS.parent / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(TESTS.parent / name, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "./source"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert (site / "ssd_jax/playground/__main__.py").exists()
    command = "-m", "ssd_jax.playground", "--port", (port := free_port())
    process = start_python(*command, cwd=tmp_path, PYTHONPATH=str(site))
    try:
        url = f"http://127.0.0.1:{port}/"
        assert url in process.stdout.readline(), finish(process).stderr
        assert "demo-diffusion-lm" in ask(url)[1]
    finally:
        process.kill()
        finish(process)
