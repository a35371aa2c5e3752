"""The baseline: a left-to-right Transformer, such as GPT-2."""
