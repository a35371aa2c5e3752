"""The later stages of the bundled `demo`, which go on from a trained SSD-LM.

Set `model.init_from` to a run of the config `e2e`. The model's card has all the commands.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.load_config("e2e")
    config.optimizer.update(learning_rate=3e-3, warmup_steps=30)
    config.train.update(steps=1400, batch_size=32, accumulation=2, seed=1, checkpoint_every=200)
    config.sample.update(steps=16, tolerance=1.15)
    config.sample.update(top_p=1.0, min_p=0.04, temperature=1.15)
    return config
