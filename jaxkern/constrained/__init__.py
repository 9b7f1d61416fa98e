"""Optimisers with constraints, on arrays and callables."""
