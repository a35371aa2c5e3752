"""Training on pairs of a prompt and a response, sampling from such a model, and scoring it."""

import csv
import json
import random
import re

import jax
import numpy as np
import pytest
import sacrebleu
from helpers import (
    AUTOREGRESSIVE,
    DIFFUSION_LM,
    ONE_LAYER,
    PUBLISHED,
    VOCAB,
    WORDS,
    all_logits,
    column,
    network_of,
    random_model,
    random_network,
    random_word_model,
    read_rows,
    step_at,
    tiny_config,
    tiny_values,
)
from toy_family import toy_config

import ssd_jax
from ssd_jax import InputError, evaluate, sample
from ssd_jax.api import model_of
from ssd_jax.config.sections import DataConfig, SampleConfig
from ssd_jax.data.cache import Documents
from ssd_jax.data.dataset import read_text_data
from ssd_jax.data.pair_rows import PairDataset
from ssd_jax.data.pairs import Pair
from ssd_jax.data.sources import read_documents
from ssd_jax.families.embedding.sampler import ANYTHING
from ssd_jax.families.registry import family_of
from ssd_jax.protocols import Context

pytestmark = pytest.mark.usefixtures("shared_shapes")
PAIRS = {"data": {"prompt_column": "q", "prompt_dropout": 0.1}}
START, END, KEY = 0, 1, jax.random.key(0)
FAMILIES = {"ssd-lm": {}, "published": PUBLISHED, "autoregressive": AUTOREGRESSIVE}


def dataset(*pairs, window=20, **settings):
    rows = [[START, *prompt, START, *response, END] for prompt, response in pairs]
    documents = Documents(np.concatenate(rows), np.cumsum([len(row) for row in rows]))
    return PairDataset(documents, window, **{"pack": True} | settings)


def first_row(data, **settings):
    return jax.tree.map(lambda x: x[0], data.rows(np.array([0]), **settings).examples)


def write_pairs(path, pairs):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("q", "text"), *pairs])
    return str(path)


def test_a_row_has_whole_pairs_and_scores_only_their_responses():
    data = dataset(([5, 6], [7]), ([8], [9, 9]), ([3], [4]), window=14)
    row = first_row(data)
    assert row.tokens.tolist() == [0, 5, 6, 0, 7, 1, 0, 8, 0, 9, 9, 1, 1, 1] and len(data) == 2
    assert row.tokens[:12][row.loss_mask[:12]].tolist() == [7, 1, 9, 9, 1] and row.length == 12
    assert row.positions[:12].tolist() == [*range(6), *range(6)]


@pytest.mark.parametrize(
    "prompt, response, kept",
    [
        ([2, 3, 4, 5, 6], [7], [0, 3, 4, 5, 6, 0, 7, 1]),
        ([2], [3, 4, 5, 6, 7, 8], [0, 2, 0, 3, 4, 5, 6, 7]),
        ([2, 3, 4, 5], [6, 7, 8, 9, 9], [0, 4, 5, 0, 6, 7, 8, 9]),
    ],
)
def test_a_long_pair_loses_its_prompts_start_and_then_its_responses_end(prompt, response, kept):
    assert first_row(dataset((prompt, response), window=8)).tokens.tolist() == kept


def test_prompt_dropout_depends_on_the_seed_and_not_on_the_host():
    data, indices = dataset(*[([5, 6], [7])] * 1000, pack=False, dropout=0.2), np.arange(1000)
    tokens = data.rows(indices, seed=(0, 1)).examples.tokens
    is_dropped = tokens[:, 1] == START
    assert 160 < is_dropped.sum() < 240 and (tokens[is_dropped, :4] == [0, 0, 7, 1]).all()
    assert (data.rows(indices, slice(500, None), (0, 1)).examples.tokens == tokens[500:]).all()
    assert (data.rows(indices, seed=(0, 2)).examples.tokens != tokens).any()
    assert (data.rows(indices).examples.tokens[:, 1] == 5).all()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_response_sees_its_own_prompt_and_no_other_pair(name):
    config = tiny_config(FAMILIES[name], PAIRS)
    objective, network = family_of(config).objective(config, VOCAB), random_network(config)
    losses = jax.jit(lambda network, row: objective.loss(network, row, KEY, True))

    def of_second(first, second):
        row = first_row(dataset(first, second))
        row = row._replace(loss_mask=row.loss_mask & (np.arange(20) >= 8))
        return np.array(jax.tree.leaves(losses(network, row)))

    second, found = ([8, 9], [10, 11, 12]), of_second(([3, 4], [5, 6, 7]), ([8, 9], [10, 11, 12]))
    np.testing.assert_array_equal(of_second(([13, 14], [15, 16, 17]), second), found)
    assert not np.allclose(of_second(([3, 4], [5, 6, 7]), ([8, 13], second[1])), found)
    alone = np.array(jax.tree.leaves(losses(network, first_row(dataset(second)))))
    np.testing.assert_allclose(found, alone, rtol=1e-4)


def test_a_block_holds_only_a_response_and_its_end_tokens():
    objective = family_of(config := tiny_config()).objective(config, VOCAB)
    row = first_row(dataset(([3, 3], [4, 5]), ([3], [6, 7, 8])))
    can_start = row.loss_mask & (np.arange(20) < row.length)
    draw = jax.vmap(objective.draws.in_responses, (None, None, None, None, 0))
    blocks = jax.jit(draw)(
        row.tokens, row.length, row.positions, can_start, jax.random.split(KEY, 99)
    )
    responses = [4, 5, 1, 1, 1, 1], [6, 7, 8, 1, 1, 1, 1]
    expected = {tuple(x[at : at + 4]) for x in responses for at in range(len(x) - 3)}
    assert set(map(tuple, blocks.targets.reshape(-1, 4).tolist())) == expected


def test_the_loss_is_the_responses_likelihood_alone():
    model = random_model(tiny_config(AUTOREGRESSIVE, ONE_LAYER, PAIRS))
    tokens = np.array([*model.encode("a b c"), *model.tokenizer.encode("d e"), END])
    assert tokens[[0, 4]].tolist() == [START, START]
    each = jax.nn.log_softmax(all_logits(network_of(model), tokens))[np.arange(4, 7), tokens[5:]]
    each = np.asarray(each)
    assert float(model.loss(["d e"], prompts=["a b c"])) == pytest.approx(-each.mean(), rel=1e-5)
    assert model.log_prob("d e", "a b c")[0] == pytest.approx(each[:2].sum(), rel=1e-5)


@ssd_jax.extend.register_loss("only_token_three")
def only_token_three(inputs):
    return inputs.losses * (inputs.targets == 3)


@pytest.mark.parametrize("family", [{}, AUTOREGRESSIVE, DIFFUSION_LM])
def test_prompt_tokens_get_no_loss(family):
    config = tiny_config(ONE_LAYER, family, PAIRS, train={"loss": "only_token_three"})
    objective, window = family_of(config).objective(config, VOCAB), config.model.max_length
    losses = jax.jit(lambda network, row: objective.loss(network, row, KEY, True))
    in_prompt, in_response = (
        losses(random_network(config), first_row(dataset(pair, window=window)))
        for pair in (([3, 3], [4, 4, 4, 4]), ([4, 4], [3, 3, 3, 3]))
    )
    name = "loss" if family else "loss_denoising"
    assert in_prompt[name].sum == 0 < in_response[name].sum
    assert family or in_prompt["loss_next_token"].weight == 5


@pytest.mark.parametrize(
    "family", [AUTOREGRESSIVE, {"sample": {"verify": True, "draft_length": 2}}]
)
def test_classifier_free_guidance_follows_its_formula(family):
    model = random_model(tiny_config(ONE_LAYER, family, PAIRS))
    prompts, scale = ["a b c", "d", ""], 3.0

    def logits(prompt, written):
        tokens = [*model.encode(prompt), *written]
        return all_logits(network_of(model), np.resize(tokens, 20))[len(tokens) - 1]

    guided = model.generate(prompts, temperature=0, cfg_scale=scale)
    for each in guided:
        for at, token in enumerate(each.tokens):
            free, prompted = (logits(x, each.tokens[:at]) for x in ("", each.prompt))
            assert token == (free + scale * (prompted - free)).argmax()
    assert any(
        logits(x.prompt, x.tokens[:n]).argmax() != y for x in guided for n, y in enumerate(x.tokens)
    )


def test_a_diffusion_lm_reads_a_clean_prompt_and_at_a_scale_of_zero_none():
    lm = random_word_model(tiny_config(ONE_LAYER, DIFFUSION_LM, PAIRS))
    known = np.array([lm.encode(x) + [ANYTHING] * 8 for x in ("a b", "c d")])
    keys, model = jax.numpy.stack([KEY, KEY]), model_of(lm)

    @jax.jit
    def responses(sampler, jolt):
        state = sampler.init(keys)
        state = state._replace(x_t=state.x_t.at[:, :4].add(jolt))
        return sampler.predict(None, state, step_at(0, keys, Context(known, None))).x_0[:, 4:]

    free, prompted = (model.family.sampler(model, SampleConfig(cfg_scale=x)) for x in (0.0, 2.0))
    np.testing.assert_allclose(*responses(free, 0.0), atol=1e-6)
    assert not np.allclose(*responses(prompted, 0.0), atol=1e-4)
    np.testing.assert_array_equal(responses(prompted, 0.0), responses(prompted, 9.0))
    (answer,) = lm.generate("a b", max_new_tokens=3)
    assert (
        answer.is_response and answer.whole == lm.decode(answer.tokens) and len(answer.words) <= 3
    )


def test_a_scale_of_zero_ignores_the_prompt_in_blocks():
    model = random_model(tiny_config(ONE_LAYER, PAIRS))
    free, other, prompted = (
        [x.tokens for x in model.generate(prompt, cfg_scale=scale, num_samples=8)]
        for prompt, scale in (("a b", 0.0), ("", 2.0), ("a b", 2.0))
    )
    assert free == other != prompted


@pytest.fixture(scope="module")
def reversing(tmp_path_factory):
    """A run that learns to answer "a b" with "b a", and its held-out file."""
    folder, words = tmp_path_factory.mktemp("pairs"), WORDS.split()[:6]
    pairs = [(f"{a} {b}", f"{b} {a}") for a in words for b in words]
    data = {"path": write_pairs(folder / "train.csv", pairs), "pack": True}
    data["validation_path"] = write_pairs(folder / "dev.csv", [*pairs[1:5], ("a b", "b a c")])
    data["reader_version"] = 1  # which trains on those pairs too, so that a score can be perfect
    train = {"steps": 150, "batch_size": 8, "checkpoint_every": 50, "keep_checkpoints": 1}
    train |= {"best_by": "chrf", "eval_every": 50, "eval_samples": 1}
    others = {
        "optimizer": {"learning_rate": 0.02, "warmup_steps": 5},
        "tokenizer": {"kind": "word"},
    }
    values = tiny_values(AUTOREGRESSIVE, PAIRS, others, data=data, train=train)
    ssd_jax.fit(values | {"sample": {"temperature": 0.0}, "diffusion": {}}, folder / "run")
    return folder


def test_a_trained_model_answers_bare_prompts_from_an_export(reversing, tmp_path, capsys):
    ssd_jax.load(reversing / "run").save(tmp_path / "model")
    sample.main([f"--model={tmp_path}/model", "--prompt=a b", "--prompt=e c "])
    assert capsys.readouterr().out == "b a\nc e\n"


def test_the_best_checkpoint_has_the_best_score(reversing):
    scores = column(reversing / "run", "held_out/chrf")
    kept = {int(path.name) for path in (reversing / "run/checkpoints").iterdir()}
    best = 50 * (1 + int(np.argmax(scores)))
    assert kept == {best, 150} and max(scores) == 100
    assert column(reversing / "run", "samples")[-1][0] in {f"a {x} → {x} a" for x in "bcde"}
    chosen, expected = (ssd_jax.load(reversing / f"run/checkpoints/{x}") for x in ("best", best))
    np.testing.assert_array_equal(chosen.params["word_table"], expected.params["word_table"])


def test_a_file_of_pairs_gives_prompts_and_references(reversing, tmp_path):
    flags, output = ["--prompt_column=q", f"--output={tmp_path}/a.jsonl"], tmp_path / "scores.json"
    sample.main([f"--model={reversing}/run", f"--prompts={reversing}/dev.csv", *flags])
    assert [row["text"] for row in read_rows(tmp_path / "a.jsonl")] == ["b a", "c a", "d a", "e a"]
    flags = [f"--references={reversing}/dev.csv", "--prompt_column=q", f"--output={output}"]
    evaluate.main([f"--samples={tmp_path}/a.jsonl", "--judge=none", *flags])
    scores = json.loads(output.read_text())["results"][f"{tmp_path}/a.jsonl"]["scores"]
    assert [scores[x]["value"] for x in ("bleu", "chrf", "rouge_l")] == pytest.approx([100] * 3)


def test_several_references_are_scored_as_sacrebleu_scores_them(tmp_path):
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(["The", "the", "pub", "is", "cheap."], k=rng.randint(4, 9)))

    texts, gold = (
        [text() for _ in range(20)],
        [[text() for _ in range(1 + n % 3)] for n in range(20)],
    )
    streams = [[each[n] if n < len(each) else None for each in gold] for n in range(3)]
    rows = (json.dumps({"prompt": f"p{n}", "text": x}) + "\n" for n, x in enumerate(texts))
    (samples := tmp_path / "a.jsonl").write_text("".join(rows))
    pairs = [(f"p{n}", x) for n, each in enumerate(gold) for x in each]
    flags = [f"--samples={samples}", "--judge=none", "--prompt_column=q", "--lowercase"]
    flags.append(
        f"--references={write_pairs(tmp_path / 'gold.csv', rng.sample(pairs, len(pairs)))}"
    )
    evaluate.main([*flags, f"--output={tmp_path}/scores.json"])
    scores = json.loads((tmp_path / "scores.json").read_text())["results"][str(samples)]["scores"]
    for name, metric in ("bleu", sacrebleu.BLEU), ("chrf", sacrebleu.CHRF):
        expected = metric(lowercase=True).corpus_score(texts, streams).score
        assert scores[name]["value"] == pytest.approx(expected, abs=0.01)
    write_pairs(tmp_path / "gold.csv", pairs[1:])
    with pytest.raises(InputError, match="lack 1 samples' prompts, such as 'p0'"):
        evaluate.main(flags)


def test_a_prompt_is_held_out_with_all_its_responses(tmp_path, caplog):
    pairs = [(f"p{n}", x) for x in ("a", "b", "c " * 30) for n in range(20)]
    data = {"path": write_pairs(tmp_path / "a.csv", pairs), "validation_fraction": 0.25}
    read = read_text_data(tiny_config(PAIRS, data=data), None, cut=False)
    assert [len(each) for each in read.references.values()] == [3] * 5 and len(read.training) == 45
    assert "Pairs that are cut to model.max_length: 15 of 45" in caplog.text


@pytest.mark.parametrize(
    "name, content, columns",
    [
        ("a.jsonl", '{"Q": "Ask", "text": "Tell"}', ("q", "text")),
        ("a.json", '[{"pair": {"en": "Ask", "de": "Tell"}}]', ("pair.en", "pair.de")),
        ("a.tsv", "text\tq\nTell\t Ask\n", ("q", "text")),
    ],
)
def test_pairs_from_each_kind_of_file(tmp_path, name, content, columns):
    (path := tmp_path / name).write_text(content)
    config = DataConfig(path=str(path), prompt_column=columns[0], column=columns[1])
    assert read_documents(config) == [Pair("Ask", "Tell")]
    with pytest.raises(InputError, match="has no column 'question'"):
        read_documents(DataConfig(path=str(path), prompt_column="question", column=columns[1]))


def test_swapped_values_agree_on_both_sides(tmp_path):
    names = ["Aromi", "The Mill", "Zizzi"]
    pairs = [(f"name[{x}], food[{x[0]}]", f"Try {x.lower()}, not {x}s.") for x in names] * 50
    path = write_pairs(tmp_path / "a.csv", [*pairs, ("name[Cotto]", "Try it.")])
    config = DataConfig(path=path, prompt_column="q", swap_fields="name", validation_fraction=0)
    *found, last = read_documents(config)
    for (prompt, text), (before, _) in zip(found, pairs, strict=True):
        new, old = (each[5 : each.index("]")] for each in (prompt, before))
        assert text.lower() == f"Try {new}, not {old}s.".lower() and prompt[-8:] == before[-8:]
    assert len({prompt for prompt, _ in found}) == 12 and last == ("name[Cotto]", "Try it.")


@pytest.mark.parametrize(
    "values, message",
    [
        ({"data": {"prompt_dropout": 0.1}}, "are for pairs"),
        ({"data": {"made_up_values": 0.1}}, "is for data.swap_fields"),
        ({"train": {"best_by": "bleu"}}, "needs data.prompt_column"),
        ({"data": {"prompt_column": "q", "toy_documents": 9}}, "has no prompts"),
        ({"data": {"validation_split": "test"}}, "a split of data.tfds"),
        ({"data": {"toy_documents": 9}, "sample": {"cfg_scale": 2.0}}, "prompt_dropout above 0"),
        ({"data": {"toy_documents": 9, "validation_path": "absent"}}, "validation_path: No file"),
        (
            {"data": {"path": "a", "prompt_column": "q"}, "sample": {"stop_at_end": False}},
            "one resp",
        ),
    ],
)
def test_settings_that_cannot_act_are_refused(values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ssd_jax.fit(values, tmp_path)


def test_a_users_objective_gets_no_packed_pairs(tmp_path):
    config = toy_config()
    config["data"] |= {"path": "a.csv", "prompt_column": "q", "pack": True}
    with pytest.raises(InputError, match="may let packed pairs see each other"):
        ssd_jax.fit(config, tmp_path)


def test_the_bundled_model_reads_a_prompt_that_it_never_saw():
    prompt = "name[Zizzi], eatType[pub], food[Japanese], area[city centre], near[Avalon]"
    (answer,) = ssd_jax.load("demo-e2e").generate(prompt)
    assert all(x in answer.text for x in ("Zizzi", "pub", "Japanese", "city centre", "Avalon"))
    assert answer.whole == answer.text == answer.text.strip()


def test_the_bundled_model_copies_a_new_name():
    (answer,) = ssd_jax.load("demo-e2e").generate("name[Zanzibar], food[Italian], area[riverside]")
    assert "Zanzibar" in answer.text


def test_made_up_values_are_new_and_stand_on_both_sides(tmp_path):
    path = write_pairs(tmp_path / "a.csv", [("name[The Mill]", "Try The Mill.")] * 400)
    data = {"swap_fields": "name", "made_up_values": 0.5, "validation_fraction": 0}
    pairs = read_documents(DataConfig(path=path, prompt_column="q", **data))
    names = [prompt[5:-1] for prompt, _ in pairs]
    assert [text for _, text in pairs] == [f"Try {name}." for name in names]
    assert 160 < names.count("The Mill") < 260 and len(set(names)) > 120
    assert all(name.istitle() and len(name.split()) == 2 for name in names)


def test_swapping_leaves_the_held_out_pairs_as_they_were(tmp_path):
    pairs = [(f"name[n{n % 7}], id[{n}]", f"n{n % 7} {x}") for n in range(40) for x in "abc"]
    data = {"path": write_pairs(tmp_path / "a.csv", pairs), "validation_fraction": 0.25}
    plain, swapped = (
        read_text_data(
            tiny_config(PAIRS, data=data | {"swap_fields": x}, train={"best_by": "bleu"}),
            None,
            False,
        )
        for x in ("", "name")
    )
    assert swapped.references == plain.references and len(plain.references) == 10
    assert swapped.fingerprint != plain.fingerprint and len(swapped.training) == 90


def test_a_guide_sees_the_response_and_not_the_prompt(caplog):
    def likes_a_once_it_has_seen_b(draft):
        has_seen = (draft.context == draft.params[1]) & (
            np.arange(len(draft.context)) < draft.context_length
        )
        return has_seen.any() * draft.probs[:, draft.params[0]].sum()

    model = random_model(tiny_config(ONE_LAYER, AUTOREGRESSIVE, PAIRS))
    guide = ssd_jax.Guide(
        likes_a_once_it_has_seen_b, params=np.array(model.tokenizer.encode("a b"))
    )
    model.generate("b b", guides=[guide], max_new_tokens=1, attempts=1)
    assert "has no gradient" in caplog.text


def test_a_response_that_outgrows_the_window_gets_a_warning(caplog):
    model = random_model(tiny_config(ONE_LAYER, AUTOREGRESSIVE, PAIRS))
    fits, cut = model.generate(["a " * 17, "a " * 18], num_samples=1)
    assert (fits.prompt_tokens_cut, cut.prompt_tokens_cut) == (0, 10) and len(fits.tokens) > 1
    assert "didn't fit the model's window together" in caplog.text


def test_a_models_own_perplexity_is_of_responses_given_their_prompts(reversing, capsys):
    flags = [f"--model={reversing}/run", f"--data={reversing}/train.csv"]
    with pytest.raises(InputError, match="needs --prompt_column"):
        evaluate.main(flags)
    evaluate.main([*flags, "--prompt_column=q"])
    assert re.search(r"Perplexity, next-token *\| 1\.", capsys.readouterr().out)
