"""Sharded weights in one process. test_processes.py has them in several."""

import json
import re

import numpy as np
import pytest
from helpers import column, forked, run_config

import ssd_jax
from ssd_jax.storage.checksums import joint_checksum

FIT = "import json, sys, ssd_jax; ssd_jax.fit(json.loads(sys.argv[1]), sys.argv[2])"
CONFIG_FILE = "import ml_collections\ndef get_config(): return ml_collections.ConfigDict({!r})"
WITHOUT_GATHERING = """
from ssd_jax.cli.train import main
from ssd_jax.training import fit, loop

fit.stored_model = loop.stored_model = None
main()
"""
WORKING_MEMORY = """
from helpers import AUTOREGRESSIVE, tiny_config
from ssd_jax.training.dry_run import report

for layers in 2, 6:
    model = {"layers": layers, "width": 1024, "mlp_width": 4096, "max_length": 4}
    train, optimizer = {"shard_weights": True, "batch_size": 16}, {"name": "adamw"}
    print(*report(tiny_config(AUTOREGRESSIVE, model=model, train=train, optimizer=optimizer)))
"""


def on_devices(count, *arguments):
    result = forked("-c", *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(count))
    assert result.returncode == 0, result.stderr
    return result


def test_layers_are_gathered_one_at_a_time():
    """Four more layers would take twice their size again, if they were all gathered at once."""
    plans = re.findall(r"([\d.]+) GB, of which ([\d.]+)", on_devices(16, WORKING_MEMORY).stdout)
    few, many = (float(total) - float(state) for total, state in plans)
    four_layers = 4 * 12 * 1024**2 * 4 / 1e9
    assert 0 < many - few < four_layers / 2


def test_sharded_layers_train_as_whole_ones_and_a_damaged_shard_is_passed_over(tmp_path):
    train = {"steps": 4, "checkpoint_every": 2, "eval_samples": 0}
    config = run_config(model={"layers": 2, "family": "autoregressive"}, train=train)
    del config["diffusion"], config["sample"]
    ssd_jax.fit(config, tmp_path / "whole")
    config["train"]["shard_weights"] = True
    on_devices(4, FIT, json.dumps(config), run := tmp_path / "sharded")
    wanted = ssd_jax.load(tmp_path / "whole").params
    for name, array in ssd_jax.load(run).params.items():
        if not name.endswith("key.bias"):  # its gradient is only rounding, which AdamW scales up
            np.testing.assert_allclose(array, wanted[name], atol=2e-4)

    record = run / "checkpoints/4/_CHECKPOINT_METADATA"
    record.write_text(re.sub(r'("optimizer": )\d+', r"\g<1>7", record.read_text()))
    resumed = on_devices(2, FIT, json.dumps(config), run)
    assert "don't match their checksum" in resumed.stderr
    np.testing.assert_allclose(column(run, "loss"), column(tmp_path / "whole", "loss"), atol=1e-4)


def test_the_command_never_gathers_a_sharded_model(tmp_path):
    config = run_config(train={"steps": 2, "shard_weights": True})
    del config["train"]["eval_samples"]
    (file := tmp_path / "config.py").write_text(CONFIG_FILE.format(config))
    on_devices(2, WITHOUT_GATHERING, f"--config={file}", f"--workdir={tmp_path / 'run'}")
    assert column(tmp_path / "run", "step")[-1] == 2


@pytest.mark.parametrize("change", ["bit", "signs", "swap", "transpose", "rename"])
def test_the_checksum_notices(change):
    x = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
    before = joint_checksum({"a": x, "count": np.int32(3)})
    if change == "bit":
        x.view(np.uint32)[2, 3] ^= 1
    elif change == "signs":
        x[0, :2] *= -1
    x = {"swap": x[[1, 0, 2, 3, 4, 5]], "transpose": x.T}.get(change, x)
    assert joint_checksum({"b" if change == "rename" else "a": x, "count": np.int32(3)}) != before
