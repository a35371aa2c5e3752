"""The published algorithm in PyTorch, written from the paper on transformers' RoBERTa.

It reads context and block at every step, runs the head on every position, draws dense noise on
the device, and finds the nucleus by sorting.
"""

import math
import resource
from collections.abc import Callable
from typing import Any

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from benchmarks.speed.setting import (
    BLOCK,
    CONTEXT,
    MEAN_TRAINING_CONTEXT,
    SCALE,
    TOP_P,
    Job,
    Setting,
    Shape,
    Work,
    guide_passes,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_GUIDANCE_WEIGHT = 2000.0
if DEVICE == "cuda":
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default


def _roberta(shape: Shape) -> transformers.RobertaConfig:
    return transformers.RobertaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        intermediate_size=4 * shape.width,
        max_position_embeddings=514,
        type_vocab_size=1,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )


class Denoiser(torch.nn.Module):
    def __init__(self, roberta: transformers.RobertaForMaskedLM) -> None:
        super().__init__()
        self.roberta, config = roberta, roberta.config
        self.simplex = torch.nn.Linear(config.vocab_size, config.hidden_size, bias=False)
        self.time = torch.nn.Linear(1, config.hidden_size)

    def forward(
        self,
        context: Int[Tensor, "batch context"],
        noisy: Float[Tensor, "batch block vocab"],
        time: Float[Tensor, "batch 1 1"],
    ) -> Float[Tensor, "batch block vocab"]:
        dtype = self.simplex.weight.dtype
        block = self.simplex(noisy.softmax(-1).to(dtype)) + self.time(time.to(dtype))
        embeddings = torch.cat([self.roberta.get_input_embeddings()(context), block], dim=1)
        return self.roberta(inputs_embeds=embeddings).logits[:, context.shape[1] :].float()


def add_noise(
    tokens: Int[Tensor, "batch block"], time: Float[Tensor, "batch 1 1"], vocab: int
) -> Float[Tensor, "batch block vocab"]:
    start = math.cos(1e-4 / 1.0001 * math.pi / 2)
    alpha_bar = (torch.cos((time + 1e-4) / 1.0001 * math.pi / 2) / start).square().clamp(max=1)
    clean = torch.full((*tokens.shape, vocab), -SCALE, device=tokens.device)
    clean = clean.scatter(-1, tokens[..., None], SCALE)
    return alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * SCALE * torch.randn_like(clean)


def sample_top_p(logits: Float[Tensor, "batch block vocab"]) -> Int[Tensor, "batch block"]:
    probs, order = logits.softmax(-1).sort(dim=-1, descending=True)
    cumulative = probs.cumsum(-1)
    nucleus = (probs * (cumulative - probs < TOP_P)).sum(-1, keepdim=True)
    rank = torch.searchsorted(cumulative, torch.rand_like(nucleus) * nucleus)
    return order.gather(-1, rank)[..., 0]


def _maybe_compiled(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    return torch.compile(function, mode="reduce-overhead") if compiled else function


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def sampling(setting: Setting, guided: bool = False, compiled: bool = False) -> Job:
    shape, dtype = setting.model, getattr(torch, setting.dtype)
    with torch.device(DEVICE):
        network = Denoiser(transformers.RobertaForMaskedLM(_roberta(shape)))
        network.to(dtype).eval().requires_grad_(False)
        context = torch.randint(shape.vocab, (setting.batch, CONTEXT))
        times = torch.linspace(1, 0, setting.steps + 1).view(-1, 1, 1, 1)
        times = [each.repeat(setting.batch, 1, 1) for each in times]
        if guided:
            classifier = transformers.RobertaForSequenceClassification(_roberta(setting.classifier))
            classifier.to(dtype).eval().requires_grad_(False)

    def score(logits: Tensor) -> Tensor:
        embeddings = logits.softmax(-1).to(dtype) @ classifier.get_input_embeddings().weight
        return classifier(inputs_embeds=embeddings).logits.float().log_softmax(-1)[:, 1].sum()

    def renoise(logits: Tensor, time: Tensor) -> Tensor:
        return add_noise(sample_top_p(logits), time, shape.vocab)

    predict, score, renoise = (_maybe_compiled(f, compiled) for f in (network, score, renoise))

    def run() -> None:
        noisy = SCALE * torch.randn(setting.batch, BLOCK, shape.vocab, device=DEVICE)
        for index in range(setting.steps):
            if compiled:  # a CUDA graph reuses its outputs' memory
                noisy = noisy.clone()
                torch.compiler.cudagraph_mark_step_begin()
            logits = predict(context, noisy, times[index])
            if guided:
                free = logits.detach().requires_grad_()
                logits = logits + _GUIDANCE_WEIGHT * torch.autograd.grad(score(free), free)[0]
            noisy = renoise(logits, times[index + 1])
        _wait()

    passes = [(shape.body + shape.table, CONTEXT + BLOCK), (shape.table, BLOCK)]
    return Job(run, setting.steps, Work.of(setting, *passes, *guide_passes(setting) * guided))


def training(setting: Setting, compiled: bool = False) -> Job:
    shape, length = setting.model, MEAN_TRAINING_CONTEXT
    with torch.device(DEVICE):
        network = Denoiser(transformers.RobertaForMaskedLM(_roberta(shape)))
        rows = torch.randint(shape.vocab, (setting.batch, length + BLOCK))
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)

    def loss(context: Tensor, targets: Tensor) -> Tensor:
        time = torch.rand(setting.batch, 1, 1, device=DEVICE)
        noisy = add_noise(targets, time, shape.vocab)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=setting.dtype == "bfloat16"):
            logits = network(context, noisy, time)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    loss = _maybe_compiled(loss, compiled)

    def run() -> None:
        for _ in range(setting.updates):
            torch.compiler.cudagraph_mark_step_begin()
            loss(rows[:, :length], rows[:, length:]).backward()
            optimizer.step()
            optimizer.zero_grad()
        _wait()

    passes = 3 * [(shape.body + shape.table, length + BLOCK)] + 2 * [(shape.table, BLOCK)]
    return Job(run, setting.updates, Work.of(setting, *passes), setting.batch * BLOCK)


def matrix_product(setting: Setting) -> Job:
    side = 8 * setting.model.width if DEVICE == "cuda" else 4 * setting.model.width
    matrix = torch.randn(side, side, device=DEVICE, dtype=getattr(torch, setting.dtype))

    def run() -> None:
        for _ in range(setting.updates):
            matrix @ matrix
        _wait()

    return Job(run, setting.updates, Work(2 * side**3, 0))


def memory_read(setting: Setting) -> Job:
    numbers = torch.ones(2 * setting.model.body, device=DEVICE)

    def run() -> None:
        for _ in range(setting.steps):
            numbers.sum()
        _wait()

    return Job(run, setting.steps, Work(0, numbers.nbytes))


def peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def describe() -> dict[str, str]:
    return {"device": DEVICE, "torch": torch.__version__, "transformers": transformers.__version__}
