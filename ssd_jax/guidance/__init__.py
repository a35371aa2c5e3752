"""Steering: guides, which push by their gradient, and constraints, which hold exactly."""
