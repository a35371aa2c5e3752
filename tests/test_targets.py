"""Reading targets, and scoring samples against them."""

import json

import pytest
from helpers import PAPER_DATA, needs_paper_data, needs_spacy

import ssd_jax
from ssd_jax import InputError, evaluate
from ssd_jax.data.target_files import from_arguments, read_targets
from ssd_jax.data.targets import parse_target
from ssd_jax.data.trees import parse_tree
from ssd_jax.evaluation import control, evaluator

WRAPPED = {"words_": ["START", "a", "pub", "\n", "END"]}
TAGGED = WRAPPED | {"pos": ["START", "DET", "NOUN", "ADP", "END"]}
STORY = {"obs1": "He ran.", "obs2": "He fell.", "gold_labels": ["It rained."]}


def read(tmp_path, content, controls=(), name="targets.jsonl"):
    text = content if isinstance(content, str) else json.dumps(content)
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    return read_targets(tmp_path / name, controls)


@pytest.mark.parametrize(
    ("content", "field", "expected"),
    [
        (["price", ":", "£", "20", "-", "25"], "attributes", {"price": "£ 20 - 25"}),
        (
            "food=Fast food, near = Bar, One",
            "attributes",
            {"food": "Fast food", "near": "Bar, One"},
        ),
        (TAGGED, "tags", ["DET", "NOUN"]),
        ("pos=START DET NOUN END", "tags", ["DET", "NOUN"]),
        ("left=The fox right=runs length=5", "pieces", ["The fox", "runs"]),
        (TAGGED, "sentence", ["a", "pub"]),
        (WRAPPED | {"spans": [[0, 2, "S::NP"]]}, "spans", [(0, 1, "S"), (0, 1, "NP")]),
        ("span=3 5 PP", "spans", [(3, 5, "PP")]),
        ("\n 12 \n", "length", 12),
        ("(S (NP * *)\n  (VP *))", "word_count", 3),
        ("A ___ b ____", "pieces", ["A", "b", ""]),
        (json.dumps({"id-1": STORY}, indent=4), "pieces", ["He ran.", "He fell."]),
        (STORY, "gold", ["It rained."]),
    ],
)
def test_each_form_of_target(tmp_path, content, field, expected):
    (target,) = read(tmp_path, content)
    assert getattr(target, field) == expected


def test_control_picks_the_parts_that_apply(tmp_path, caplog):
    (target,) = read(tmp_path, TAGGED | {"attr": ["food", ":", "French"], "id": 7}, ("attribute",))
    assert (target.attributes, target.tags) == ({"food": "French"}, [])
    assert target.other_fields == {"id": 7}
    read(tmp_path, {"left": "a", "rigth": "b", "id": 7})
    assert "steer nothing: rigth." in caplog.text


@pytest.mark.parametrize(
    "parts",
    [
        ["The Mill is ___ near the river.", "food=French"],
        ["The Mill is ___ near the river.", "customer rating=high", "length=9"],
        ["(S (NP=2 * *) (VP *))", "food=French"],
        ["length=9", "food=French"],
        ['"The Mill" is ___ today.'],
        ["(Cheap) food is ___ here."],
        ["[1] ___ {it}"],
        ["#1 is ___"],
        ["Solve ___ where x=3 holds."],
        ["यह ___ है।", "customer rating = high", "Length=9"],
    ],
)
def test_a_line_of_a_file_means_what_its_parts_do_when_typed(tmp_path, parts):
    (typed,), (line,) = from_arguments(parts, ()), read(tmp_path, " ".join(parts), name="a.txt")
    assert len(typed.controls) == len(parts) and ("___" in parts[0]) == bool(line.pieces)
    assert vars(line) | {"given": 0, "place": 0} == vars(typed) | {"given": 0, "place": 0}


def test_an_attribute_before_the_gaps_is_not_taken_for_text():
    with pytest.raises(InputError, match="Type an attribute after the text"):
        parse_target("food=French The Mill is ___", (), "It")
    assert parse_target("infill=E=mc2 is ___", (), "It").pieces == ["E=mc2 is", ""]


def test_typed_parts_make_one_target():
    (target,) = from_arguments(["food=French", "area=riverside", "length=9", "span=0 1 NP"], ())
    assert target.controls == ("attribute", "span", "length")
    assert target.attributes == {"food": "French", "area": "riverside"}
    assert from_arguments(["DET NOUN"], ("pos",))[0].tags == ["DET", "NOUN"]
    for arguments, controls, message in [
        (["absent.jsonl"], ("attribute",), "There is no file absent.jsonl"),
        (["length=3", "length=4"], (), "typed twice"),
        (["length=3", "food=French"], ("length",), "has attribute, which --control lacks"),
    ]:
        with pytest.raises(InputError, match=message):
            from_arguments(arguments, controls)


@pytest.mark.parametrize(
    ("content", "controls", "message"),
    [
        ('10\n{"length": 2.5}', ("length",), "line 2: a length must be a whole number"),
        ("10\n\n0", ("length",), "line 3: a length must be a whole number, 1 or more"),
        ('{"pos": [', (), "line 1 is not JSON"),
        ({"tree": "(S (NP * *)"}, (), "line 1: the tree lacks 1 of its closing brackets"),
        ({"spans": [[5, 3, "NP"]]}, (), "line 1: a span's last word must be .* 5 or more"),
        ({"spans": [[-1, 3, "NP"]]}, (), "a span's first word must be"),
        ({"span": [1, 3, "NP"], "length": 3}, (), "the span ends at word 3, past the last, 2"),
        (TAGGED | {"length": 5}, (), r"different lengths: \[2, 5\]"),
        (TAGGED, ("attribute", "pos"), "gives no attribute .* It has: words_, pos"),
        ({"infill": "a ___", "left": "b"}, (), "both infill and left"),
        ("food=French area=riverside", (), "a comma between two attributes"),
        ({"food": "French"}, (), "gives no attribute or pos"),
        ("Nothing is missing.", ("infill",), "no gap is marked"),
        (["food", "French"], ("attribute",), "has the form food=Japanese"),
    ],
)
def test_a_bad_target_names_the_line_and_the_cause(tmp_path, content, controls, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, controls)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("It is family - friendly .", "yes"),
        ("It is not cheap . Kids are welcome .", "yes"),
        ("It is n't kid friendly .", "no"),
        ("a non - family - friendly pub", "no"),
        ("Children are not allowed .", "no"),
        ("an adults only pub", "no"),
        ("a cheap pub", None),
    ],
)
def test_family_friendliness_by_its_phrasing(text, verdict):
    assert control.family_friendliness(text.split()) == verdict


def as_sampled(row):
    controls = ",".join(parse_target(row["target"], (), "").controls)
    return {"control": controls} | row | {"text": row["words"], "words": row["words"].split()}


def scores(tmp_path, rows, *flags):
    lines = (json.dumps(as_sampled(x)) for x in rows)
    (tmp_path / "samples.jsonl").write_text("\n".join(lines))
    files = [f"--samples={tmp_path / 'samples.jsonl'}", f"--output={tmp_path / 'scores.json'}"]
    evaluate.main([*files, "--judge=none", "--overwrite", *flags])
    columns = json.loads((tmp_path / "scores.json").read_text())["results"].values()
    return [
        {k: x["value"] for k, x in each["scores"].items()} | each["not_computed"]
        for each in columns
    ]


def test_success_by_the_words_alone(tmp_path):
    rows = [
        {"target": ["price", ":", "£", "20", "-", "25"], "words": "for £ 20 - 25"},
        {"target": "price=high", "words": "highly rated"},
        {"target": "food=French, family friendly=no", "words": "french food for kids"},
        *({"target": 5, "words": "a " * count} for count in (2, 3, 7, 8)),
        *({"target": "a ___ b ___", "words": x} for x in ("a b b c", "a b c", "a c bc c", "a c b")),
    ]
    (found,) = scores(tmp_path, rows)
    rates = [found[name] for name in ("attribute", "family_friendly", "length_met", "given_kept")]
    assert rates == pytest.approx([200 / 3, 0, 50, 25])


def test_fields_that_were_only_carried_over_make_no_target(tmp_path):
    (found,) = scores(tmp_path, [{"target": 5, "words": "a b", "control": None}])
    assert "length_met" not in found


def test_only_the_gap_counts_toward_its_bleu(tmp_path):
    target = {"left": "x y", "right": "z", "gold": ["a b c d e", "f"]}
    (found,) = scores(tmp_path, [{"target": target, "words": "x y a b c d z", "gaps": ["a b c d"]}])
    assert found["gap_bleu"] == pytest.approx(100 * 2.718282 ** (1 - 5 / 4), abs=1e-3)


def test_success_by_an_outside_parser(tmp_path, monkeypatch):
    parse = parse_tree("(S (NP (DET a) (NOUN pub)) (VP (VERB opens)))")
    monkeypatch.setattr(evaluator, "Parser", lambda _: lambda texts: [parse for _ in texts])
    targets = ["pos=DET ADJ VERB NOUN", "(S (NP *) (VP * *))", "span=0 1 NP", "span=0 1 S::NP"]
    (found,) = scores(tmp_path, [{"target": x, "words": "a pub opens"} for x in targets])
    assert [found[name] for name in ("pos", "tree", "span")] == pytest.approx([50, 100 / 3, 50])


def test_without_the_parser_the_rest_is_scored_and_the_human_sentence_too(tmp_path):
    human, found = scores(tmp_path, [{"target": TAGGED, "words": "a b c"}], "--parser=absent")
    assert "spaCy" in found["pos"] and (human["length"], found["length"]) == (2, 3)


@needs_paper_data
def test_the_papers_files_fit_the_bundled_model():
    model = ssd_jax.load("demo-diffusion-lm")
    files = [*(PAPER_DATA / "control").glob("*.jsonl"), PAPER_DATA / "stories/anlg_dev.json"]
    counts = []
    for path in files:
        counts.append(len(read_targets(path, ())))
        model.stream(targets=path)  # checks them all
    assert sorted(counts) == [79, 100, 100, 100, 1780]


@needs_spacy
@needs_paper_data
def test_the_judge_agrees_with_the_papers_tagger_and_parser(tmp_path):
    for name, file, least in [("pos", "pos.jsonl", 95), ("span", "spans.jsonl", 80)]:
        targets = read_targets(PAPER_DATA / "control" / file, ())
        human, _ = scores(tmp_path, [{"target": x.given, "words": "a"} for x in targets])
        assert human[name] >= least
