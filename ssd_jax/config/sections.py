"""Every config field, with its default, its meaning and the values that it may take.

Checks that concern one model family are in that family's `check_config` and `check_settings`.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ssd_jax.config.rules import (
    ANY,
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    between,
    changed_fields,
    one_of,
    refuse_conflicts,
    setting,
    updated,
)

DEFAULT_JUDGE = "openai-community/gpt2"
DEFAULT_DRAWS, MAX_DRAWS = 128, 10**6  # of a variational bound, for each text
DEFAULT_PARSER = "en_core_web_sm"
MAX_NEW_TOKENS, MAX_WINDOW = 2**16, 2**15
WHOLE_MATRICES = 2**17  # as a muon_panel: no matrix is wider
DENSE_UP_TO = 2048  # tokens in the vocabulary
CHAT_COLUMNS = "messages", "conversations", "conversation"
SEED = between(0, 2**32 - 1)
PLACEMENT = one_of("informative", "uniform")
DTYPE = one_of("float32", "bfloat16")
NOISE = one_of("auto", "dense", "sparse")
_TRAINING_PLACEMENT = "Draw training times uniformly, or mostly where noise makes tokens uncertain."
_SELF_CONDITIONING = "Give the network its previous prediction as a further input."


@dataclass(frozen=True)
class DataConfig:
    path: str = setting("", ANY, "The corpus: a file, a folder or a glob.")
    tfds: str = setting("", ANY, "A TFDS dataset's name or folder, used when `path` is empty.")
    split: str = setting("train", ANY, "Which split of the TFDS dataset to read.")
    url: str = setting("", ANY, "A file to download when `path` and `tfds` are empty.")
    toy_documents: int = setting(
        0, between(0, 10**6), "Size of the generated corpus that is used when no source is set."
    )
    column: str = setting("text", ANY, "The column or JSON key that holds the text.")
    text_unit: str = setting(
        "line", one_of("line", "paragraph", "file"), "What counts as a document in a text file."
    )
    pack: bool = setting(
        False, ANY, "Join the documents and cut them into full rows. If false, each starts a row."
    )
    validation_fraction: float = setting(0.02, BELOW_ONE, "Fraction of documents to hold out.")
    cache: str = setting("", ANY, "A folder for the tokens; by default, one in ~/.cache/ssd_jax.")
    format: str = setting(
        "auto",
        one_of("auto", "text", "jsonl", "json", "csv", "tsv", "attributes"),
        "What a file holds if its ending doesn't say, as .txt doesn't. auto is text, but refuses "
        "a file that opens as JSON or a table does. attributes is field : value | ...||text.",
    )
    quoting: str = setting(
        "auto",
        one_of("auto", "csv", "none"),
        "Whether double quotes enclose a table's cells (csv), or are only text (none). "
        "auto is csv for a CSV, and refuses a TSV that fits both.",
    )
    prompt_column: str = setting(
        "",
        ANY,
        "The column of prompts, or several with commas between, or the column of conversations. "
        "With it, the model learns `column` as each one's response.",
    )
    prompt_dropout: float = setting(
        0.0, BELOW_ONE, "Share of pairs that train with no prompt, which sample.cfg_scale needs."
    )
    swap_fields: str = setting(
        "",
        ANY,
        "For prompts such as name[Aromi]: fields, with commas between, whose values are replaced "
        "at random in each training prompt and its response.",
    )
    validation_path: str = setting("", ANY, "Your own held-out set: a file, a folder or a glob.")
    validation_split: str = setting("", ANY, "Your own held-out set: a split of the TFDS dataset.")
    prompt_path: str = setting("", ANY, "A text file of prompts, one for each line of `path`.")
    validation_prompt_path: str = setting("", ANY, "The same, for `validation_path`.")
    reader_version: int = setting(
        2, between(1, 2), "A run that release 0.1 or 0.2 began keeps 1, and so the text it had."
    )
    made_up_values: float = setting(
        0.0, between(0, 1), "Share of swap_fields' new values that are made up, to teach copying."
    )

    @property
    def held_out_fraction(self) -> float:
        return 0.0 if self.validation_path or self.validation_split else self.validation_fraction


@dataclass(frozen=True)
class TokenizerConfig:
    kind: str = setting(
        "bpe",
        one_of("bpe", "word", "treebank", "hub"),
        "bpe, word and treebank (words as taggers split them) are trained on the corpus. "
        "hub loads the tokenizer that `name` gives.",
    )
    name: str = setting("", ANY, "The tokenizer's Hub id or folder, when `kind` is hub.")
    vocab_size: int = setting(4096, between(4, 10**6), "Largest vocabulary of a trained tokenizer.")
    tidy_spaces: bool = setting(
        False, ANY, "A trained tokenizer merges runs of spaces, and drops those before punctuation."
    )
    min_count: int = setting(
        1, POSITIVE, "A trained tokenizer leaves out tokens that occur fewer times than this."
    )


@dataclass(frozen=True)
class ModelConfig:
    family: str = setting(
        "ssd-lm",
        ANY,
        "ssd-lm, diffusion-lm, masked, latent-classifier, autoregressive, or your own.",
    )
    layers: int = setting(4, between(1, 256), "Number of Transformer layers.")
    width: int = setting(256, between(2, 2**15), "Hidden size.")
    heads: int = setting(4, POSITIVE, "Number of attention heads.")
    mlp_width: int = setting(1024, between(1, 2**17), "Feed-forward size.")
    max_length: int = setting(
        128, between(2, MAX_WINDOW), "The window: context plus block, in tokens."
    )
    norm: str = setting("pre", one_of("pre", "post"), "pre-LayerNorm (GPT-2) or post (RoBERTa).")
    norm_epsilon: float = setting(1e-5, POSITIVE, "LayerNorm's epsilon.")
    positions: str = setting("rotary", one_of("rotary", "learned"), "Position encoding.")
    activation: str = setting(
        "gelu_tanh", one_of("gelu", "gelu_tanh", "relu", "silu"), "Nonlinearity."
    )
    dropout: float = setting(0.0, BELOW_ONE, "Dropout on embeddings, attention and residuals.")
    dtype: str = setting("float32", DTYPE, "Type of the arithmetic. Weights stay float32.")
    remat: bool = setting(False, ANY, "Recompute each layer in the backward pass, to save memory.")
    init_from: str = setting(
        "", ANY, "A pretrained model to start from. It decides the shape and the tokenizer."
    )
    base_model: str = setting("", ANY, "The base model in the card; by default, `init_from`.")
    base_license: str = setting("", ANY, "The base model's licence; by default, from its card.")
    norm_kind: str = setting("layer", one_of("layer", "rms"), "LayerNorm, or Llama's RMSNorm.")
    gated_mlp: bool = setting(False, ANY, "Gate the feed-forward layer, as Llama does.")
    biases: str = setting(
        "all", one_of("all", "qkv", "none"), "Which linear maps in the layers have a bias."
    )
    kv_heads: int = setting(0, NOT_NEGATIVE, "Heads of keys and values; 0 is as many as `heads`.")
    head_width: int = setting(0, between(0, 2**12), "The size of a head; 0 is width / heads.")
    rope_base: float = setting(10_000.0, POSITIVE, "The base of the rotary frequencies.")
    rope_factor: float = setting(1.0, POSITIVE, "Divides the rotary frequencies, for longer text.")
    rope_original_length: int = setting(
        0,
        NOT_NEGATIVE,
        "If set, rope_factor spares the frequencies that turn often in this length.",
    )
    rope_low_frequency: float = setting(1.0, POSITIVE, "Up to so many turns, it applies in full.")
    rope_high_frequency: float = setting(4.0, POSITIVE, "From so many turns, it doesn't apply.")
    tied_output: bool = setting(True, ANY, "Compute logits with the word embeddings.")
    output_head: str = setting(
        "mlm", one_of("mlm", "linear"), "A denoiser's head: RoBERTa's, or plain logits."
    )
    adapter_rank: int = setting(
        0,
        between(0, 1024),
        "Freeze the causal model of `init_from`, and train adapters of this rank and new layers.",
    )
    adapt_context: bool = setting(
        False,
        ANY,
        "SSD-LM: the adapters also act on clean text, and so change the next-token head.",
    )
    qk_norm: bool = setting(False, ANY, "Normalize each head's queries and keys, as Qwen3 does.")

    @property
    def freezes_head(self) -> bool:
        """Whether an SSD-LM's pass over clean text stays that of its base model."""
        return bool(self.adapter_rank) and not self.adapt_context

    @property
    def width_of_a_head(self) -> int:
        return self.head_width or self.width // self.heads


@dataclass(frozen=True)
class DiffusionConfig:
    """SSD-LM's diffusion on the vocabulary simplex."""

    block_size: int = setting(8, POSITIVE, "B: the number of tokens that are denoised together.")
    timesteps: int = setting(5000, between(1, 10**5), "T: the number of noise levels in training.")
    simplex_scale: float = setting(5.0, POSITIVE, "K: a token's logit is +K, and the others' -K.")
    context: str = setting(
        "causal",
        one_of("causal", "bidirectional"),
        "How context tokens attend to each other. Only a causal context can be cached.",
    )
    all_blocks: bool = setting(
        True, ANY, "Train on as many blocks as fit a row in one pass. If false, on one block a row."
    )
    placement: str = setting("informative", PLACEMENT, _TRAINING_PLACEMENT)
    self_conditioning: bool = setting(True, ANY, _SELF_CONDITIONING)
    noise: str = setting(
        "auto",
        NOISE,
        "dense noise is exact, and sparse is a faster approximation. "
        f"auto is dense for a vocabulary of up to {DENSE_UP_TO} tokens.",
    )
    time_init: float = setting(0.1, NOT_NEGATIVE, "The time layer starts uniform within ± this.")
    schedule: str = setting("cosine", ANY, "The noise schedule: cosine, sqrt, or your own.")
    next_token_weight: float = setting(
        1.0,
        NOT_NEGATIVE,
        "Weight of the next-token loss, which log_prob and verified sampling need. Unless you set "
        "it, it is 0 with a bidirectional context, and a resumed run keeps its own.",
    )
    joint_projection: bool = setting(
        True,
        ANY,
        "Train the joint projection, and a time for each position. Unless you set it, it is false "
        "with no next-token head, and a resumed run keeps its own.",
    )
    shift_labels: bool = setting(
        False,
        ANY,
        "Predict each token from the position before it, as a causal model has learnt to. Unless "
        "you set it, it is true for a frozen head with no joint projection, which only drafts.",
    )
    own_samples: bool = setting(
        False,
        ANY,
        "Train on a frozen head's own continuations of the rows, which drafts must match. Its "
        "default is as that of shift_labels, and a resumed run keeps its own of both.",
    )


@dataclass(frozen=True)
class EmbeddingConfig:
    """Diffusion-LM's diffusion on word embeddings."""

    size: int = setting(32, between(1, 2**12), "d: the dimension of a word's embedding.")
    learned: bool = setting(True, ANY, "Train the embeddings. If false, they stay random.")
    normalized: bool = setting(True, ANY, "Scale each embedding to the length √d.")
    schedule: str = setting("sqrt", ANY, "The noise schedule: sqrt, cosine, linear, or your own.")
    timesteps: int = setting(2000, between(2, 10**5), "T: the number of noise levels in training.")
    prediction: str = setting(
        "words",
        one_of("x0", "noise", "words"),
        "The network predicts x0, the noise, or word probabilities whose mean embedding is x0.",
    )
    rounding_weight: float = setting(
        1.0, NOT_NEGATIVE, "Weight of the cross-entropy of the words that the network predicts."
    )
    placement: str = setting("informative", PLACEMENT, _TRAINING_PLACEMENT)
    self_conditioning: bool = setting(True, ANY, _SELF_CONDITIONING)


@dataclass(frozen=True)
class MaskedConfig:
    """Masked diffusion."""

    block_size: int = setting(
        8, NOT_NEGATIVE, "The tokens in a block, as in BD3-LM. 0 is the whole row, as in MDLM."
    )
    fills_only: bool = setting(
        False, ANY, "`load` sets it for a masked LM such as BERT, which can't write from nothing."
    )


@dataclass(frozen=True)
class ClassifierConfig:
    """A classifier of a Diffusion-LM's noisy latents."""

    task: str = setting(
        "attribute", one_of("attribute", "pos", "span"), "What to classify. span serves trees too."
    )
    model: str = setting("", ANY, "The frozen Diffusion-LM: a run, a folder or a name.")
    attribute_column: str = setting("mr", ANY, "The column of attributes, as field[value], ...")
    labels: str = setting(
        "", ANY, "The labels, one to a line. The trainer sets them from the data."
    )
    weight: float = setting(
        1.0, POSITIVE, "Multiplies the classifier's log-probability in control."
    )
    tree_weight: float = setting(
        1.0, POSITIVE, "Replaces `weight` when the target is a whole tree."
    )


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = setting(
        "muon", one_of("muon", "adamw"), "adamw, or muon, which uses AdamW for tables and vectors."
    )
    learning_rate: float = setting(3e-3, POSITIVE, "The peak learning rate.")
    warmup_steps: int = setting(100, NOT_NEGATIVE, "Steps over which the rate rises from 0.")
    decay: str = setting(
        "linear", one_of("linear", "cosine", "none"), "How the rate falls to 0 at the last step."
    )
    weight_decay: float = setting(0.01, NOT_NEGATIVE, "Decoupled weight decay, on matrices only.")
    beta1: float = setting(0.9, BELOW_ONE, "Decay of AdamW's first moment.")
    beta2: float = setting(0.99, BELOW_ONE, "Decay of AdamW's second moment.")
    clip_norm: float = setting(1.0, NOT_NEGATIVE, "Largest global gradient norm; 0 is no limit.")
    ema: float = setting(
        0.99,
        BELOW_ONE,
        "Decay of the moving average of the weights, which sampling uses; 0 is off.",
    )
    muon_panel: int = setting(
        0,
        between(0, WHOLE_MATRICES),
        "Most rows of a matrix that Muon orthogonalizes together. Panels are a faster "
        "approximation. 0 is a quarter of a step's tokens, and at least 128; "
        "a resumed run keeps its own.",
    )


@dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(2000, between(1, 2**31 - 1), "Number of optimizer steps.")
    batch_size: int = setting(32, between(1, 2**20), "Rows per step, over all devices.")
    accumulation: int = setting(1, POSITIVE, "Microbatches to split a batch into, to save memory.")
    rows_at_once: int = setting(
        0, NOT_NEGATIVE, "Most rows in one device's microbatch; 0 is no limit."
    )
    shard_weights: bool = setting(False, ANY, "Divide weights and optimizer state among devices.")
    seed: int = setting(0, SEED, "Decides the initial weights, the batches and the noise.")
    log_every: int = setting(50, POSITIVE, "Steps between rows of metrics.")
    eval_every: int = setting(
        500, POSITIVE, "Steps between evaluations: held-out loss and samples."
    )
    eval_rows: int = setting(512, POSITIVE, "Most held-out rows to score at each evaluation.")
    eval_samples: int = setting(
        4,
        between(0, 1000),
        "Samples to draw at each evaluation. Unless you set it, it is 0 with shard_weights, since "
        "sampling needs the whole model on each device.",
    )
    checkpoint_every: int = setting(500, POSITIVE, "Steps between checkpoints.")
    keep_checkpoints: int = setting(
        3, POSITIVE, "Latest checkpoints to keep, besides the best one."
    )
    loss: str = setting("", ANY, "A loss of your own, in place of the family's.")
    best_by: str = setting(
        "loss",
        one_of("loss", "bleu", "chrf", "rouge_l"),
        "The held-out score that picks the best checkpoint. All but loss need pairs.",
    )
    eval_prompts: int = setting(256, POSITIVE, "Most held-out prompts to answer for that score.")
    minutes: float = setting(
        0.0,
        NOT_NEGATIVE,
        "A time budget, within which the learning rate decays; 0 is none. "
        "Training ends at that time or at `steps`, whichever comes first.",
    )


@dataclass(frozen=True)
class SampleConfig:
    max_new_tokens: int = setting(64, between(1, MAX_NEW_TOKENS), "Most tokens in a sample.")
    steps: int = setting(32, between(1, 10**5), "Denoising steps per block.")
    block_size: int = setting(0, NOT_NEGATIVE, "Tokens per block; 0 is the size trained with.")
    projection: str = setting(
        "auto",
        one_of("auto", "joint", "greedy", "sampling", "multi_hot"),
        "joint draws each token given those before it. The paper's three take each position alone: "
        "its best token, a draw from its nucleus, or all of that. auto is joint if the model has "
        "it, and else sampling.",
    )
    top_p: float = setting(0.9, between(0, 1), "Probability mass of the nucleus.")
    min_p: float = setting(
        0.0,
        between(0, 1),
        "Drop tokens with less than this fraction of the best one's probability.",
    )
    temperature: float = setting(1.0, between(0, 100), "Divides the logits; 0 is greedy.")
    placement: str = setting(
        "informative", PLACEMENT, "Space the steps evenly, or mostly where tokens are uncertain."
    )
    noise: str = setting(
        "auto", NOISE, "dense is exact, sparse is an approximation, and auto is as in training."
    )
    early_exit: float = setting(
        0.1,
        between(0, 1),
        "Stop denoising a block once its tokens have not changed for this fraction of the steps; "
        "0 is off.",
    )
    stop_at_end: bool = setting(True, ANY, "Stop at the end-of-text token.")
    transition: str = setting(
        "renoise",
        ANY,
        "How a step lowers the noise: renoise, Diffusion-LM's ddpm or ddim, or your own.",
    )
    eta: float = setting(0.0, between(0, 1), "Diffusion-LM: DDIM's η, from no noise to DDPM's.")
    clamp: bool = setting(False, ANY, "Diffusion-LM: move each prediction to the nearest word.")
    allow_unknown: bool = setting(False, ANY, "Diffusion-LM: allow <unk> in samples.")
    control_updates: int = setting(
        3, between(1, 1000), "Diffusion-LM: Adagrad updates of the latents at each guided step."
    )
    control_rate: float = setting(
        0.4, POSITIVE, "Diffusion-LM: the learning rate of those updates."
    )
    fluency_weight: float = setting(
        0.01, NOT_NEGATIVE, "Diffusion-LM: λ, the weight of log p(x_{t-1} | x_t) in control."
    )
    shortest_gap: int = setting(2, between(1, 2**15), "Diffusion-LM: fewest words in a gap.")
    longest_gap: int = setting(10, between(1, 2**15), "Diffusion-LM: most words in a gap.")
    verify: bool = setting(
        False, ANY, "SSD-LM: draft tokens by diffusion, and verify them with the next-token head."
    )
    next_token: bool = setting(
        False, ANY, "SSD-LM: write the text that verify writes, at one token for each network call."
    )
    draft_length: int = setting(
        0,
        between(0, 64),
        "SSD-LM: the drafted tokens that verify checks in one network call. 0 chooses the "
        "quickest, which may be none, from the device, the model and the batch.",
    )
    cfg_scale: float = setting(
        1.0, between(0, 100), "Classifier-free guidance: above 1, a response heeds its prompt more."
    )
    tolerance: float = setting(
        1.0,
        NOT_NEGATIVE,
        "A step settles tokens until their expected error (joint projection) or their entropy "
        "(unmasking=confidence) passes tolerance / √steps, in nats. Lower takes more calls.",
    )
    unmasking: str = setting(
        "ancestral",
        one_of("ancestral", "confidence"),
        "Masked: reveal the masks in a random order, or the most certain ones first.",
    )
    fast: bool = setting(
        False,
        ANY,
        "For an SSD-LM with a bidirectional context, as published: turn on every approximation "
        "that needs no retraining. It sets those of steps, placement, early_exit, noise, "
        "refresh_every and shortlist that the request doesn't give.",
    )
    refresh_every: int = setting(
        1,
        POSITIVE,
        "SSD-LM: the steps between exact passes. Those between them reuse a bidirectional "
        "context's keys and values, and any shortlist. Above 1, this is an approximation.",
    )
    shortlist: int = setting(
        0,
        NOT_NEGATIVE,
        "SSD-LM: the likeliest tokens, whose logits are all that a step computes between exact "
        "passes; 0 is all tokens. This is an approximation.",
    )


@dataclass(frozen=True)
class Config:
    """A checked config. `custom` holds the settings that a user's own family declares."""

    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    sample: SampleConfig = SampleConfig()
    embedding: EmbeddingConfig = EmbeddingConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    custom: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    masked: MaskedConfig = MaskedConfig()


SECTIONS = tuple(each.name for each in dataclasses.fields(Config) if each.name != "custom")
OF_DIFFUSION = (
    *("steps", "block_size", "placement", "noise", "early_exit", "transition", "tolerance"),
    *("fast", "refresh_every", "shortlist"),
)
FOR_DRAFTS = "shift_labels", "own_samples"
SAMPLE_SETTINGS = {field.name: field for field in dataclasses.fields(SampleConfig)}


def with_default_heads(
    config: Config, values: Mapping[str, Any], defaults: DiffusionConfig
) -> Config:
    """Takes the settings of the head and its drafts from `defaults`, unless `values` gave them."""
    given = values.get("diffusion", {})
    weight = given.get("next_token_weight", defaults.next_token_weight)
    is_joint = given.get("joint_projection", defaults.joint_projection and weight > 0)
    found = {"next_token_weight": weight, "joint_projection": is_joint}
    only_drafts = config.model.freezes_head and weight > 0 and not is_joint
    only_drafts &= not config.data.prompt_column
    found |= {x: given.get(x, getattr(defaults, x) and only_drafts) for x in FOR_DRAFTS}
    return updated(config, {"diffusion": found})


def _check_data(config: Config) -> None:
    data, has_pairs = config.data, bool(config.data.prompt_column)
    has_source = data.path or data.tfds or data.url  # an export has none
    has_own = data.validation_path or data.validation_split
    refuse_conflicts(
        {
            "data.prompt_dropout and data.swap_fields are for pairs. Set data.prompt_column.": (
                (data.prompt_dropout or data.swap_fields) and not has_pairs
            ),
            "data.made_up_values is for data.swap_fields.": (
                data.made_up_values and not data.swap_fields
            ),
            "data.prompt_column and data.column must differ, unless it holds conversations.": (
                has_source
                and not data.prompt_path
                and data.column in data.prompt_column.split(",")
                and data.column not in CHAT_COLUMNS
            ),
            "data.prompt_path needs data.path, the file of responses.": (
                data.prompt_path and not data.path
            ),
            "data.prompt_path pairs lines of text, so it takes no data.text_unit or data.format.": (
                data.prompt_path
                and (data.text_unit != "line" or data.format not in ("auto", "text"))
            ),
            "With data.prompt_path, give data.validation_path its data.validation_prompt_path.": (
                data.prompt_path and data.validation_path and not data.validation_prompt_path
            ),
            "data.validation_prompt_path goes with data.validation_path and data.prompt_path.": (
                data.validation_prompt_path and not (data.validation_path and data.prompt_path)
            ),
            "The generated corpus has no prompts. Set data.path.": (
                has_pairs and data.toy_documents and not has_source
            ),
            "Pairs need model.max_length of 4 or more.": has_pairs and config.model.max_length < 4,
            "Give data.validation_path or data.validation_split, not both.": (
                data.validation_path and data.validation_split
            ),
            "data.validation_split is a split of data.tfds, which isn't the source.": (
                data.validation_split and (data.path or not data.tfds)
            ),
            f"train.best_by={config.train.best_by} needs data.prompt_column, and held-out pairs.": (
                config.train.best_by != "loss"
                and not (has_pairs and (has_own or data.validation_fraction))
            ),
        }
    )


def check_config(values: Mapping[str, Any]) -> Config:
    """Checks each field, and then the rules between fields that hold for every family."""
    config = updated(Config(), values)
    if config.data.prompt_path and not config.data.prompt_column:  # which marks a model of pairs
        config = updated(config, {"data": {"prompt_column": "prompt"}})
    weight = float(config.diffusion.context == "causal")
    defaults = DiffusionConfig(next_token_weight=weight, shift_labels=True, own_samples=True)
    config = with_default_heads(config, values, defaults)
    if config.train.shard_weights and "eval_samples" not in values["train"]:
        config = updated(config, {"train": {"eval_samples": 0}})
    _check_data(config)
    model, tokenizer = config.model, config.tokenizer
    refuse_conflicts(
        {
            f"model.heads ({model.heads}) must divide model.width ({model.width}).": (
                model.width % model.heads and not model.head_width
            ),
            "Rotary positions need model.width / model.heads, or model.head_width, to be even.": (
                model.positions == "rotary" and model.width_of_a_head % 2
            ),
            "model.kv_heads must divide model.heads.": model.heads % (model.kv_heads or 1),
            "The model.rope_ settings need model.positions=rotary.": (
                model.positions != "rotary"
                and any(x.startswith("rope_") for x in changed_fields(model))
            ),
            "model.rope_original_length needs a rope_factor, and the two frequencies need both.": (
                (model.rope_original_length and model.rope_factor == 1)
                or (
                    not model.rope_original_length
                    and any(x.endswith("frequency") for x in changed_fields(model))
                )
            ),
            "model.rope_high_frequency must be above model.rope_low_frequency.": (
                model.rope_high_frequency <= model.rope_low_frequency
            ),
            "model.adapt_context is for adapters. Set model.adapter_rank.": (
                model.adapt_context and not model.adapter_rank
            ),
            "tokenizer.kind=hub and tokenizer.name go together: set both or neither.": (
                (tokenizer.kind == "hub") != bool(tokenizer.name)
            ),
            "tokenizer.vocab_size must be at least 258 for bpe: 256 bytes and 2 special tokens.": (
                tokenizer.kind == "bpe" and tokenizer.vocab_size < 258
            ),
            "optimizer.muon_panel is for optimizer.name=muon.": (
                0 < config.optimizer.muon_panel < WHOLE_MATRICES and config.optimizer.name != "muon"
            ),
            "train.accumulation can't be more than train.batch_size.": (
                config.train.accumulation > config.train.batch_size
            ),
        }
    )
    return config
