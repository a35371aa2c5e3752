"""Makes an SSD-LM of a causal model, by training low-rank adapters and the denoiser's new layers.

Set `data.path` to your text, and `model.init_from` to GPT-2 or a model of the Llama family.
`model.adapter_rank=0` trains every weight instead, and needs a rate near 1e-4.
"""

from ml_collections import ConfigDict

import ssd_jax


def get_config() -> ConfigDict:
    config = ssd_jax.default_config()
    config.model.update(init_from="distilbert/distilgpt2", adapter_rank=16, max_length=128)
    # Drafts need neither, and each slows training. To write by diffusion, turn the second on.
    config.diffusion.update(self_conditioning=False, joint_projection=False)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=20)
    config.train.update(steps=1000, batch_size=8, eval_rows=64, keep_checkpoints=1, log_every=20)
    config.sample.update(verify=True, steps=16, max_new_tokens=48)
    return config
