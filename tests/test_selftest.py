import jax
import pytest
from helpers import ONE_LAYER, PLAIN, merged

import ssd_jax
from ssd_jax import selftest
from ssd_jax.cli import selftest_checks


def test_every_check_passes(capsys, monkeypatch):
    def quicker_to_compile(*arguments, **settings):
        config = short_run(*arguments, **settings)
        config.update(merged(PLAIN, ONE_LAYER))
        return config

    short_run = selftest_checks._short_run
    monkeypatch.setattr(selftest_checks, "_short_run", quicker_to_compile)
    selftest.main([])
    report = capsys.readouterr().out
    assert report.count("| passed |") == 6 and jax.__version__ in report


def test_a_corrupted_weight_and_a_wrong_kernel_fail(tmp_path, capsys, monkeypatch):
    model, name = ssd_jax.load("demo"), "transformer.layers.1.expand.kernel"
    corrupted = model.params | {name: model.params[name].at[3, 5].add(1.0)}
    model.with_params(corrupted).save(tmp_path / "model")  # so that its checksum is right
    attend = selftest_checks.attend
    monkeypatch.setattr(selftest_checks, "attend", lambda q, kv, m: attend(q, kv, m | True))
    with pytest.raises(SystemExit, match="2 of 2 checks failed"):
        selftest.main(["--only", "parity", "attention", f"--model={tmp_path}/model"])
    assert capsys.readouterr().out.count("| FAILED |") == 2
