"""The benchmark's PyTorch baseline must be the published algorithm, or its ratios mean nothing."""

import numpy as np
import pytest
from helpers import REFERENCE
from safetensors.numpy import load_file
from scipy import stats

pytestmark = pytest.mark.torch
EXPECTED = np.load(REFERENCE / "expected.npz")


def test_the_baselines_steps_give_the_authors_logits(monkeypatch):
    import torch
    import transformers

    from benchmarks.speed import baseline

    tensors = load_file(REFERENCE / "ssdlm_tensors.safetensors")
    network = baseline.Denoiser(
        transformers.RobertaForMaskedLM.from_pretrained(REFERENCE / "ssdlm")
    )
    for layer, name in [(network.simplex, "embed_sum_layer"), (network.time, "timestep_layer")]:
        layer.load_state_dict({k: torch.tensor(tensors[f"{name}.{k}"]) for k in layer.state_dict()})
    noise = iter(torch.tensor(EXPECTED["greedy_noise"][0]))
    monkeypatch.setattr(torch, "randn_like", lambda _: next(noise))

    noisy, times = 5 * next(noise), torch.linspace(1, 0, 7).view(7, 1, 1, 1)
    for index, wanted in enumerate(EXPECTED["greedy_logits"][0]):
        logits = network(torch.tensor(EXPECTED["context"]), noisy, times[index]).detach()
        np.testing.assert_allclose(logits, wanted, atol=1e-4)
        noisy = baseline.add_noise(logits.argmax(-1), times[index + 1], logits.shape[-1])


def test_the_baseline_draws_from_the_nucleus():
    import torch

    from benchmarks.speed import baseline

    torch.manual_seed(0)
    probs = torch.tensor([0.03, 0.3, 0.05, 0.5, 0.12])
    counts = np.bincount(baseline.sample_top_p(probs.log().expand(1, 4000, 5))[0])
    assert counts[0] == counts[2] == 0
    assert stats.chisquare(counts[[1, 3, 4]], 4000 * np.array([30, 50, 12]) / 92).pvalue > 1e-3
