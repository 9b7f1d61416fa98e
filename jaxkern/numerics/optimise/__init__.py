"""Optimisers, and the derivatives of their solutions."""
