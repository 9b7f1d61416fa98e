"""A mean Hβ with a flat prior on β, through any inference method.

The columns of H go to the method as further targets. With G = HᵀC⁻¹H, the restricted likelihood
is the maximum over β and M of

    log N(y − Hβ; 0, C) − ½ tr(MᵀGM) + log det M + (q/2)(1 + log 2π),

which is reached at the generalised least-squares β and MMᵀ = G⁻¹.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.core.errors import unless
from jaxkern.core.parameters import Module
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import diagonal
from jaxkern.inference.base import Evidence, Inference
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import cholesky, inverse_root
from jaxkern.optimise.implicit import best_choice, constant


class Coefficients(Module):
    """The posterior of β: each column is N(mean, root·rootᵀ)."""

    mean: Float[Array, "q p"]
    root: Float[Array, "q q"]

    def columns(self, residual: Float[Array, "n p"], H: Float[Array, "n q"]) -> Float[Array, "n k"]:
        """The targets for a method: y − Hβ, and then HM."""
        return jnp.hstack([residual - matmul(H, self.mean), matmul(H, self.root)])

    def combined(self, H: Float[Array, "m q"], means: Float[Array, "m k"]) -> tuple[Array, Array]:
        """From a method's means of `columns`: that of f, and a root of the covariance β adds."""
        p = self.mean.shape[1]
        return matmul(H, self.mean) + means[:, :p], matmul(H, self.root) - means[:, p:]


def is_identified(R: Any) -> Bool[Array, ""]:
    """Whether the matrix with this QR factor has independent columns, beyond their rounding."""
    lengths = (R**2).sum(axis=0) ** 0.5
    return (abs(R.diagonal()) > 200 * np.finfo(R.dtype).eps * lengths).all()


def estimate(problem: tuple[Inference, Kernel, Array, Array, Array, Array]) -> Coefficients:
    """The posterior of β for (method, kernel, X, residual, noise, H); NaN if it has none."""
    method, kernel, X, residual, noise, H = problem
    # Ordinary least squares first, so that offsets and units cost the solve no digits.
    (Q, R), p = jnp.linalg.qr(constant(H)), residual.shape[1]
    T = unless(~is_identified(R), inverse_root(R.T) * jnp.sign(jnp.diagonal(R)))
    size = constant(jnp.sqrt(jnp.min(noise + diagonal(kernel, X))))
    beta = solve_triangular(R, matmul(Q.T, constant(residual)))
    columns = Coefficients(beta, T * jnp.where(size > 0, size, 1)).columns(residual, H)
    G = matmul(columns[:, p:].T, method._solved(kernel, X, columns, noise))
    U = inverse_root(cholesky((G[:, p:] + G[:, p:].T) / 2))
    root = matmul(T * jnp.where(size > 0, size, 1), U)
    return Coefficients(beta + matmul(root, matmul(U.T, G[:, :p])), root)


def restricted_evidence(problem: tuple[Inference, Kernel, Array, Array, Array, Array]) -> Evidence:
    """log N(y; Hβ̂, C) − ½ log det G + (q/2) log 2π, added over the outputs."""
    method, kernel, X, residual, noise, H = problem
    (p, q), beta = (residual.shape[1], H.shape[1]), best_choice(problem, solve=estimate)
    # The method counts log det C once for each column. Scaled so, all terms get their own weights.
    share = p / (p + q)
    scales = np.sqrt(np.repeat([1, p], [p, q]) / share).astype(H.dtype)
    evidence = method._evidence(kernel, X, beta.columns(residual, H) * scales, noise)
    volume = jnp.sum(jnp.log(jnp.diagonal(beta.root))) + q / 2 * (1 + math.log(2 * math.pi))
    return evidence._affine(share, p * volume)


def without_each_row(errors: Float[Array, "n k"], variance: Array, p: int) -> tuple[Array, Array]:
    """Leave-one-out errors and variances with β estimated again, from those of `columns`."""
    kept = 1 - jnp.sum(errors[:, p:] ** 2, axis=1) / variance
    kept = jnp.where(kept > 100 * jnp.finfo(kept.dtype).eps, kept, jnp.nan)
    return errors[:, :p] / kept[:, None], variance / kept
