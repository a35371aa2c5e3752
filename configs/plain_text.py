"""A small model of your own text, in 10 minutes. Set `data.path`, and `train.minutes` for longer.

It suits two CPU cores and a few megabytes of simple text.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.default_config()
    config.data.pack = True  # so that long documents lose nothing, and short ones waste nothing
    config.tokenizer.update(kind="bpe", vocab_size=2048)
    config.model.update(layers=3, width=128, heads=4, mlp_width=384, max_length=64)
    config.optimizer.update(learning_rate=8e-3, weight_decay=0.05, warmup_steps=50)
    config.train.update(minutes=10.0, steps=10**6, batch_size=16, log_every=100)
    config.train.update(eval_every=1000, checkpoint_every=1000, eval_rows=256)
    config.sample.update(steps=3, tolerance=0.0, top_p=1.0, min_p=0.05)
    return config
