"""From E2E's attributes to a description of the restaurant: the bundled `demo-e2e`.

Downloads the official training file, unless `data.path` names a copy. Give devset.csv as
`data.validation_path`.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.load_config("e2e")
    # In E2E a name all but decides the food, and a model would learn that and not read the prompt.
    # It also has only a few dozen names, which a model would learn by heart and not copy.
    config.data.update(prompt_column="mr", swap_fields="name,near", made_up_values=0.6)
    config.data.update(prompt_dropout=0.1, pack=True)
    config.model.update(layers=4, width=128, heads=4, mlp_width=384, max_length=128)
    config.optimizer.update(learning_rate=6e-3, warmup_steps=50)
    config.train.update(steps=3000, batch_size=24, accumulation=4, best_by="bleu")
    config.train.update(eval_every=500, checkpoint_every=500, eval_rows=256)
    config.sample.update(temperature=0.0, steps=16)
    return config
