"""The Transformer and its parts. Nothing here knows of diffusion."""
