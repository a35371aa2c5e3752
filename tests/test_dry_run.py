import json
import re

import pytest
from helpers import AUTOREGRESSIVE, REFERENCE, config_flags, forked, tiny_config, tiny_values

from ssd_jax import train
from ssd_jax.families.registry import family_of
from ssd_jax.training import dry_run

PAPER = """
import json, jax, ssd_jax
from ssd_jax.config.sections import check_config
from ssd_jax.training.dry_run import abstract_step

config = ssd_jax.load_config("ssdlm_paper")
config.model.layers = 2  # they are all alike
for sharded in (False, True):
    config.train.shard_weights = sharded
    step = abstract_step(check_config(config.to_dict()), 50265)
    exported = jax.export.export(jax.jit(step.function), platforms=["tpu", "cuda"])(*step.arguments)
    table = step.arguments[0].weights["word_table"]
    rows, shard = step.arguments[1].examples.tokens.shape, table.sharding.shard_shape(table.shape)
    print(json.dumps([exported.nr_devices, exported.platforms, rows, shard]))
"""


def test_the_papers_step_lowers_for_32_tpus_and_32_gpus():
    result = forked("-c", PAPER, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="32")
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == [
        [32, ["tpu", "cuda"], [32, 8, 24, 200], [50265, width]] for width in (1024, 32)
    ]


@pytest.mark.parametrize("microbatches", [1, 3])
def test_flops_match_the_closed_form(microbatches):
    rows, vocab, width, mlp, layers, length = 6, 50, 16, 24, 2, 19
    train = {"batch_size": rows, "accumulation": microbatches}
    config = tiny_config(AUTOREGRESSIVE, train=train, optimizer={"name": "adamw"})
    step = dry_run.abstract_step(config, vocab)
    layer = 4 * width**2 + 2 * width * mlp + 2 * length * width
    forward = 2 * rows * length * (layers * layer + width * vocab)
    gradient_norm = 2 * sum(x.size for x in step.arguments[0].weights.values())
    assert dry_run.step_flops(step) == pytest.approx(3 * forward + gradient_norm, rel=1e-3)


def figure(name, text):
    return float(re.search(name, text)[1].replace(",", ""))


def test_a_model_far_too_large_for_this_machine_is_planned(tmp_path):
    model = {"layers": 1, "width": 2**15, "mlp_width": 2**17}
    values = tiny_values(AUTOREGRESSIVE, model=model, optimizer={"name": "adamw"})
    flags = [*config_flags(values), "--config.train.shard_weights=true"]
    result = forked("-m", "ssd_jax.train", *flags, "--dry_run", "--devices=8", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    weights = figure(r"Parameters: ([\d,]+) at most", result.stdout)
    assert weights == pytest.approx(4 * 2**30 + 2 * 2**32 + 4096 * 2**15, rel=1e-3)
    # The weights, their average and two moments, in float32.
    state = figure(r"([\d.]+) GB is the state", result.stdout)
    assert state == pytest.approx(16 * weights / 8 / 1e9, rel=1e-3)
    assert not list(tmp_path.iterdir())


def test_a_sharded_run_gathers_the_model_only_for_samples_that_it_is_asked_for():
    sharded = {"train": {"shard_weights": True}}
    assert tiny_config(sharded).train.eval_samples == 0 < tiny_config().train.eval_samples
    config = tiny_config(AUTOREGRESSIVE, sharded, train={"eval_samples": 4}, model={"layers": 1})
    assert "gathers the whole model" in list(dry_run.report(config))[-1]


@pytest.mark.parametrize("kind", ["run", "export", "masked LM"])
def test_the_shape_of_a_pretrained_start_comes_without_its_weights(kind, run, tmp_path, tiny_judge):
    name = {"run": run, "export": tiny_judge, "masked LM": REFERENCE / "ssdlm"}[kind]
    config = tiny_config(model={"init_from": str(name), "layers": 7})
    shaped, tokenizer = family_of(config).outline(config)
    layers, vocab = {"run": (1, range(50, 99)), "export": (2, [20]), "masked LM": (2, [320])}[kind]
    assert shaped.model.layers == layers and tokenizer.vocab_size in vocab


def test_devices_needs_dry_run():
    with pytest.raises(ValueError, match="--devices goes with --dry_run"):
        train.main(["--config=quickstart", "--devices=8"])
