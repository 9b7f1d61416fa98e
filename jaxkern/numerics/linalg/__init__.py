"""Factorisations, solves and recursions."""
