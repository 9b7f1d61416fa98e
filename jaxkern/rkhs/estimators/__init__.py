"""Kernel machines that are fitted to rows of data."""
