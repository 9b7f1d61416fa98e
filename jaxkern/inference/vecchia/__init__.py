"""Inference in which each row depends on a few neighbours."""
