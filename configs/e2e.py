"""Restaurant descriptions from the E2E NLG corpus. The bundled `demo` starts from this recipe.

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
    config.optimizer.update(learning_rate=6e-3, weight_decay=0.05)
    # On a CPU, four microbatches of 16 rows run about a fifth faster than one of 64.
    config.train.update(steps=4500, batch_size=64, accumulation=4, log_every=100)
    # More steps take more calls, for text that is no better.
    config.sample.update(steps=8, max_new_tokens=80)
    return config
