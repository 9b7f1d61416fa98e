"""Gaussian-process models, their verbs, and one file for each inference method."""
