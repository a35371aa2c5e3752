"""lm-evaluation-harness gets the same results from our models as from its own `hf` model."""

import json
import sys

import hub_models
import numpy as np
import pytest
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    MASKED,
    NO_HEAD,
    ONE_LAYER,
    random_model,
    random_word_model,
    tiny_config,
)

import ssd_jax
from ssd_jax.cli import evaluate

harness = pytest.mark.harness
QUESTIONS = [
    ("The capital of France is", ["Paris", "a big dog", "Rome"]),
    ("She poured the milk into a ", ["glass", "cloud"]),
    ("", ["The sun rises.", "Rises sun the."]),
    ("Question: Is ice cold?\nAnswer:\n", ["Yes", "Naïve café"]),
    ("The President of the United", ["States", "Nations"]),
]
STORIES = ["Once upon a time, there was", "Q: What is a cat?\nA:", "1, 2, 3, 4", "He said that "]


def write_tasks(folder, questions=QUESTIONS, stories=STORIES):
    def task(name, rows, **fields):
        (data := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        own = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(own | fields))  # JSON is YAML

    choices = [{"question": x, "choices": y, "label": 0} for x, y in questions]
    task(
        "choose",
        choices,
        output_type="multiple_choice",
        doc_to_text="question",
        doc_to_choice="choices",
        doc_to_target="label",
        metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
    )
    task(
        "write",
        [{"story": each, "answer": " a"} for each in stories],
        output_type="generate_until",
        doc_to_text="story",
        doc_to_target="answer",
        generation_kwargs={"until": ["\n\n", "the", ", 7"], "max_gen_toks": 12},
        metric_list=[{"metric": "exact_match"}],
    )
    task(
        "read",
        [{"story": each} for each in stories],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="story",
        metric_list=[{"metric": "bits_per_byte"}],
    )
    return folder


@pytest.fixture
def lm_eval(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # or each load reports itself to the Hub
    return pytest.importorskip("lm_eval")


def their_model(name):
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(name), device="cpu", dtype="float32")


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def assert_same_scores(ours, theirs):
    assert [x for _, x in ours] == [x for _, x in theirs]
    np.testing.assert_allclose([x for x, _ in ours], [x for x, _ in theirs], atol=2e-3)


@harness
def test_distilgpt2_gets_the_results_of_the_hf_model_item_by_item(lm_eval, tmp_path):
    from lm_eval.tasks import TaskManager

    name = "distilbert/distilgpt2"
    manager = TaskManager(include_path=str(write_tasks(tmp_path)), include_defaults=False)
    ours, theirs = (
        lm_eval.simple_evaluate(each, tasks=["choose", "write", "read"], task_manager=manager)
        for each in (ssd_jax.load(name).for_harness(), their_model(name))
    )

    def answers(results, task):
        return [x for item in results["samples"][task] for (x,) in item["resps"]]

    assert_same_scores(scores := answers(ours, "choose"), answers(theirs, "choose"))
    assert len(scores) == 11 and {is_greedy for _, is_greedy in scores} == {True, False}
    assert answers(ours, "write") == answers(theirs, "write")
    np.testing.assert_allclose(answers(ours, "read"), answers(theirs, "read"), atol=2e-3)
    for task, metrics in theirs["results"].items():
        assert ours["results"][task] == pytest.approx(metrics, abs=1e-4)
    assert ours["config"]["scored_by"] == "next-token prediction"


@harness
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_long_texts_are_cut_and_rolled_as_by_the_hf_model(lm_eval, tmp_path, kind):
    folder = hub_models.write_llama(tmp_path, kind, window=16)
    ours, theirs = ssd_jax.load(folder).for_harness(), their_model(folder)
    long = "the food was cold, the food was late. " * 3
    pairs = requests(
        (long, "x"), ("", "the food"), ("the fo", "od was cold, x"), (long.strip(), " the")
    )
    assert_same_scores(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))
    documents = requests((long,), ("the",))
    rolled = [each.loglikelihood_rolling(documents) for each in (ours, theirs)]
    np.testing.assert_allclose(*rolled, rtol=1e-4)
    if kind == "byte-level":  # with the other, BOS opens our window and not theirs
        prompts = requests(*((x, {"until": ["e"], "max_gen_toks": 5}) for x in (long, "the")))
        assert ours.generate_until(prompts) == theirs.generate_until(prompts)
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
        for own in ((chat[:1], True), (chat, False)):
            assert ours.apply_chat_template(*own) == theirs.apply_chat_template(*own)


@harness
def test_the_command_reports_an_ssd_lm_by_its_head(lm_eval, tmp_path, capsys):
    (model := random_model(tiny_config(ONE_LAYER))).save(tmp_path / "model")
    (tmp_path / "tasks").mkdir()
    folder = write_tasks(tmp_path / "tasks", [("a b", ["c", "d e"])] * 2, ["a", "b c"])
    flags = f"--model {tmp_path}/model --include_path {folder} --output {tmp_path}/s.json"
    evaluate.main([*flags.split(), "--tasks=choose,write", "--log_samples"])
    printed, results = capsys.readouterr().out, json.loads((tmp_path / "s.json").read_text())
    assert "|choose" in printed and "by the next-token head.\nDecoder: diffusion." in printed
    scores = [score for ((score, _),) in results["samples"]["choose"][0]["resps"]]
    np.testing.assert_allclose(scores, model.log_prob([" c", " d e"], "a b"), atol=1e-4)
    assert results["results"]["choose"]["acc,none"] == float(scores[0] > scores[1])


@harness
def test_a_bound_scores_a_model_with_no_head(lm_eval):
    model = random_word_model(tiny_config(ONE_LAYER, DIFFUSION_LM))
    ours = model.for_harness(draws=8)
    ((score, _),) = ours.loglikelihood(requests(("a b", " c d")))
    assert score == pytest.approx(model.log_prob_bound(" c d", "a b", draws=8)[0])
    assert ours.get_model_info()["scored_by"] == "the variational bound"


@harness
def test_a_masked_model_s_one_token_continuations_sum_to_one(lm_eval):
    """One token's bound is exact, if nothing is said of what follows it."""
    model = random_model(tiny_config(ONE_LAYER, MASKED, data={"pack": True}))
    ours, context = model.for_harness(draws=2), model.encode("a b")
    pairs = [(("a b", model.tokenizer.piece(n)), context, [n]) for n in range(model.vocab_size)]
    scores, greedy = zip(*ours._loglikelihood_tokens(pairs), strict=True)
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-4)
    best = model.generate("a b", temperature=0.0, max_new_tokens=1)[0].tokens
    assert np.flatnonzero(greedy).tolist() == best


@harness
def test_what_can_not_be_done_says_why(lm_eval):
    ours = random_model(tiny_config(ONE_LAYER, NO_HEAD)).for_harness()
    with pytest.raises(ssd_jax.InputError, match="can't score.*head"):
        ours.loglikelihood(requests(("a", " b")))
    with pytest.raises(ssd_jax.InputError, match="generation_kwargs.*no setting top_k"):
        ours.generate_until(requests(("a", {"top_k": 5})))
    with pytest.raises(ssd_jax.InputError, match="can score from 1 to 20"):
        ours.loglikelihood(requests(("a", " b" * 21)))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--tasks a", "needs one --model"),
        ("--tasks a --model demo --data a.txt", "--tasks takes no --data"),
        ("--model demo --data a.txt --limit 3", "--limit goes with --tasks"),
        ("--tasks a --model demo --include_path absent", "is a folder"),
        ("--tasks a --model demo --log_samples", "needs an --output"),
        ("--tasks a --model demo --limit 0", "above 0"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ssd_jax.InputError, match=message):
        evaluate.main(flags.split())


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.api.model", None)
    monkeypatch.delitem(sys.modules, "ssd_jax.evaluation.harness", raising=False)
    with pytest.raises(ssd_jax.InputError, match=r"ssd_jax\[harness\]"):
        random_model(tiny_config(ONE_LAYER, AUTOREGRESSIVE)).for_harness()
