"""The covariance K ⊗ B + I ⊗ diag(noise) of n × p values, in O(n³ + p³) (Rakitsch et al., 2013).

Eigenvectors have no derivative where eigenvalues repeat, so none is ever taken through them.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.numerics.linalg import gaussian
from jaxkern.numerics.poison import or_impossible
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.trees import along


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

    def inverse_times(self, R: Float[Array, "*k n p"]) -> Float[Array, "*k n p"]:
        """The inverse's product."""
        rotated = matmul(self.V.T, matmul(R, self.T))
        return matmul(self.V, matmul(rotated * self.gains, self.T.T))


def decompose(C: Separable) -> Eigenbasis:
    """The eigenbasis, which has no derivative."""
    K, B, noise = jax.lax.stop_gradient(C)
    scale = jax.lax.rsqrt(noise)[:, None]
    (s, V), (lam, U) = jnp.linalg.eigh(K), jnp.linalg.eigh(scale * B * scale.T)
    return Eigenbasis(V, s, scale * U, lam)


def solve(C: Separable, basis: Eigenbasis, R: Float[Array, "*k n p"]) -> Float[Array, "*k n p"]:
    """C⁻¹R, with derivatives of any order."""
    inverse = lambda _, R: basis.inverse_times(R)  # noqa: E731
    return jax.lax.custom_linear_solve(C.times, R, inverse, symmetric=True)


def _value(C: Separable, basis: Eigenbasis, R: Array, A: Array) -> Array:
    volume = len(C.K) * jnp.sum(jnp.log(2 * math.pi * C.noise)) - jnp.sum(jnp.log(basis.gains))
    return -0.5 * (jnp.sum(R * A) + len(R) * volume)


@jax.custom_jvp
def _gradient(C: Separable, R: Array) -> tuple[Array, tuple[Separable, Array]]:
    """The tangent is ½⟨A, dC·A⟩ − ½ tr(C⁻¹dC) − ⟨A, dR⟩, where A = C⁻¹R."""
    V, s, T, lam = basis = decompose(C)
    A, gains = basis.inverse_times(R), len(R) * basis.gains
    slopes = Separable(
        jnp.einsum("knp,kmp->nm", A @ C.B, A) - (V * (gains @ lam)) @ V.T,
        jnp.einsum("knp,knq->pq", A, C.K @ A) - (T * (s @ gains)) @ T.T,
        jnp.sum(A**2, axis=(0, 1)) - T**2 @ jnp.sum(gains, axis=0),
    )
    return _value(C, basis, R, A), (jax.tree.map(lambda twice: twice / 2, slopes), -A)


@_gradient.defjvp
def _gradient_jvp(primals: Any, tangents: Any) -> Any:
    def plain(C: Separable, R: Array) -> Array:
        whole, noise = jnp.kron(C.K, C.B), jnp.tile(C.noise, len(C.K))
        return gaussian.log_density(whole[None], noise, R.reshape(len(R), -1).T)

    return jax.jvp(jax.value_and_grad(plain, (0, 1)), primals, tangents)


@jax.custom_jvp
def log_density(C: Separable, R: Float[Array, "k n p"]) -> Float[Array, ""]:
    """Σₖ log N(R[k]; 0, C), or −inf where C is singular. Second derivatives form the whole of C."""
    basis = decompose(C)
    return or_impossible(_value(C, basis, R, basis.inverse_times(R)))


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        value, slopes = _gradient(*primals)
    return or_impossible(value), along(slopes, tangents)
