"""Functionals, outputs and padding as further columns of X, and the kernels that read them."""
