"""Optimisation of hyperparameters."""
