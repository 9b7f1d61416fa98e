"""Optimisers under equalities and inequalities."""
