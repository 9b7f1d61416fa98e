"""The variational bound Σ E log p(y | f) − KL(q ‖ prior), a tile of rows at a time.

With k(Z, Z)⁻¹ = UUᵀ and A = k(X, Z) U, each latent function is f = m + Au + g, where u is standard
normal a priori and g keeps its prior. The best q(u) is the prior times a Gaussian factor
exp(a·t − ½λt²) for each row, its *site*, where t is m + Au less a fixed centre.

The terms of a `Trend` are further columns of A, whose entries of u have a flat prior.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.covariance.nystrom import whitener
from jaxkern.inference.sites.base import Latents, Seen
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import cholesky, inverse_root, squared_lengths, symmetric_product
from jaxkern.runtime.tiles import map_rows, on_cpu


class Projection(NamedTuple):
    """Aᵀ and the variance of g in some rows, for each kernel. XLA multiplies that way faster."""

    At: Float[Array, "kernels m b"]
    rest: Float[Array, "kernels b"]


class Basis(NamedTuple):
    """Each kernel, with the features of Z and their Uᵀ, whose last block is any `Trend`'s."""

    kernels: tuple[Kernel, ...]
    landmarks: tuple[Any, ...]
    whiteners: tuple[Float[Array, "m m"], ...]

    @classmethod
    def of(cls, kernels: tuple[Kernel, ...], Z: Array) -> Self:
        """The basis on these rows."""
        landmarks = features(kernels, Z)
        return cls(kernels, landmarks, tuple(U.T for U in map(whitener, kernels, landmarks)))

    def with_terms(self, root: Float[Array, "q q"]) -> Self:
        """The basis with a `Trend`, whose coefficients are this matrix times the last of u."""
        return self._replace(whiteners=tuple(block_diag(Ut, root.T) for Ut in self.whiteners))

    def project(self, rows: tuple[Any, ...], H: Array | None = None) -> Projection:
        """The projection of some rows, given each kernel's features of them and any terms."""
        At, rest = [], []
        for kernel, G, Ut, F in zip(*self, rows, strict=True):
            cross = kernel._block(G, F)
            At.append(matmul(Ut, _above_terms(cross, H)))
            rest.append(kernel._diagonal(F) - squares(At[-1][: len(cross)]))
        return Projection(jnp.stack(At), jnp.stack(rest))

    def cross(self, rows: tuple[Any, ...], H: Array | None) -> Float[Array, "kernels m b"]:
        """k(Z, X), given the same."""
        parts = zip(self.kernels, rows, self.landmarks, strict=True)
        return jnp.stack([_above_terms(kernel._block(G, F), H) for kernel, F, G in parts])


def _above_terms(cross: Float[Array, "m b"], H: Float[Array, "b q"] | None) -> Array:
    return cross if H is None else jnp.vstack([cross, H.T])


def features(kernels: tuple[Kernel, ...], X: Array) -> tuple[Any, ...]:
    """Each kernel's features of the rows."""
    return tuple(kernel._features(kernel.check_inputs(X)) for kernel in kernels)


def squares(At: Float[Array, "m b"]) -> Float[Array, " b"]:
    """The squared length of each column."""
    return jnp.sum(At**2, axis=0)


def each_latent(fn: Callable[..., Any], *arrays: Array) -> Any:
    """`fn` on the arrays' leading entries in turn. An array that has one is shared."""
    count = max(map(len, arrays))
    if count == 1:
        return jax.tree.map(lambda leaf: leaf[None], fn(*(array[0] for array in arrays)))

    def one(own: list[Any]) -> Any:
        return fn(*(a[0] if b is None else b for a, b in zip(arrays, own, strict=True)))

    return jax.lax.map(one, [array if len(array) > 1 else None for array in arrays])


def times_each(vectors: Float[Array, "k m"], M: Float[Array, "kernels m b"]) -> Float[Array, "k b"]:
    """Each latent function's vector times its matrix, which may be shared."""
    return matmul(vectors, M[0]) if len(M) == 1 else matmul(vectors[:, None], M)[:, 0]


def each_times(M: Float[Array, "kernels m b"], vectors: Float[Array, "k b"]) -> Float[Array, "k m"]:
    """The same, in the other order."""
    return matmul(M[0], vectors.T).T if len(M) == 1 else matmul(M, vectors[..., None])[..., 0]


class Gaussians(NamedTuple):
    """q: for each latent function, u is N(values, RᵀR), with a lower triangular R."""

    values: Float[Array, "k m"]
    R: Float[Array, "k m m"]

    @classmethod
    def of(cls, precision: Float[Array, "k m m"], shift: Float[Array, "k m"]) -> Self:
        """From the natural parameters; NaN unless each precision is positive definite."""

        def one(P: Array, h: Array) -> tuple[Array, Array]:
            R = inverse_root(cholesky(P)).T
            return matmul(matmul(R, h), R), R

        return cls(*each_latent(one, precision, shift))

    def divergence(self, prior: Any = 1) -> Float[Array, ""]:
        """KL(q ‖ prior), given each entry's prior precision. A flat one is 1/√(2π) high."""
        volume = jnp.sum(jnp.log(jnp.diagonal(self.R, axis1=1, axis2=2)))
        moments = jnp.sum(prior * self.values**2) + jnp.sum(prior * self.R**2)
        return (moments - self.values.size) / 2 - volume

    def marginals(self, At: Array) -> tuple[Float[Array, "b k"], Float[Array, "b k"]]:
        """The mean and variance of Au."""
        variance = each_latent(squared_lengths, self.R, At)
        return times_each(self.values, At).T, variance.T


def gathered(At: Array, shift: Float[Array, "b k"], precision: Array) -> tuple[Array, Array]:
    """Some rows' share of q's natural parameters: Aᵀdiag(precision)A, and Aᵀshift."""
    inner = each_latent(lambda At, w: symmetric_product(At * w, At), At, precision.T)
    return inner, each_times(At, shift.T)


def with_prior(inner: Float[Array, "k m m"], prior: Any = 1) -> Float[Array, "k m m"]:
    """q's precision, from a sum of the first results of `gathered`."""
    return inner + prior * jnp.eye(inner.shape[-1], dtype=inner.dtype)


def _terms(likelihood: Any, y: Seen, weight: Array, mean: Array, variance: Array) -> Array:
    # A gap's moments might overflow, and would spoil the derivative even with no weight.
    kept, shape = weight[:, None] > 0, (len(mean), *likelihood._shape)
    mean, variance = (jnp.where(kept, a, 0).reshape(shape) for a in (mean, variance))
    values = y.each(likelihood._expected, mean, jnp.where(variance < 0, 0, variance))
    return jnp.where(weight > 0, weight * values, 0)


def _in_cache(fn: Callable[..., Any], likelihood: Any, *rows: Any) -> Any:
    """`fn(likelihood, *rows)`. Rules for many latent functions have hundreds of nodes a row."""
    b, k = rows[-1].shape
    return map_rows(lambda rows: fn(likelihood, *rows), rows, 32 if k > 2 and on_cpu() else b)


def expected(likelihood: Any, y: Seen, weight: Array, mean: Array, variance: Array) -> Array:
    """Each row's weight times E log p(y | f), for moments of shape `(b, k)`."""
    return _in_cache(_terms, likelihood, y, weight, mean, variance)


def slopes(
    likelihood: Any, y: Seen, weight: Array, mean: Array, variance: Array
) -> tuple[Float[Array, " b"], Float[Array, "b k"], Float[Array, "b k"]]:
    """`expected`, its slope in the mean, and the precision that each site would ideally have."""

    def some(likelihood: Any, y: Seen, weight: Array, *moments: Array) -> tuple[Array, ...]:
        values, back = jax.vjp(lambda *f: _terms(likelihood, y, weight, *f), *moments)
        in_mean, in_variance = back(jnp.ones_like(values))
        return values, in_mean, -2 * in_variance

    return _in_cache(some, likelihood, y, weight, mean, variance)


def first_sites(latents: Latents) -> tuple[Float[Array, "n k"], Float[Array, "n k"]]:
    """The centres and precisions of a regression on rough values of f, from which q starts."""
    likelihood, y, weight = jax.lax.stop_gradient(latents.seen)
    centre, precision = likelihood._sites(y.y, **y.given)
    return centre, weight[:, None] * precision
