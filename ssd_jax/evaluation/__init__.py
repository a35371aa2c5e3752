"""Scores samples in the terms that the papers use."""
