"""Times sampling and training against the published algorithm in PyTorch."""
