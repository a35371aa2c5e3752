"""The commands that prepare prompts, score samples and sweep settings."""

import json
import shutil
import sys

import numpy as np
import pytest
from helpers import REFERENCE, read_rows, run_config

import ssd_jax
from ssd_jax import evaluate, prepare, sample, sweep
from ssd_jax.config.sections import check_config
from ssd_jax.data import split
from ssd_jax.data.sources import read_documents
from ssd_jax.utils.locks import locked

pytestmark = pytest.mark.usefixtures("shared_shapes")
CLASSIFIER = REFERENCE / "classifier"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def results(path, *flags, judge="none"):
    output = path.with_name("scores.json")
    evaluate.main(
        [f"--samples={path}", f"--judge={judge}", f"--output={output}", "--overwrite", *flags]
    )
    found = json.loads(output.read_text(), parse_constant=pytest.fail)["results"]
    return found.pop(str(path)), found.get("human")


def test_our_files_and_the_authors_give_the_same_scores(tmp_path, tiny_judge):
    groups = [(p, [f" a {p} c", f" d e {p} f g"], f" h {p} i") for p in "abcdefghijkl"]
    ours = [{"prompt": p, "text": x, "gold": gold} for p, texts, gold in groups for x in texts]
    theirs = [{"context_string": p, "string": x, "gold_string": gold} for p, x, gold in groups]
    found, human = results(write_rows(tmp_path / "ours.jsonl", ours), judge=tiny_judge)
    assert (found, human) == results(
        write_rows(tmp_path / "theirs.jsonl", theirs), judge=tiny_judge
    )
    assert (found["counts"]["samples"], human["counts"]["samples"]) == (24, 12)
    assert human["scores"]["length"]["value"] == 3 and "low" in found["scores"]["dist_1"]


def test_samples_that_equal_their_gold_are_at_no_distance_in_any_resampling(tmp_path, tiny_judge):
    rows = [{"prompt": p, "text": f" {p} b c d", "gold": f" {p} b c d"} for p in "abcdefghijkl"]
    scores = results(write_rows(tmp_path / "a.jsonl", rows), judge=tiny_judge)[0]["scores"]
    assert scores["log_perplexity_distance"] == {"value": 0, "low": 0, "high": 0}
    assert scores["perplexity"]["low"] < scores["perplexity"]["high"]


def test_plain_text_is_scored_and_what_is_lacking_is_explained(tmp_path, tiny_judge, capsys):
    path = tmp_path / "a|[red].txt"
    path.write_bytes(b"\xef\xbb\xbfa b c\r\n\r\na b d\r\n")
    found, _ = results(path, judge=tiny_judge)
    assert found == ssd_jax.Evaluator(judge=tiny_judge).score(["a b c", "", "a b d"])
    printed = capsys.readouterr().out
    for part in (
        r"a\|\[red\].txt",
        "| Perplexity",
        "| Dist-2",
        "No BLEU or chrF or ROUGE-L: the samples have",
    ):
        assert part in printed


def test_samples_that_are_all_empty_give_no_nan(tmp_path, tiny_judge):
    rows = [{"text": " ", "prompt": "a", "gold": " b"}] * 3
    found, _ = results(write_rows(tmp_path / "a.jsonl", rows), judge=tiny_judge)
    assert found["counts"]["empty"] == 3
    assert {"perplexity", "log_perplexity_distance", "zipf", "dist_1"} <= set(found["not_computed"])


def test_without_the_extra_the_other_metrics_are_still_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge_score.rouge_scorer", None)
    found = ssd_jax.Evaluator(judge=None).score(["a b"], gold=["a b"])
    assert "`eval` extra" in found["not_computed"]["rouge_l"] and "bleu" in found["scores"]


def test_accuracy_is_by_each_rows_label_and_an_empty_sample_misses(tmp_path):
    classifier, texts = ssd_jax.Classifier(CLASSIFIER), [" good", " bad", " fine", ""]
    best = classifier.logits(["It is" + text for text in texts]).argmax(axis=1).tolist()
    wanted = [best[0], classifier.labels[best[1]].upper(), (best[2] + 1) % 3, best[3]]
    rows = [{"prompt": "It is", "text": x, "aim": y} for x, y in zip(texts, wanted, strict=True)]
    flags = f"--classifier={CLASSIFIER}", "--label_column=aim"
    assert (
        results(write_rows(tmp_path / "a.jsonl", rows), *flags)[0]["scores"]["accuracy"]["value"]
        == 50
    )
    by_length = ssd_jax.Evaluator(judge=None, classifier=lambda texts: list(map(len, texts)))
    assert by_length.score(["ab", "c", "de", "fg"], label=2)["scores"]["accuracy"]["value"] == 75


@pytest.mark.parametrize(
    "rows, flags, cause",
    [
        ([{"text": "a", "ref": "b"}], ["--gold_column=refs"], "no column 'refs'. It has: 'ref'"),
        ([{"text": "a", "gold": "b"}, {"text": "c"}], [], "line 2 has no column 'gold'"),
        ([{"text": "a", "gold": None}], [], "line 1: gold must be a string"),
        ([{"string": []}], [], "line 1: 'string' must be a string"),
        ([{"output": "a"}], [], "no column 'text' or 'string'. It has: 'output'"),
        ([{"text": "a"}], ["--label=x"], "--classifier goes with"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, rows, flags, cause):
    with pytest.raises(ssd_jax.InputError, match=cause):
        results(write_rows(tmp_path / "a.jsonl", rows), *flags)


def test_a_table_that_lost_its_leading_spaces_is_reported(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,text\nThe food,was cold\n")
    results(tmp_path / "a.csv")
    assert "1 of 1 continuations join their prompt" in caplog.text


def test_an_empty_sample_is_never_dropped(tmp_path):
    (tmp_path / "a.txt").write_text("a\n \nb\n\n\n")
    found, human = results(tmp_path / "a.txt", f"--human={tmp_path}/a.txt")
    assert (found["counts"], human["counts"]) == (
        {"samples": 3, "empty": 1},
        {"samples": 2, "empty": 0},
    )
    (tmp_path / "a.csv").write_text('text\n""\na\n')
    with pytest.raises(ssd_jax.InputError, match="has empty samples"):
        results(tmp_path / "a.csv")


def test_a_line_of_the_end_token_parts_samples_of_several_lines(tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb\n<|endoftext|>\nc\n")
    assert results(tmp_path / "a.txt")[0]["counts"] == {"samples": 2, "empty": 0}
    (tmp_path / "a.txt").write_text("<|endoftext|>\na\n" + "<|endoftext|>\n" * 2)
    assert results(tmp_path / "a.txt")[0]["counts"] == {"samples": 2, "empty": 1}
    (tmp_path / "a.txt").write_text("a<|endoftext|>\nb\n<|endoftext|>\nc<|endoftext|>\n")
    with pytest.raises(ssd_jax.InputError, match="line 1 .* may be an empty sample"):
        results(tmp_path / "a.txt")


def test_json_lines_under_another_name_are_neither_written_nor_read_as_text(tmp_path):
    path = write_rows(tmp_path / "a.txt", [{"text": "a"}])
    for command in (
        lambda: results(path),
        lambda: sample.main([f"--output={tmp_path}/b.txt"]),
        lambda: prepare.main(["prompts", "--model=demo", f"--output={tmp_path}/b"]),
    ):
        with pytest.raises(ssd_jax.InputError, match=r"(ends|name) in \.jsonl"):
            command()


def test_a_file_is_at_no_distance_from_itself_as_human_text(tmp_path, tiny_judge):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": f"{p} a", "text": " b c"} for p in "defg"])
    found, _ = results(path, f"--human={path}", judge=tiny_judge)
    assert found["scores"]["log_perplexity_distance"]["value"] == 0


@pytest.mark.parametrize("kind", [iter, np.array])
def test_texts_may_come_in_any_iterable(kind):
    evaluator = ssd_jax.Evaluator(judge=None, training_set=kind(["a b", "c"]))
    assert evaluator.score(["a b", "d"])["scores"]["copied"]["value"] == 50


def test_prompts_are_cut_from_the_runs_held_out_text(finished_run, tmp_path):
    flags = ["prompts", f"--model={finished_run}", f"--output={tmp_path}/p.jsonl"]
    with pytest.raises(ssd_jax.InputError, match="None of the 10 documents has more than 50"):
        prepare.main(flags)
    prepare.main([*flags, "--prompt_tokens=3", "--gold_tokens=4", "--num_prompts=7"])
    data, model = check_config(run_config()).data, ssd_jax.load(finished_run)
    bound = split.held_out_bound(read_documents(data), data.validation_fraction)
    held_out = {each for each in read_documents(data) if split.digest(each) <= bound}
    rows = read_rows(tmp_path / "p.jsonl")
    assert len(rows) == 7
    for row in rows:
        whole = row["prompt"] + row["gold"]
        assert any(document.startswith(whole) for document in held_out)
        assert (len(model.encode(row["prompt"])), len(model.encode(whole))) == (1 + 3, 1 + 7)


def test_a_prompt_is_never_cut_inside_a_character(tmp_path):
    (tmp_path / "a.txt").write_text("🙂🙂🙂 and more", encoding="utf-8")
    flags = [f"--data={tmp_path}/a.txt", f"--output={tmp_path}/p.jsonl", "--prompt_tokens=3"]
    prepare.main(["prompts", "--model=demo", *flags])
    assert read_rows(tmp_path / "p.jsonl") == [{"prompt": "🙂", "gold": "🙂🙂 and more"}]


def test_a_sweep_scores_what_sampling_gives_and_resumes(finished_run, tiny_judge, tmp_path):
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": "A shy", "gold": " fox ran off"}])
    folder = tmp_path / "sweep"
    flags = [f"--output={folder}", f"--prompts={prompts}", f"--judge={tiny_judge}", "--top_p=1"]
    flags += ["--model", str(finished_run), str(tiny_judge), "--steps", "2", "3"]
    sweep.main(flags)
    found = json.loads((folder / "scores.json").read_text())["results"]
    names = [f"{finished_run} steps=2", f"{finished_run} steps=3", str(tiny_judge)]
    assert list(found) == ["human", *names]
    ran = [(found[name]["decoder"], found[name]["attempts"]) for name in names]
    assert ran == [("diffusion", 1), ("diffusion", 1), ("next_token", 1)]
    samples = ssd_jax.load(finished_run).generate("A shy", num_samples=5, steps=3, top_p=1)
    expected = ssd_jax.Evaluator(judge=tiny_judge).score(samples, gold=[" fox ran off"] * 5)
    assert found[names[1]]["scores"].pop("seconds")["value"] > 0
    assert found[names[1]]["scores"] == expected["scores"]
    assert [x.network_calls for x in samples] == [4 if len(x.tokens) < 4 else 8 for x in samples]
    assert results(folder / "points/2.jsonl", judge=tiny_judge)[0] == expected
    assert (folder / "quality_cost.png").read_bytes().startswith(b"\x89PNG")

    table = (folder / "table.md").read_text()
    sweep.main(flags)
    assert (folder / "table.md").read_text() == table  # timings too, so nothing ran again
    assert "| Decoder" in table and "The judge is" in table
    with locked(folder / "sweep.json"), pytest.raises(ssd_jax.InputError, match="Another process"):
        sweep.main(flags)
    shutil.copy(folder / "points/2.jsonl", folder / "points/1.jsonl")
    with pytest.raises(ssd_jax.InputError, match="1.jsonl is damaged: it is not what this sweep"):
        sweep.main(flags)
    with pytest.raises(ssd_jax.InputError, match="differs in seed"):
        sweep.main([*flags, "--seed=1"])
    write_rows(prompts, [{"prompt": "A"}])
    with pytest.raises(ssd_jax.InputError, match="differs in the prompts or weights"):
        sweep.main(flags)


def test_a_sweep_of_guidance_plots_control_and_checks_every_point_first(
    toy_run, shallow_classifier, tmp_path
):
    flags = [f"--model={toy_run}", f"--output={tmp_path}/s", "--judge=none", "--num_samples=4"]
    flags += [
        f"--classifier={shallow_classifier}",
        "--label=positive",
        "--guidance_strength",
        "0",
        "9",
    ]
    with pytest.raises(ssd_jax.InputError, match="top_p"):
        sweep.main([*flags, "--top_p", "0.5", "2"])
    assert not (tmp_path / "s").exists()
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("no sample says this")
    sweep.main([*flags, f"--training_set={corpus}"])
    plain, guided = ([x["text"] for x in read_rows(tmp_path / f"s/points/{n}.jsonl")] for n in "12")
    assert plain != guided
    assert (tmp_path / "s/control_fluency.png").exists()

    corpus.write_text("\n".join(plain))  # kept samples are scored again
    sweep.main([*flags, f"--training_set={corpus}"])
    found = json.loads((tmp_path / "s/scores.json").read_text())["results"]
    assert found["guidance_strength=0"]["scores"]["copied"]["value"] == 100
