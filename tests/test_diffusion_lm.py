"""Training a Diffusion-LM and its classifiers, and sampling under each control."""

import json
import logging

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import (
    DIFFUSION_LM,
    PAPER_EMBEDDING,
    TESTS,
    WORDS,
    column,
    guide_states,
    network_of,
    random_model,
    random_network,
    random_word_model,
    read_rows,
    run_config,
    step_at,
    take_step,
    tiny_config,
)
from scipy import special

import ssd_jax
from ssd_jax import InputError, convert, sample
from ssd_jax.config.sections import SampleConfig
from ssd_jax.data.labels import Labelled
from ssd_jax.data.targets import parse_target
from ssd_jax.data.trees import parse_tree
from ssd_jax.families.embedding import health, schedule
from ssd_jax.families.embedding.control import tasks
from ssd_jax.families.embedding.control.guidance import LatentGuidance
from ssd_jax.families.embedding.sampler import ANYTHING, EmbeddingSampler
from ssd_jax.guidance.guide import spec_of
from ssd_jax.nn.weights import weights_of, with_weights
from ssd_jax.protocols import Context
from ssd_jax.sampling.search.scores import agreement

STORED = TESTS / "stored/v1/diffusion-lm"
TREE = "(S (NP (DET a) (NOUN fox)) (VP (VERB saw) (NP (NOUN it))))"


@pytest.fixture(scope="module")
def model():
    return random_word_model(tiny_config(DIFFUSION_LM))


def generate(model, *arguments, **settings):
    """Always four rows at a time, so that one compiled program serves."""
    return model.generate(*arguments, **{"num_samples": 4, "batch_size": 4} | settings)


def test_a_clamped_step_is_the_posterior_round_the_nearest_embedding(model):
    config = tiny_config(DIFFUSION_LM, PAPER_EMBEDDING)
    network, keys = random_network(config), jax.random.split(jax.random.key(0), 1)
    settings = SampleConfig(
        steps=5, placement="uniform", transition="ddpm", clamp=True, allow_unknown=True
    )
    sampler = EmbeddingSampler.create(network, model.tokenizer, settings)
    x_t = np.random.default_rng(0).normal(size=(12, 16)).astype(np.float32)

    @jax.jit
    def run(sampler):
        start, known = sampler.init(keys), Context(np.full((1, 12), ANYTHING), np.array([12]))
        after = take_step(sampler, None, start._replace(x_t=x_t[None]), step_at(1, keys, known))
        return start.x_t[0], sampler.network(x_t, 1499, None).x_0, after.x_t[0]

    noise, predicted, x_s = jax.device_get(run(sampler))  # the same keys give the same noise
    table = np.asarray(network.embeddings.table)
    at_t, at_s = schedule.alpha_bars(config.embedding)[[1499, 1000]]
    nearest = np.linalg.norm(predicted[:, None] - table[None], axis=2).argmin(axis=1)
    beta = 1 - at_t / at_s
    mean = (at_s**0.5 * beta * table[nearest] + (1 - beta) ** 0.5 * (1 - at_s) * x_t) / (1 - at_t)
    expected = mean + np.sqrt(beta * (1 - at_s) / (1 - at_t)) * noise
    np.testing.assert_allclose(x_s, expected, atol=1e-5)


def test_lengths_are_exact_and_a_sample_ignores_its_batch_mates(model):
    samples = generate(model, targets=[1, 10, 4], num_samples=2)
    assert [len(each.words) for each in samples] == [1, 1, 10, 10, 4, 4]
    assert all(each.ended and each.text == " ".join(each.words) for each in samples)
    assert generate(model, targets=[1, 10, 4], num_samples=3)[3:5] == samples[2:4]
    assert {word for each in samples for word in each.words} <= set(WORDS.split())


def test_infilling_keeps_the_given_text_even_outside_the_vocabulary(model, caplog):
    samples = generate(model, template="Zoë's  b ___ c, ___", shortest_gap=1, longest_gap=3)
    for each in samples:
        first, second = each.gaps
        assert each.text == f"Zoë's  b {first} c, {second}" and 7 <= len(each.words) <= 10
        assert each.words == ["Zoë", "'s", "b", *first.split(), "c", ",", *second.split()]
    assert "vocabulary: Zoë, 's, , (3 in all)" in caplog.text
    sized = generate(model, targets=[{"left": "a", "right": "b", "length": 7}])
    assert {len(each.gaps[0].split()) for each in sized} == {5}


def test_mbr_keeps_the_gap_that_agrees_most(model):
    candidates = generate(model, template="a ___ b", num_samples=8)
    (best,) = generate(model, template="a ___ b", num_samples=1, best_of=8)
    assert best.text == candidates[agreement([x.gaps[0] for x in candidates]).argmax()].text


def test_a_prompt_is_pinned_and_the_text_is_what_follows(model):
    for each in generate(model, "a b", max_new_tokens=3):
        assert (each.prompt + each.text).split() == ["a", "b", *each.words] and len(each.words) <= 3


def likeness(draft):
    return (draft.latents @ draft.params[draft.target]).sum()


def test_a_guide_moves_each_rows_free_latents_toward_its_own_target(model):
    network, keys = network_of(model), jax.random.split(jax.random.key(0))
    settings = SampleConfig(steps=4, control_rate=0.5, fluency_weight=0.0)
    sampler = EmbeddingSampler.create(network, model.tokenizer, settings)
    directions = np.array([[1, -2, 3, -4], [-1, -1, 0, 5]], np.float32)
    guide = ssd_jax.Guide(likeness, params=jax.device_put(directions), during=(0, 0.5))
    guidance = LatentGuidance.create([spec_of(guide)], network.embeddings, settings)
    known = Context(np.array([[0] + [ANYTHING] * 11] * 2), np.array([12, 12]))

    @jax.jit
    def moved(step):
        free, guided = (
            take_step(sampler, None, sampler.init(keys), step, each)
            for each in ([], [(guidance, guide_states((2,), np.array([1, 0])))])
        )
        return guided.x_t - free.x_t

    # Under a constant gradient, Adagrad's k-th update is the rate over √k.
    expected = 0.5 * (1 + 2**-0.5 + 3**-0.5) * np.sign(directions[::-1, None])
    np.testing.assert_allclose(
        moved(step_at(1, keys, known)), expected * (known.tokens < 0)[..., None], atol=1e-5
    )
    np.testing.assert_allclose(moved(step_at(2, keys, known)), 0, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": [11]}, "Target 1: it takes 11 words, and the model's sequence holds 10"),
        ({"targets": [3, "a " * 10 + "___"]}, "Target 2: it takes 11 words"),
        ({"targets": ["food=French"]}, "no attribute classifier.*MODEL/classifiers/attribute"),
        ({"targets": [3], "prompts": "a"}, "prompts or targets"),
        ({"targets": "food=French"}, "a Path, or a list"),
        ({"targets": [3], "control": "size"}, "no control 'size'. There are: attribute, pos"),
        ({"prompts": "a " * 11}, "Prompt 1 has 11 words"),
        ({"template": "a b"}, "no gap is marked"),
        ({"require": "a"}, "SSD-LM's"),
        ({"top_p": 0.5}, "has no setting top_p"),
        ({"eta": 0.5}, "transition to ddim"),
        ({"steps": 2001}, "at most the model's 2,000"),
        ({"guides": [ssd_jax.Guide(likeness, strength=2)]}, "a weight, and no strength"),
    ],
)
def test_what_a_diffusion_lm_refuses(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.generate(**arguments)


def test_an_ssd_lm_refuses_targets():
    with pytest.raises(InputError, match="Targets are for a Diffusion-LM"):
        random_model(tiny_config()).generate(targets=[3])


@pytest.mark.parametrize("task", ["attribute", "pos", "span"])
def test_a_classifiers_log_probability_against_a_sum_over_its_labels(task):
    text = Labelled(parse_tree(TREE), {"food": "French", "area": "town"})
    kind = tasks.TASKS[task]
    labels = kind.labels_in([text, Labelled(parse_tree("(S (X y))"), {"food": "Thai"})])
    head = kind(tiny_config(DIFFUSION_LM).model, labels, nnx.Rngs(0))
    hidden = np.random.default_rng(0).normal(size=(12, 16)).astype(np.float32)
    score = jax.jit(lambda head, asked: head.log_probability(hidden, asked))

    def of(target):
        return float(score(head, head.of_target(parse_target(target, (), ""))))

    assert of(5) == 0
    if task == "attribute":
        logits = special.logsumexp(head.output(hidden), axis=0)  # area=, town, food=, French, Thai
        expected = special.log_softmax(logits[:2])[1] + special.log_softmax(logits[2:])[1]
        assert of("FOOD=french, area=town") == pytest.approx(expected, rel=1e-5)
    elif task == "pos":
        classes = [0, *(1 + labels.index(tag) for tag in text.parse.tags), *[0] * 7]
        expected = special.log_softmax(head.output(hidden), axis=1)[np.arange(12), classes].sum()
        assert of("pos=DET NOUN VERB NOUN") == pytest.approx(expected, rel=1e-5)
    else:
        cells = [(i, j, label) for j in range(4) for i in range(j + 1) for label in labels]
        present = {cell: of({"span": cell}) for cell in cells}
        expected = sum(
            x if cell in text.parse.spans else np.log1p(-np.exp(x)) for cell, x in present.items()
        )
        assert of(TREE) == pytest.approx(expected, rel=1e-4)
    assert float(score(head, head.of_text(text))) == pytest.approx(expected, rel=1e-4)


def test_symptoms_of_a_failing_run():
    network = random_network(tiny_config(DIFFUSION_LM, PAPER_EMBEDDING, embedding={"size": 16}))
    assert not list(health.symptoms(network, ["a", ""]))
    assert "only padding" in next(health.symptoms(network, ["", ""]))
    shrunk = {name: x / 10 for name, x in weights_of(network).items()}
    assert "collapsed" in next(health.symptoms(with_weights(network, shrunk), []))


def test_a_run_and_its_classifier_from_training_to_an_export(tmp_path, caplog):
    quick = {"steps": 4, "eval_every": 4, "eval_samples": 0}
    config = run_config(
        model=DIFFUSION_LM["model"] | {"max_length": 24},
        tokenizer={"kind": "treebank"},
        data={"validation_fraction": 0},
        embedding={"size": 2, "learned": False},
        optimizer={"name": "adamw", "weight_decay": 1.0},
        train=quick,
    )
    run = tmp_path / "run"
    with caplog.at_level(logging.WARNING):
        model = ssd_jax.fit(config, run)
    assert "Step 4: The embeddings have collapsed" in caplog.text  # as they must, in two numbers
    assert 0.8 < np.std(model.params["embeddings.fixed_table"]) < 1.2  # no decay either

    (tmp_path / "a.trees").write_text(f"{TREE}\n(S {'(X x) ' * 23})")
    config["model"] |= {"family": "latent-classifier"}
    config |= {"classifier": {"task": "span", "model": str(run)}}
    config["data"] = {"path": str(tmp_path / "a.trees"), "validation_fraction": 0}
    classifier = ssd_jax.fit(config, run / "classifiers/span")
    first, last = column(run / "classifiers/span", "loss")
    assert classifier.labels == ["NP", "S", "VP"] and last < first
    assert "Skipped 1 texts" in caplog.text

    convert.main([f"--model={run}", f"--output={tmp_path / 'export'}", "--dtype=float16"])
    assert str(tmp_path) not in (tmp_path / "export/classifiers/span/config.json").read_text()
    for name in (run, tmp_path / "export"):  # each finds its own, and takes the other's
        with pytest.raises(InputError, match="no label 'PP'. There are: NP, S, VP"):
            ssd_jax.load(name).generate(targets=["span=0 1 PP"])
    ssd_jax.load(tmp_path / "export").stream(targets=[TREE], classifiers=[classifier])

    with pytest.raises(InputError, match="not trained on this model's embeddings"):
        ssd_jax.load(STORED).generate(targets=[TREE], classifiers=[classifier])
    with pytest.raises(InputError, match="is a classifier, and writes no text"):
        ssd_jax.load(run / "classifiers/span")


def test_a_classifier_refuses_embeddings_that_have_moved():
    model = ssd_jax.load(STORED)
    table = network_of(model).embeddings.learned_table
    table[...] = table[...].at[5, 0].add(0.1)
    with pytest.raises(InputError, match="not trained on this model's embeddings"):
        model.generate(targets=["pos=DET"])


def test_the_stored_example_writes_what_it_did():
    expected = json.loads((STORED.parent / "diffusion-lm.json").read_text())
    samples = ssd_jax.load(STORED).generate(targets=expected["targets"])
    assert [each.text for each in samples] == expected["texts"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("colour=red", "no field 'colour'. There are: area, customer rating, eatType"),
        ("food=Thai", "no food 'Thai'. There are: Chinese, English"),
        ("pos=DET NOM", "no tag 'NOM'. There are: ADJ, ADP"),
        ("span=60 62 NP", "The target: the span ends at word 62, and the model's are 0 to 61"),
    ],
)
def test_the_bundled_model_lists_what_it_knows(target, message):
    with pytest.raises(InputError, match=message):
        sample.main(["--model=demo-diffusion-lm", "--targets", target])


def test_the_bundled_model_meets_different_targets_in_one_batch(tmp_path):
    targets = [
        {"attribute": {"food": "Japanese", "name": "Zizzi"}, "length": 14, "id": 1},
        {"pos": "PROPN AUX DET NOUN ADP DET NOUN PUNCT"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, targets)))
    files = [f"--targets={tmp_path / 'in.jsonl'}", f"--output={tmp_path / 'out.jsonl'}"]
    sample.main(["--model=demo-diffusion-lm", *files, "--num_samples=2", "--steps=24"])
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["target"] for row in rows] == [targets[0]] * 2 + [targets[1]] * 2
    for row in rows[:2]:
        assert {"Japanese", "Zizzi"} <= set(row["words"]) and (len(row["words"]), row["id"]) == (
            14,
            1,
        )
    for row in rows[2:]:
        assert row["words"][1:3] in (["is", "a"], ["is", "an"]) and row["words"][7:] == ["."]
