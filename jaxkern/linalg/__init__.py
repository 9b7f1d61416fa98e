"""Factorisations and solves, on arrays and callables."""
