"""The later stages of the bundled `demo`, which give a trained SSD-LM a next-token head.

Set `model.init_from` to a run of the config `e2e`. The model's card has all the commands.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.load_config("e2e")
    config.optimizer.update(learning_rate=3e-3)
    config.train.update(steps=2200, seed=1, checkpoint_every=200)
    config.sample.update(verify=True, steps=16, top_p=1.0, min_p=0.04, temperature=1.15)
    return config
