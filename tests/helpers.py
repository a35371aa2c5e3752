import functools
import importlib.util
import json
import os
import socket
import string
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from forks import Fork

import ssd_jax
from ssd_jax.api import model_of
from ssd_jax.config.sections import TokenizerConfig, check_config
from ssd_jax.data.tokenizer_training import build_tokenizer
from ssd_jax.families.registry import network_template
from ssd_jax.guidance.gradient import BoundGuide, GuideState, LogitGuidance
from ssd_jax.guidance.guide import spec_of
from ssd_jax.guidance.projection import TokenPrediction
from ssd_jax.nn.weights import weights_of, with_weights
from ssd_jax.protocols import Example, Step
from ssd_jax.sampling.decoders.diffusion import Diffusion
from ssd_jax.sampling.loop import Limits, Rows, decode
from ssd_jax.storage.stored import StoredModel

TESTS = Path(__file__).parent
REFERENCE, CASES = TESTS / "reference", TESTS / "cases"
PAPER_DATA = Path(os.environ.get("SSD_JAX_DATA", TESTS / "absent"))  # control/ and stories/
needs_paper_data = pytest.mark.skipif(not PAPER_DATA.is_dir(), reason="needs SSD_JAX_DATA")
needs_spacy = pytest.mark.skipif(
    not importlib.util.find_spec("en_core_web_sm"), reason="needs spaCy's en_core_web_sm"
)
WORDS = "a b c d e f g h i j k l m n o p q"
VOCAB = 20  # those words, and three special tokens

ONE_LAYER = {"model": {"layers": 1}}  # for tests in which depth plays no part
# A guide is compiled for each size that the context may be trimmed to, and here there are only two.
SHORT_WINDOW = {"model": {"max_length": 5}, "diffusion": {"block_size": 2}}
SEPARATE = {"diffusion": {"joint_projection": False}}
NO_HEAD = {"diffusion": {"next_token_weight": 0.0, "joint_projection": False}}
PLAIN = {"diffusion": NO_HEAD["diffusion"] | {"self_conditioning": False}}
AUTOREGRESSIVE = {"model": {"family": "autoregressive"}}
MASKED = {"model": {"family": "masked"}, "masked": {"block_size": 4}}
DIFFUSION_LM = {"model": {"family": "diffusion-lm", "max_length": 12}, "embedding": {"size": 4}}
PAPER_EMBEDDING = {"embedding": ssd_jax.load_config("diffusion_lm_e2e_paper").embedding.to_dict()}
PUBLISHED = {
    "model": {"norm": "post", "positions": "learned", "activation": "gelu"},
    "diffusion": {
        "context": "bidirectional",
        "all_blocks": False,
        "placement": "uniform",
        "self_conditioning": False,
    },
}


def merged(*configs):
    result = {}
    for config in configs:
        for section, fields in config.items():
            result[section] = result.get(section, {}) | fields
    return result


def tiny_values(*changes, **sections):
    tiny = {
        "model": {"layers": 2, "width": 16, "heads": 2, "mlp_width": 24, "max_length": 20},
        "diffusion": {"block_size": 4},
        "sample": {"steps": 3, "max_new_tokens": 8},
    }
    return merged(tiny, *changes, sections)


def tiny_config(*changes, **sections):
    return check_config(tiny_values(*changes, **sections))


def run_config(**sections):
    """A run with dropout, Muon and EMA. A head or self-conditioning would double its compiling."""
    run = {
        "data": {"toy_documents": 200, "validation_fraction": 0.05},
        "tokenizer": {"kind": "word"},
        "model": {"layers": 1, "dropout": 0.1},
        **PLAIN,
        "optimizer": {"warmup_steps": 2, "learning_rate": 0.02},
        "train": {
            "steps": 12,
            "batch_size": 6,
            "log_every": 2,
            "eval_every": 6,
            "eval_samples": 2,
            "checkpoint_every": 4,
        },
    }
    return tiny_values(run, sections)


def random_weights(config, vocab_size=VOCAB):
    """No zeros and no small values, so that a wrong connection shows in the output."""
    rng = np.random.default_rng(0)
    shapes = weights_of(network_template(config, vocab_size))
    return {
        name: (rng.normal(size=x.shape) * 0.4 + name.endswith("scale")).astype(np.float32)
        for name, x in shapes.items()
    }


def random_network(config, vocab_size=VOCAB):
    weights = jax.device_put(random_weights(config, vocab_size))
    return with_weights(network_template(config, vocab_size), weights)


def random_model(config, tokenizer=None):
    tokenizer = tokenizer or build_tokenizer(TokenizerConfig(kind="word"), [WORDS])
    weights = random_weights(config, tokenizer.vocab_size)
    return ssd_jax.LanguageModel(StoredModel(config, tokenizer, weights))


def random_word_model(config):
    """With the treebank tokenizer, which a Diffusion-LM needs."""
    return random_model(config, build_tokenizer(TokenizerConfig(kind="treebank"), [WORDS]))


def network_of(model):
    return model_of(model).network


@jax.jit
def all_logits(network, tokens):
    return network.logits(network.encode_causally(tokens)[0])


def example(tokens, length):
    """A row of training data in which every token is scored."""
    return Example(tokens, length, jax.numpy.ones(len(tokens), bool))


def step_at(number, keys, context):
    """That denoising step of a text's first block."""
    return Step(np.int32(number), keys, context, np.zeros(len(keys), np.int32))


def take_step(sampler, cache, state, step, guidance=()):
    """One step of the sampling loop. `guidance` pairs each guidance with its state."""
    prediction = sampler.predict(cache, state, step)
    for each, its_state in guidance:
        prediction, _ = each(prediction, step, its_state)
    return sampler.transition(state, prediction, step)


def logit_guidance(guides, tokenizer=None, block_size=4, steps=1):
    blocks = types.SimpleNamespace(block_size=block_size, steps=steps, caches_context=False)
    return LogitGuidance(
        tuple(BoundGuide.for_logits(spec_of(x), tokenizer, blocks) for x in guides)
    )


def guide_states(shape, targets=None):
    """The first states of one guide, for logits of that shape."""
    return (GuideState(targets, *np.zeros((2, shape[0]), bool), np.zeros(shape, np.float32)),)


def write_block(sampler, context, seed=0):
    """The `Rows` after one block of the compiled loop."""
    decoder, size = Diffusion(sampler), sampler.block_size
    limits = Limits(seed, size, np.array([-1]), np.array([0, sampler.steps]))
    return decode(decoder, (), limits, (Rows.after(context, size), decoder.begin(context), ()))[0]


def tokenizer_of(classifier):
    return classifier._encoder.tokenizer


def guided_logits(guidance, logits, context):
    """What a `LogitGuidance` with no targets makes of these logits at the first step."""
    prediction = TokenPrediction(logits, time=1.0, projection=None, keys=None)
    step = Step(0, None, context, np.zeros(len(logits), np.int32))
    return guidance(prediction, step, guide_states(logits.shape) * len(guidance.guides))[0].logits


def write_wordpiece(folder):
    """A small uncased BERT tokenizer. Returns its size."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,!_", "the", "food", "was", "cold"]
    tokens += [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    tokens += ["##."]  # as BERT has, and never uses
    (folder / "vocab.txt").write_text("\n".join(tokens))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return len(tokens)


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def column(workdir, name):
    return [row[name] for row in read_rows(workdir / "metrics.jsonl") if name in row]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_flags(values):
    """The flags of `train` and `prepare` that give just this config."""
    config = ssd_jax.default_config()
    config.update(values)
    return ["--config=quickstart"] + [
        f"--config.{section}.{name}={value}"
        for section, fields in config.to_dict().items()
        for name, value in fields.items()
    ]


def start_python(*arguments, cwd=None, **environment):
    environment = {name: x for name, x in (os.environ | environment).items() if x is not None}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, text=True, cwd=cwd, env=environment, **pipes)


def finish(process):
    try:
        output = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def python(*arguments, **settings):
    return finish(start_python(*arguments, **settings))


def forked(*arguments, **settings):
    """As `python`, and seconds quicker, but with JAX and ssd_jax imported already."""
    return finish(Fork(*arguments, **settings))


def wrap_training_step(monkeypatch, wrap):
    """Makes `fit` call `wrap(take_step, state, rows)` for each step."""
    from ssd_jax.training import fit

    def wrapped(*arguments):
        programs = training_programs(*arguments)
        return programs._replace(take_step=functools.partial(wrap, programs.take_step))

    training_programs = fit.training_programs
    monkeypatch.setattr(fit, "training_programs", wrapped)


def wait_until(condition, *processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, finish(process).stderr
        time.sleep(0.002)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
