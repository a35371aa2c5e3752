"""The README.md of an exported folder, in the form that the Hub shows as a model card."""

from ssd_jax._config import SSD_LM
from ssd_jax.storage.stored import StoredModel


def export_card(model: StoredModel) -> str:
    network, diffusion = model.config.model, model.config.diffusion
    title, tags, rows = "An autoregressive language model", "jax", ""
    if network.family == SSD_LM:
        title = "A simplex diffusion language model: SSD-LM (arXiv 2210.17432)"
        tags = "diffusion, ssd-lm, jax"
        rows = f"""\
| Block | {diffusion.block_size} tokens, after a {diffusion.context} context |
| Self-conditioning | {"yes" if diffusion.self_conditioning else "no"} |
"""
    return f"""\
---
library_name: ssd_jax
pipeline_tag: text-generation
tags: [{tags}]
---

# {title}

Exported by `ssd_jax`. Sample from it with its folder or its Hub id:

```bash
python -m ssd_jax.sample --model FOLDER_OR_ID --prompt "The"
```

| | |
|---|---|
| Weights | {sum(x.size for x in model.weights.values()):,} |
| Backbone | {network.layers} layers of width {network.width}, with {network.heads} heads |
| Vocabulary | {model.tokenizer.vocab_size:,} tokens |
| Window | {network.max_length} tokens |
{rows}
The export doesn't know the licence of these weights, or of the text that they were trained on.
"""


def transformers_card(model_type: str) -> str:
    return f"""\
---
library_name: transformers
---

# A {model_type} model

Converted to safetensors by `ssd_jax`, in the layout that it came in.
The licence of the original applies.
"""
