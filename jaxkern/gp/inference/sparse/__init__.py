"""Inference through inducing points."""
