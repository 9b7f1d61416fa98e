"""Kernel families, their algebra, and Gram matrices."""
