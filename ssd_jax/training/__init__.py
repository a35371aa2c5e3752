"""The trainer: a pure step, and the loop round it."""
