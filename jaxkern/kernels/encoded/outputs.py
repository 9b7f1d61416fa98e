"""The covariance of several correlated outputs."""

import functools
import operator
from collections.abc import Hashable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.numerics.precision import matmul


class Outputs(Kernel):
    """Σ_q k_q(x, z)·aᵀB_q b, where the last p columns hold a and b: weights on the outputs.

    A model's rows come in blocks of p, one for each output at the same point.
    """

    kernels: tuple[Kernel, ...]
    matrices: Float[Array, "q p p"]

    _is_encoded: ClassVar[bool] = True

    @property
    def count(self) -> int:
        """p."""
        return self.matrices.shape[-1]

    def __call__(self, x: Array, z: Array) -> Array:
        return self._block(self._features(x[None]), self._features(z[None]))[0, 0]

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """A model builds these rows from ones that it has checked."""
        return X

    def _features(self, X: Array) -> Any:
        points, weights = X[:, : -self.count], X[:, -self.count :]
        return tuple(k._features(k.check_inputs(points)) for k in self.kernels), weights

    def _block(self, F: Any, G: Any) -> Array:
        parts = zip(self.kernels, self.matrices, F[0], G[0], strict=True)
        terms = (k._block(f, g) * matmul(matmul(F[1], B), G[1].T) for k, B, f, g in parts)
        return functools.reduce(jnp.add, terms)

    def _diagonal(self, F: Any) -> Array:
        parts = zip(self.kernels, self.matrices, F[0], strict=True)
        terms = (k._diagonal(f) * jnp.sum(matmul(F[1], B) * F[1], axis=1) for k, B, f in parts)
        return functools.reduce(jnp.add, terms)

    def each_output(self, X: Array) -> Array:
        """A block of rows for each of X."""
        X, one_hot = X.astype(self.matrices.dtype), np.eye(self.count, dtype=self.matrices.dtype)
        return jnp.hstack([jnp.repeat(X, self.count, axis=0), jnp.tile(one_hot, (len(X), 1))])

    def points(self, X: Array) -> Array:
        """The inverse of `each_output`."""
        return X[:: self.count, : -self.count]

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        points = X[:, : -self.count], names[: -self.count]
        return functools.reduce(operator.or_, (k._coordinates(*points) for k in self.kernels))

    def _lifted(self, Z: Array) -> Array:
        return self.each_output(self.kernels[0]._lifted(Z))

    def _rescaled(self, X: Array, weights: Array) -> Array:
        return X.at[:, -self.count :].multiply(weights[:, None])

    def _markov(self) -> Any:
        raise ValueError(
            "StateSpace takes no correlated outputs. Use inference=Exact(), Iterative() or "
            "Sparse(points), or a GP for independent outputs."
        )
