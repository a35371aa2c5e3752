"""The SSD-LM paper's run: RoBERTa-large, trained further on OpenWebText.

The corpus comes from the Hub, which needs the `datasets` extra, unless `data.path` names a copy.
The paper took 6 days on 32 V100s.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.default_config()
    config.data.update(pack=True, text_unit="file", validation_fraction=0.01)
    config.data.tfds = "huggingface:skylion007__openwebtext"
    config.model.update(
        init_from="FacebookAI/roberta-large",
        layers=24,
        width=1024,
        heads=16,
        mlp_width=4096,
        max_length=200,
        norm="post",
        positions="learned",
        activation="gelu",
        dropout=0.1,
        remat=True,
    )
    config.diffusion.update(
        block_size=25,
        timesteps=5000,
        simplex_scale=5.0,
        context="bidirectional",
        all_blocks=False,
        placement="uniform",
        self_conditioning=False,
        noise="dense",
        time_init=1.0,
        next_token_weight=0.0,
        joint_projection=False,
    )
    config.optimizer.update(
        name="adamw",
        learning_rate=1e-4,
        warmup_steps=2000,
        decay="linear",
        weight_decay=0.01,
        beta2=0.999,
        clip_norm=0.0,
        ema=0.0,
    )
    # Microbatches of 24 rows, with remat, fit one 16 GB device. Neither changes a step's result.
    config.train.update(steps=100_000, batch_size=6144, rows_at_once=24, eval_samples=0)
    config.sample.update(max_new_tokens=50, stop_at_end=False, top_p=0.9)
    config.sample.update(steps=1000, placement="uniform", early_exit=0.0)
    return config
