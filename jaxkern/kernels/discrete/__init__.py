"""Kernels on nodes, categories and tokens."""
