"""The compiled sampling loops, and the batching of prompts for them."""
