"""A mean Hβ with a flat prior on β, as a wrapper round any inference method.

The columns of H go to the method as further targets. With G = HᵀC⁻¹H, the restricted likelihood
is the maximum over β and M of

    log N(y − Hβ; 0, C) − ½ tr(MᵀGM) + log det M + (q/2)(1 + log 2π),

which is reached at the generalised least-squares β and MMᵀ = G⁻¹.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.parameters import Module, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import diagonal
from jaxkern.inference.base import AtRows, Conditioned, Evidence, Fitted, Inference, Smoother
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, cholesky, inverse_root
from jaxkern.optimise.implicit import best_choice, constant


class Coefficients(Module):
    """The posterior of β: each column is N(mean, root·rootᵀ)."""

    mean: Float[Array, "q p"]
    root: Float[Array, "q q"]

    def columns(self, residual: Float[Array, "n p"], H: Float[Array, "n q"]) -> Float[Array, "n k"]:
        """The targets for a method: y − Hβ, and then HM."""
        return jnp.hstack([residual - matmul(H, self.mean), matmul(H, self.root)])

    def added_to(self, f: AtRows, H: Float[Array, "m q"]) -> AtRows:
        """The posterior of the trend and the kernel's part together, from that of `columns`."""
        (q, p), (means, variance) = self.mean.shape, f.moments()
        trend, root = matmul(H, self.mean), matmul(H, self.root) - means[:, p:]

        def sample(key: PRNGKeyArray, count: int) -> Array:
            normals = jax.random.normal(jax.random.fold_in(key, 1), (count, q, p), root.dtype)
            return f.sample(key, count)[..., :p] + trend + matmul(root, normals)

        return AtRows(
            lambda: (trend + means[:, :p], variance + jnp.sum(root**2, axis=1)),
            lambda: f.covariance() + matmul(root, root.T),
            sample,
        )


def is_identified(R: Any) -> Bool[Array, ""]:
    """Whether the matrix with this QR factor has independent columns, beyond their rounding."""
    lengths = (R**2).sum(axis=0) ** 0.5
    return (abs(R.diagonal()) > 200 * np.finfo(R.dtype).eps * lengths).all()


def with_trend(method: Inference, H: Float[Array, "n q"] | None) -> Inference:
    """The method, wrapped if there is a basis. That is zero in the rows that are left out."""
    return method if H is None else Trended(method, H)


class Trended(Inference):
    """`method`, on rows where the basis is H. Its state is that of `Coefficients.columns`."""

    method: Inference
    H: Float[Array, "n q"]

    def _holding(self, kernel: Kernel, X: Array, noise: Array) -> Self:
        return replace(self, method=self.method._holding(kernel, X, noise))

    def _least_squares(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> Coefficients:
        """β as if the rows were independent. From there, offsets and units cost no digits."""
        variance = jnp.abs(noise) + diagonal(kernel, X)
        weight = constant(jax.lax.rsqrt(jnp.where(variance > 0, variance, 1)))[:, None]
        R = jnp.linalg.qr(H := weight * constant(self.H), mode="r")
        root = unless(~is_identified(R), inverse_root(R.T) * jnp.sign(jnp.diagonal(R)))
        along = matmul((weight * constant(residual)).T, matmul(H, root)).T
        return Coefficients(matmul(root, along), root)

    def _estimate(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Coefficients:
        """The posterior of β; NaN if it has none."""
        rough, p = self._least_squares(kernel, X, residual, noise), residual.shape[1]
        columns = rough.columns(residual, self.H)
        G = matmul(columns[:, p:].T, self.method._solved(kernel, X, columns, noise))
        U = _root_of_inverse(G[:, p:])
        root = matmul(rough.root, U)
        return Coefficients(rough.mean + matmul(root, matmul(U.T, G[:, :p])), root)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        """log N(y; Hβ̂, C) − ½ log det G + (q/2) log 2π, added over the outputs."""
        held = self._holding(kernel, X, noise)
        if type(self.method)._products is not Inference._products:
            return held._at_once(kernel, X, residual, noise)
        beta = best_choice((held, kernel, X, residual, noise), solve=_estimate)
        # The method counts log det C once for each column. Scaled so, each term has its weight.
        q, p = beta.mean.shape
        share = p / (p + q)
        scales = np.sqrt(np.repeat([1, p], [p, q]) / share).astype(residual.dtype)
        evidence = held.method._evidence(kernel, X, beta.columns(residual, self.H) * scales, noise)
        volume = jnp.sum(jnp.log(jnp.diagonal(beta.root))) + q / 2 * (1 + math.log(2 * math.pi))
        return evidence._affine(share, p * volume)

    def _at_once(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        """`_evidence`, from the method's `_products`."""
        rough = self._least_squares(kernel, X, residual, noise)
        (q, p), columns = rough.mean.shape, rough.columns(residual, self.H)
        G, volume = self.method._products(kernel, X, columns, noise)  # type: ignore[misc]
        G, log_det = eliminated(G, p)
        volume += log_det - 2 * jnp.log(jnp.diagonal(rough.root)).sum() - q * math.log(2 * math.pi)
        return Evidence(or_impossible(-(jnp.trace(G) + p * volume) / 2))

    def _fitted(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Fitted:
        held = self._holding(kernel, X, noise)
        beta = held._estimate(kernel, X, residual, noise)
        return Fitted(
            held.method._condition(kernel, X, beta.columns(residual, self.H), noise), beta
        )

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Conditioned:
        return self._fitted(kernel, X, residual, noise).state

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        held = self._holding(kernel, X, noise)
        columns = held._estimate(kernel, X, residual, noise).columns(residual, self.H)
        (errors, variance), p = (
            held.method._leave_one_out(kernel, X, columns, noise),
            residual.shape[1],
        )
        # β is estimated again without each row. A row that alone determines part of it is unknown.
        kept = 1 - jnp.sum(errors[:, p:] ** 2, axis=1) / variance
        is_alone = kept <= jnp.finfo(kept.dtype).eps ** (2 / 3)
        kept = jnp.where(is_alone, 1, kept)
        errors = jnp.where(is_alone[:, None], jnp.nan, errors[:, :p] / kept[:, None])
        return errors, jnp.where(is_alone, jnp.inf, variance / kept)

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        inner = self.method._smoother(kernel, X, noise)
        rough = self._least_squares(kernel, X, jnp.zeros_like(self.H[:, :1]), noise).root
        both = with_basis(inner, matmul(self.H, rough), prior=0)[0]
        return both._replace(
            log_det=lambda: both.log_det() - 2 * jnp.sum(jnp.log(jnp.diagonal(rough)))
        )


def with_basis(
    inner: Smoother, H: Float[Array, "n q"], prior: int
) -> tuple[Smoother, Array, Array]:
    """The smoother with Hβ added, for β of this prior precision; β's root M; and C⁻¹HM."""
    explained, solved = inner.solve(H)
    U = _root_of_inverse(add_diagonal(matmul(H.T, solved), prior))
    H, left, solved = matmul(H, U), matmul(H - explained, U), matmul(solved, U)

    def solve(B: Array) -> tuple[Array, Array]:
        mean, alpha = inner.solve(B)
        beta = matmul(H.T, alpha)
        return mean + matmul(left, beta), alpha - matmul(solved, beta)

    smoother = Smoother(
        solve,
        lambda: inner.variance() + jnp.sum(left**2, axis=1),
        lambda: inner.log_det() - 2 * jnp.sum(jnp.log(jnp.diagonal(U))),
    )
    return smoother, U, solved


def eliminated(G: Float[Array, "k k"], p: int) -> tuple[Float[Array, "p p"], Float[Array, ""]]:
    """The Schur complement of all but the first p columns, and the log det of those others."""
    L = cholesky(G[p:, p:])
    w = solve_triangular(L, G[p:, :p], lower=True)
    return G[:p, :p] - matmul(w.T, w), 2 * jnp.sum(jnp.log(jnp.diagonal(L)))


def _estimate(problem: tuple) -> Coefficients:
    return Trended._estimate(*problem)


def _root_of_inverse(G: Float[Array, "q q"]) -> Float[Array, "q q"]:
    return inverse_root(cholesky((G + G.T) / 2))
