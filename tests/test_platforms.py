"""The paths that only a GPU or a TPU takes, run on this device against the paths of a CPU."""

import importlib.util
import re

import jax
import numpy as np
import pytest
from helpers import (
    ONE_LAYER,
    config_flags,
    forked,
    tiny_values,
)

from benchmarks.plans import count_operations
from ssd_jax.families.simplex import sparse
from ssd_jax.utils import backend

pytestmark = pytest.mark.usefixtures("shared_shapes")
HAS_GPU_COMPILER = importlib.util.find_spec("jax_cuda12_plugin") is not None


def as_on(platform):
    return backend.planned(platform, jax.devices())


def on_each(platforms, function):
    results = []
    for platform in platforms:
        with as_on(platform):
            results.append(function())
    return results


def test_sparse_weights_are_embedded_alike_everywhere():
    rng = np.random.default_rng(0)
    table, weights = rng.normal(size=(30, 8)), rng.normal(size=(2, 3, 7))
    tokens, spread = rng.integers(30, size=weights.shape), rng.random((2, 3))
    probs = sparse.SparseProbs(tokens, weights, spread)
    wanted = ((np.eye(30)[tokens] * weights[..., None]).sum(2) + spread[..., None] / 30) @ table
    embed = jax.jit(sparse.SparseProbs.embed)
    for found in on_each(["cpu", "gpu", "tpu"], lambda: embed(probs, table, table.mean(0))):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_operations_are_counted_through_loops_and_branches():
    hlo = """HloModule m
%fused (a: f32[]) -> f32[] {
  ROOT %n = f32[] negate(%a)
}
%test (a: f32[]) -> pred[] {
  ROOT %c = pred[] fusion(%a), calls=%fused
}
%one (a: f32[]) -> f32[] {
  ROOT %c = f32[] copy(%a)
}
%two (a: f32[]) -> f32[] {
  %s = (f32[1]{0}, f32[8]{0}) all-gather-start(%a), dimensions={0}
  %d = f32[8]{0} all-gather-done(%s)
  %f = f32[] fusion(%d), kind=kLoop, calls=%fused
  ROOT %g = f32[] custom-call(%f), custom_call_target="x"
}
ENTRY %main (a: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %w = (s32[], f32[]) while(%a), condition=%test, body=%two, x={"known_trip_count":{"n":"5"}}
  %v = f32[] while(%w), condition=%test, body=%one
  ROOT %b = f32[] conditional(%i, %v, %v), branch_computations={%one, %two}
}
"""
    assert count_operations(hlo) == {"kernel": 10 + 2 + 2, "all-gather": 6, "wait": 2}


def dry_run(*flags):
    values = tiny_values(ONE_LAYER, train={"shard_weights": True})
    return forked("-m", "ssd_jax.train", *config_flags(values), *flags)


def test_a_dry_run_lowers_for_a_tpu():
    result = dry_run("--dry_run", "--accelerator=tpu", "--devices=4")
    assert "4 × tpu" in result.stdout and "lowers for a TPU" in result.stdout, result.stderr


def test_a_dry_run_compiles_for_an_h100_or_names_the_extra():
    result = dry_run("--dry_run", "--accelerator=h100", "--devices=2")
    if HAS_GPU_COMPILER:
        assert re.search(r"(?s)2 × NVIDIA H100.*GPU compiler", result.stdout)
    else:
        assert result.returncode == 1 and 'pip install ".[h100]"' in result.stderr
    assert "--accelerator goes with --dry_run" in dry_run("--accelerator=h100").stderr
