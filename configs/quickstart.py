"""A first run: no download, and a couple of minutes on two CPU cores.

The corpus is generated: two-sentence stories, in which an animal and a thing each appear twice.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.default_config()
    config.data.toy_documents = 10_000
    config.tokenizer.kind = "word"
    config.model.update(layers=2, width=64, heads=4, mlp_width=192, max_length=32)
    config.optimizer.update(learning_rate=1e-2, warmup_steps=30)
    config.train.update(steps=1000, batch_size=32, log_every=100, eval_samples=8)
    config.sample.update(max_new_tokens=32)
    return config
