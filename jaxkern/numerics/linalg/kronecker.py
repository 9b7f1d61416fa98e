"""The covariance K ⊗ B + I ⊗ diag(noise) of n × p values, in O(n³ + p³) (Rakitsch et al., 2013).

Eigenvectors have no derivative where eigenvalues repeat, so none is ever taken through them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.numerics.linalg import gaussian
from jaxkern.numerics.linalg.tridiagonal import Shifted
from jaxkern.numerics.poison import or_impossible
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.trees import along

_TRIDIAGONAL_FROM = 200  # rows; below that it would not repay its compilation


class Separable(NamedTuple):
    """The operator A ↦ KAB + A·diag(noise)."""

    K: Float[Array, "n n"]
    B: Float[Array, "p p"]
    noise: Float[Array, " p"]

    def times(self, A: Float[Array, "*k n p"]) -> Float[Array, "*k n p"]:
        """The operator's product."""
        return matmul(self.K, matmul(A, self.B)) + A * self.noise


class Eigenbasis(NamedTuple):
    """K = V diag(s) Vᵀ, and T with TᵀBT = diag(λ) and Tᵀdiag(noise)T = I."""

    V: Float[Array, "n n"]
    s: Float[Array, " n"]
    T: Float[Array, "p p"]
    lam: Float[Array, " p"]

    @property
    def gains(self) -> Float[Array, "n p"]:
        """The inverse's eigenvalues, or NaN if rounding hides some of the operator's."""
        values = self.s[:, None] * self.lam + 1
        clear = jnp.min(values) > 4 * jnp.finfo(values.dtype).eps * jnp.max(values)
        return jnp.where(clear, 1 / values, jnp.nan)

    def solve(self, R: Float[Array, "*k n p"]) -> Float[Array, "*k n p"]:
        """(λⱼK + I)⁻¹ times column j."""
        return matmul(self.V, matmul(self.V.T, R) * self.gains)

    def log_determinant(self) -> Float[Array, ""]:
        """That of λK + I, summed over λ."""
        return -jnp.sum(jnp.log(self.gains))

    def inverses(self) -> tuple[Float[Array, "n n"], Float[Array, " p"], Float[Array, " p"]]:
        """For Z = (λK + I)⁻¹: the sum of λZ, each tr(KZ), and each tr(Z)."""
        V, s, _, lam = self
        return (V * (self.gains @ lam)) @ V.T, s @ self.gains, jnp.sum(self.gains, axis=0)


def _decoupled(C: Separable) -> tuple[Float[Array, "p p"], Float[Array, " p"]]:
    """T and λ."""
    scale = jax.lax.rsqrt(C.noise)[:, None]
    lam, U = jnp.linalg.eigh(scale * C.B * scale.T)
    return scale * U, lam


def decompose(C: Separable) -> Eigenbasis:
    """The eigenbasis, which has no derivative."""
    C = jax.lax.stop_gradient(C)
    s, V = jnp.linalg.eigh(C.K)
    return Eigenbasis(V, s, *_decoupled(C))


def solve(C: Separable, basis: Eigenbasis, R: Float[Array, "*k n p"]) -> Float[Array, "*k n p"]:
    """C⁻¹R, with derivatives of any order."""
    inverse = lambda _, R: matmul(basis.solve(matmul(R, basis.T)), basis.T.T)  # noqa: E731
    return jax.lax.custom_linear_solve(C.times, R, inverse, symmetric=True)


def _from_factors(
    C: Separable, R: Array, T: Array, factors: Eigenbasis | Shifted, gradient: bool
) -> Any:
    """The tangent is ½⟨A, dC·A⟩ − ½ tr(C⁻¹dC) − ⟨A, dR⟩, where A = C⁻¹R."""
    A, (k, n, _) = factors.solve(R @ T) @ T.T, R.shape
    volume = n * jnp.sum(jnp.log(2 * math.pi * C.noise)) + factors.log_determinant()
    value = -0.5 * (jnp.sum(R * A) + k * volume)
    if not gradient:
        return value
    weighted, traces_with_K, traces = factors.inverses()
    slopes = Separable(
        jnp.einsum("knp,kmp->nm", A @ C.B, A) - k * weighted,
        jnp.einsum("knp,knq->pq", A, C.K @ A) - k * (T * traces_with_K) @ T.T,
        jnp.sum(A**2, axis=(0, 1)) - k * T**2 @ traces,
    )
    return value, (jax.tree.map(lambda twice: twice / 2, slopes), -A)


def _by_eigenbasis(C: Separable, R: Array, *, gradient: bool) -> Any:
    basis = decompose(C)
    return _from_factors(C, R, basis.T, basis, gradient)


def _by_tridiagonal(C: Separable, R: Array, *, gradient: bool) -> Any:
    """It equals `_by_eigenbasis`."""
    T, lam = _decoupled(C)
    return _from_factors(C, R, T, Shifted.of(C.K, lam), gradient)


def _evaluate(C: Separable, R: Array, *, gradient: bool) -> Any:
    plain, quick = (
        functools.partial(f, gradient=gradient) for f in (_by_eigenbasis, _by_tridiagonal)
    )
    with jax.default_matmul_precision("highest"):
        if len(C.K) < _TRIDIAGONAL_FROM:
            return plain(C, R)
        return jax.lax.platform_dependent(C, R, cpu=quick, default=plain)


@jax.custom_jvp
def _gradient(C: Separable, R: Array) -> tuple[Array, tuple[Separable, Array]]:
    return _evaluate(C, R, gradient=True)


@_gradient.defjvp
def _gradient_jvp(primals: Any, tangents: Any) -> Any:
    def plain(C: Separable, R: Array) -> Array:
        whole, noise = jnp.kron(C.K, C.B), jnp.tile(C.noise, len(C.K))
        return gaussian.log_density(whole[None], noise, R.reshape(len(R), -1).T)

    return jax.jvp(jax.value_and_grad(plain, (0, 1)), primals, tangents)


@jax.custom_jvp
def log_density(C: Separable, R: Float[Array, "k n p"]) -> Float[Array, ""]:
    """Σₖ log N(R[k]; 0, C), or −inf where C is singular. Second derivatives form the whole of C."""
    return or_impossible(_evaluate(C, R, gradient=False))


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> Any:
    value, slopes = _gradient(*primals)
    return or_impossible(value), along(slopes, tangents)
