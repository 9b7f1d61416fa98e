"""A kernel that leaves some rows out, so that a problem keeps its shape without them."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.kernels.base import Kernel


class Masked(Kernel):
    """k(x, z)·wₓ·w_z, where the last column holds w: one for a row that counts, and else zero."""

    kernel: Kernel

    def __call__(self, x: Array, z: Array) -> Array:
        return self.kernel(x[:-1], z[:-1]) * x[-1] * z[-1]

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """A model builds these rows from ones that it has checked."""
        return X

    def _features(self, X: Array) -> Any:
        return self.kernel._features(X[:, :-1]), X[:, -1] != 0

    def _block(self, F: Any, G: Any) -> Array:
        return jnp.where(F[1][:, None] & G[1], self.kernel._block(F[0], G[0]), 0)

    def _diagonal(self, F: Any) -> Array:
        return jnp.where(F[1], self.kernel._diagonal(F[0]), 0)
