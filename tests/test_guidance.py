import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    REFERENCE,
    VOCAB,
    guide_states,
    guided_logits,
    logit_guidance,
    network_of,
    random_model,
    read_rows,
    step_at,
    take_step,
    tiny_config,
    tokenizer_of,
    write_wordpiece,
)
from scipy import special

import ssd_jax
from ssd_jax import sample
from ssd_jax.config.sections import TokenizerConfig
from ssd_jax.data.hub_tokenizers import from_hub
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.families.simplex.sampler import SimplexSampler
from ssd_jax.guidance.encoders.bridge import build_bridge
from ssd_jax.guidance.guide import Draft, spec_of
from ssd_jax.guidance.rules import Rule
from ssd_jax.protocols import Context
from ssd_jax.sampling.search.scores import agreement

pytestmark = pytest.mark.usefixtures("shared_shapes")
CLASSIFIER = REFERENCE / "classifier"
LOGITS = np.random.default_rng(0).normal(size=(2, 4, VOCAB)).astype(np.float32)
CONTEXT = Context(jnp.ones((2, 16), int), jnp.array([1, 3]))


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config(ONE_LAYER))


@pytest.fixture(scope="module")
def classifier(shallow_classifier):
    return ssd_jax.Classifier(shallow_classifier)


def linear_score(draft):
    return (draft.probs * draft.params).sum()


def shift_by(guides):
    guidance = logit_guidance(guides)
    return np.asarray(jax.jit(guided_logits)(guidance, LOGITS, CONTEXT)) - LOGITS


def test_weighted_guides_add_their_gradients():
    values = np.random.default_rng(1).normal(size=(2, 4, VOCAB)).astype(np.float32)
    guides = [ssd_jax.Guide(linear_score, params=values[i], weight=(3, 7)[i]) for i in range(2)]
    probs, summed = special.softmax(LOGITS, axis=-1), 3 * values[0] + 7 * values[1]
    gradient = probs * (summed - (probs * summed).sum(axis=-1, keepdims=True))
    np.testing.assert_allclose(shift_by(guides), gradient, atol=1e-5)


def test_strength_does_not_depend_on_the_scale_of_the_score():
    values = np.random.default_rng(1).normal(size=(4, VOCAB)).astype(np.float32)
    small, large = (
        shift_by(
            [
                ssd_jax.Guide(
                    linear_score, params=values * scale + 5 * scale, strength=2.5, rule=Rule()
                )
            ]
        )
        for scale in (1e-6, 1e6)
    )
    np.testing.assert_allclose(small, large, atol=1e-4)
    np.testing.assert_allclose(np.abs(small).max(axis=(1, 2)), 2.5, atol=1e-4)
    np.testing.assert_array_equal(np.argsort(small[0]), np.argsort(values))


@pytest.mark.exact_shapes
def test_only_the_chosen_steps_run_the_guide(model):
    times = []

    def watched(draft):
        jax.debug.callback(lambda time: times.append(round(float(time), 3)), draft.time)
        return draft.probs[0, 0]

    guide = ssd_jax.Guide(watched, weight=1, during=(0.2, 0.9), every=3)
    model.generate(guides=[guide], steps=10, max_new_tokens=4, placement="uniform")
    jax.effects_barrier()
    assert sorted(times) == [0.2, 0.5, 0.8]


def wanted_token(draft):
    return draft.probs[:, draft.target].sum()


@pytest.mark.exact_shapes
def test_a_function_steers_each_prompt_to_its_own_target_and_new_ones_compile_nothing(
    model, monkeypatch
):
    traces, init = [], SimplexSampler.init
    monkeypatch.setattr(SimplexSampler, "init", lambda *a: traces.append(1) or init(*a))
    for targets, strength in (([5, 9, 12], 200), ([7, 4, 7], 300)):
        guide = ssd_jax.Guide(wanted_token, targets=targets, strength=strength, rule=Rule())
        samples = model.generate(
            ["a", "b c", ""], guides=[guide], num_samples=2, batch_size=4, attempts=1
        )
        assert [each.tokens for each in samples] == [[x] * 8 for x in targets for _ in range(2)]
    assert len(traces) == 1


def test_what_is_fed_back_includes_the_guidance(model):
    sampler = SimplexSampler.create(network_of(model), tiny_config().sample)
    step = step_at(0, jax.random.split(jax.random.key(0), 2), CONTEXT)
    guide = ssd_jax.Guide(wanted_token, strength=200, rule=Rule())
    guidance = [(logit_guidance([guide]), guide_states(LOGITS.shape, np.array([5, 6])))]

    @jax.jit
    def first_step(sampler):
        return take_step(sampler, sampler.prefill(CONTEXT), sampler.init(step.keys), step, guidance)

    state = first_step(sampler)
    assert state.feedback.argmax(axis=-1).tolist() == [[5] * 4, [6] * 4]


def test_a_gradient_that_is_not_finite_is_an_error(toy):
    guide = ssd_jax.Guide(lambda draft: jnp.log(0 * draft.probs[0, 0]))
    with pytest.raises(ssd_jax.InputError, match="not finite"):
        toy.generate(guides=[guide])


def score_of(guide, classifier, context, block, capacity=128):
    spec = spec_of(guide)
    params = spec.params_for(tokenizer_of(classifier), len(block), False)
    padded = jnp.array(context + [7] * (capacity - len(context)))
    draft = Draft(jax.nn.one_hot(jnp.array(block), 320), padded, len(context), 0, params, None)
    return jax.jit(spec.score)(draft)


@pytest.mark.parametrize("repeats", [0, 1, 11], ids=["no prompt", "short", "past the window"])
def test_the_classifier_trims_context_and_block_as_one_text(classifier, repeats):
    prompt, text = "The food was" * repeats, " very good"
    context, block = tokenizer_of(classifier).encode([prompt, text])
    assert (len(context) > 64) == (repeats == 11)
    probs = special.softmax(classifier.logits([prompt + text])[0])
    for guide, chance in (
        (classifier.guide("Positive"), probs[2]),
        (classifier.guide(0), probs[0]),
        (classifier.guide("1", away=True), 1 - probs[1]),
    ):
        found = score_of(guide, classifier, [0, *context], block)
        assert found == pytest.approx(np.log(chance), abs=1e-4)


def test_independent_labels_each_have_a_sigmoid(tmp_path):
    folder = shutil.copytree(CLASSIFIER, tmp_path / "classifier")
    config = json.loads((folder / "config.json").read_text())
    config["problem_type"] = "multi_label_classification"
    (folder / "config.json").write_text(json.dumps(config))
    classifier = ssd_jax.Classifier(folder)
    expected = special.log_expit(-classifier.logits(["good"])[:, 1])
    scorer = spec_of(classifier.guide(1, away=True)).text_score
    np.testing.assert_allclose(scorer(["good"]), expected, atol=1e-5)


def test_guided_samples_do_not_depend_on_their_batch_mates(model, classifier, caplog):
    def generate(**settings):
        return model.generate(["a", "b c d e f g h", ""], max_new_tokens=12, **settings)

    guides = [classifier.guide("positive", strength=30)]
    alone = model.generate("a", max_new_tokens=12, guides=guides)
    assert alone == generate(guides=guides)[:1] != generate()[:1]
    assert generate(guides=[classifier.guide(0, strength=0)]) == generate()
    assert caplog.text.count("through a bridge") == 1 and "% of the model's 20" in caplog.text


def test_the_bridge(tmp_path):
    table = np.random.default_rng(0).normal(size=(write_wordpiece(tmp_path), 3))
    theirs = from_hub(str(tmp_path))
    ours = build_tokenizer(TokenizerConfig(vocab_size=300), ["The Food foods"] * 9)
    bridge, their_ids = build_bridge(ours, theirs, table), theirs._backend.token_to_id
    for token, parts in {
        "ĠThe": ["the"],
        "ĠFood": ["food"],
        "Ġfoods": ["food", "##s"],
        "S": ["##s"],
        ".": ["."],
        "<s>": ["[CLS]"],
        "</s>": ["[SEP]"],
    }.items():
        id_ = ours._backend.token_to_id(token)
        np.testing.assert_allclose(bridge.table[id_], table[list(map(their_ids, parts))].mean(0))
        assert bridge.exact[id_] == (len(parts) == 1)
    assert not bridge.exact[ours._backend.token_to_id("$")]  # [UNK]


def test_the_bridge_keeps_robertas_first_word_whole(tmp_path):
    table = np.random.default_rng(0).normal(size=(write_wordpiece(tmp_path), 3))
    ours, theirs = from_hub(str(REFERENCE / "classifier")), from_hub(str(tmp_path))
    bridged = build_bridge(ours, theirs, table).table
    for token, part in {"A": "a", "a": "##a"}.items():
        expected = table[theirs._backend.token_to_id(part)]
        np.testing.assert_array_equal(bridged[ours._backend.token_to_id(token)], expected)


def test_best_of_keeps_the_best_of_each_samples_own_candidates(model, classifier):
    prompts, guide = ["a", "b c"], classifier.guide("negative", strength=0)
    candidates = model.generate(prompts, num_samples=6)
    groups = [candidates[first : first + 3] for first in range(0, 12, 3)]
    groups = [  # the best costs what its whole group did
        [dataclasses.replace(x, network_calls=sum(y.network_calls for y in group)) for x in group]
        for group in groups
    ]

    def negativity(each):
        return special.softmax(classifier.logits([each.prompt + each.text])[0])[0]

    def best(**settings):
        return model.generate(prompts, num_samples=2, best_of=3, **settings)

    assert best(guides=[guide]) == [max(group, key=negativity) for group in groups]
    longest = [max(group, key=lambda each: each.text.count("a")) for group in groups]
    assert best(rank_by=lambda texts: [text.count("a") for text in texts]) == longest
    assert best() == [group[agreement([x.text for x in group]).argmax()] for group in groups]


def test_agreement_is_mean_bleu_against_the_others():
    texts = ["a b c d e", "a b c d f", "v w x y z"]
    near = 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    np.testing.assert_allclose(agreement(texts), [near / 2, near / 2, 0])


def test_the_command_line_composes_guides_and_controls(
    toy, toy_run, classifier, shallow_classifier, tmp_path
):
    named = f"--classifier {shallow_classifier}"
    sample.main(
        f"--model {toy_run} --output {tmp_path}/out.jsonl --num_samples 2 --best_of 2 "
        f"--label POSITIVE {named} --guidance_weight 50 --guidance_block_only "
        f"{named} --avoid_label 1 --guidance_strength 9 --guidance_every 2 "
        "--guidance_during 0 0.9 --require fox,map --require key --ban The --length 5 7".split()
    )
    guides = [
        classifier.guide(2, weight=50, context=False),
        classifier.guide(1, away=True, strength=9, every=2, during=(0, 0.9)),
    ]
    expected = toy.generate(
        num_samples=2,
        best_of=2,
        guides=guides,
        require=["fox", "map", "key"],
        ban="The",
        length=(5, 7),
    )
    assert [row["text"] for row in read_rows(tmp_path / "out.jsonl")] == [x.text for x in expected]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--label x", "need a --classifier"),
        ("--classifier C", "needs a --label: one of negative, neutral, positive"),
        ("--classifier C --label happy", r"labels are: negative \(0\), neutral \(1\), positive"),
        ("--classifier C --label 3", "no label '3'"),
        ("--classifier C --label 0 --label 1", "given twice"),
        ("--classifier C --label 0 --avoid_label 1", "--label or --avoid_label"),
        ("--classifier C --label 0 --guidance_weight 1 --guidance_strength 1", "takes no strength"),
        ("--classifier C --label 0 --guidance_strength -1", "0 or more"),
        ("--classifier C --label 0 --guidance_during 0.5 0.2", "a later stop"),
        ("--classifier C --label 0 --guidance_during 0.9 1 --steps 3", "None of the 3 steps"),
        ("--rank_by mbr", "set best_of"),
        ("--best_of 2 --rank_by classifier", "give one"),
        ("--best_of 5000", "1,000"),
    ],
)
def test_bad_flags(finished_run, flags, message):
    arguments = [str(CLASSIFIER) if word == "C" else word for word in flags.split()]
    with pytest.raises(ssd_jax.InputError, match=message):
        sample.main([f"--model={finished_run}", *arguments])


def test_bad_guides(model):
    with pytest.raises(ssd_jax.InputError, match="ssd_jax.Guide"):
        model.generate(guides=[wanted_token])
    with pytest.raises(ssd_jax.InputError, match="must give one float"):
        model.generate(guides=[ssd_jax.Guide(lambda draft: draft.probs[0])])
    with pytest.raises(ssd_jax.InputError, match="must be numbers"):
        ssd_jax.Guide(wanted_token, targets=["a"])
    with pytest.raises(ssd_jax.InputError, match="each of 2 prompts"):
        model.generate(["a", "b"], guides=[ssd_jax.Guide(wanted_token, targets=[1])])
