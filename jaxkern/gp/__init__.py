"""Gaussian-process models and their verbs."""
