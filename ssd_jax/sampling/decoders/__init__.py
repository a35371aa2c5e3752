"""The decoders, which write the next tokens of a batch: by diffusion, or by next-token rounds."""
