"""The recipe of the bundled `demo`: restaurant descriptions from the E2E NLG corpus.

Downloads the official training file, unless `data.path` names a copy.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.default_config()
    config.data.url = "https://raw.githubusercontent.com/tuetschek/e2e-dataset/master/trainset.csv"
    config.data.column = "ref"
    config.tokenizer.update(kind="bpe", vocab_size=1024, tidy_spaces=True)
    config.model.update(layers=4, width=192, heads=6, mlp_width=576, max_length=48)
    config.train.update(steps=6000, batch_size=64, log_every=100, checkpoint_every=250)
    config.sample.update(steps=64, max_new_tokens=80)
    return config
