"""Pretrained classifiers and embedders, as guides, as rewards and as judges."""
