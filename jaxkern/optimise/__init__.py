"""Optimisers without constraints, and the derivatives of what they find."""
