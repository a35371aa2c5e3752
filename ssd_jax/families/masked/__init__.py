"""Masked diffusion: MDLM and BD3-LM."""
