"""Model families. Each supplies an `Objective` to the trainer and a `Sampler` to the loop."""
