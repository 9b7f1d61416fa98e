"""`Exact`, for correlated outputs that share one kernel and have no gaps: O(n³ + p³) time."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.arrays import along
from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense, diagonal, rows_per_tile
from jaxkern.inference.base import Conditioned, Evidence
from jaxkern.inference.exact import Exact
from jaxkern.kernels.base import Kernel
from jaxkern.linalg import gaussian
from jaxkern.runtime.tiles import map_rows

# The matrices λK + I for several λ at once, from K = QSQᵀ with a tridiagonal S.
#
# That reduction is the first third of an eigendecomposition's time. What follows is O(n) for each
# solve or determinant, and O(n²) for each inverse. Nothing here has a derivative, or runs on a TPU.


def _recurrence(factors: Array, terms: Array, *, reverse: bool) -> Array:
    """xᵢ = termsᵢ + factorsᵢ·(the x before it), along the first axis."""

    def step(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (x := row[1] + row[0] * x), x

    return jax.lax.scan(step, jnp.zeros_like(terms[0]), (factors, terms), reverse=reverse)[1]


class Shifted(NamedTuple):
    """λS + I = L diag(pivots) Lᵀ, where L has a unit diagonal and −`ratios` below it.

    The pivots are NaN if rounding hides some of the matrices' eigenvalues.
    """

    Q: Float[Array, "n n"]
    diagonal: Float[Array, "n 1"]
    below: Float[Array, "n 1"]  # it ends in a zero
    lam: Float[Array, " p"]
    pivots: Float[Array, "n p"]

    @classmethod
    def of(cls, K: Float[Array, "n n"], lam: Float[Array, " p"]) -> Self:
        """The factors, for a symmetric K."""
        reflectors, diagonal, below, taus = jax.lax.linalg.tridiagonal(K.T)
        # The reflectors leave the first row alone: one that does nothing goes before them.
        shifted = jnp.pad(reflectors.T[:-1], ((1, 0), (0, 0))).T
        Q = jax.lax.linalg.householder_product(shifted, jnp.pad(taus, (1, 0)))
        diagonal, below = diagonal[:, None], jnp.append(below, 0)[:, None]

        def eliminate(lost: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            pivot = lam * row[0] + 1 - lost
            return (lam * row[1]) ** 2 / pivot, pivot

        pivots = jax.lax.scan(eliminate, jnp.zeros_like(lam), (diagonal, below))[1]
        largest = jnp.max(lam * (diagonal + abs(below) + abs(jnp.roll(below, 1))) + 1)
        clear = jnp.minimum(jnp.min(pivots), 1) > 4 * jnp.finfo(K.dtype).eps * largest
        return cls(Q, diagonal, below, lam, jnp.where(clear, pivots, jnp.nan))

    @property
    def ratios(self) -> Float[Array, "n p"]:
        """The last row is zero."""
        return -self.lam * self.below / self.pivots

    def solve(self, R: Float[Array, "k n p"]) -> Float[Array, "k n p"]:
        """(λⱼK + I)⁻¹ times column j."""
        rotated = matmul(self.Q.T, R).swapaxes(0, 1)
        half = _recurrence(jnp.roll(self.ratios, 1, axis=0), rotated, reverse=False)
        solved = _recurrence(self.ratios, half / self.pivots[:, None], reverse=True)
        return matmul(self.Q, solved.swapaxes(0, 1))

    def log_determinant(self) -> Float[Array, ""]:
        """The sum over λ."""
        return jnp.sum(jnp.log(self.pivots))

    def inverses(self) -> tuple[Float[Array, "n n"], Float[Array, " p"], Float[Array, " p"]]:
        """For Z = (λK + I)⁻¹: the sum of λZ, each tr(KZ), and each tr(Z).

        The first is right in its symmetric part only. It is Q(2U − diag U)Qᵀ for the upper triangle
        U of Σ λ(λS + I)⁻¹, in which each entry is a ratio times the one below it.
        """
        ratios = self.ratios
        own = _recurrence(ratios**2, 1 / self.pivots, reverse=True)

        weights, before, n = self.lam * own, jnp.roll(ratios, 1, axis=0), len(own)

        def replace_row(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, sums = state
            sums = (q := rows[i]) + before[i][:, None] * sums
            return rows.at[i].set(2 * weights[i] @ sums - jnp.sum(weights[i]) * q), sums

        # Qᵀ lies in memory by rows already. XLA sees that only through a flat array.
        rows = jax.lax.optimization_barrier(self.Q.T.ravel()).reshape(n, n)
        left, _ = jax.lax.fori_loop(0, n, replace_row, (rows, jnp.zeros_like(own.T)))
        beside = ratios * jnp.roll(own, -1, axis=0)
        traces = jnp.sum(self.diagonal * own + 2 * self.below * beside, axis=0)
        return matmul(self.Q, left), traces, jnp.sum(own, axis=0)


# The covariance K ⊗ B + I ⊗ diag(noise) of n × p values, in O(n³ + p³) (Rakitsch et al., 2013).
#
# Eigenvectors have no derivative where eigenvalues repeat, so none is ever taken through them.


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


_ENTRIES = 2**22  # of the solves that the derivatives of a tile's variances take


def _separable(kernel: Any, X: Array, noise: Array) -> Separable:
    (inner,), (B,) = kernel.kernels, kernel.matrices
    return Separable(dense(inner, inner.check_inputs(kernel.points(X))), B, noise[: len(B)])


def _as_matrices(columns: Float[Array, "np k"], p: int) -> Float[Array, "k n p"]:
    return columns.T.reshape(columns.shape[1], -1, p)


def _as_columns(matrices: Float[Array, "k n p"]) -> Float[Array, "np k"]:
    return matrices.reshape(len(matrices), -1).T


def _by_solves(C: Separable, basis: Eigenbasis, cross: Array) -> Float[Array, "m p m p"]:
    """The covariance that the data explain."""
    right = cross[:, None, :, None] * C.B[:, None, :]
    return jnp.einsum("zrnq,qo,xn->xozr", solve(C, basis, right), C.B, cross)


@jax.custom_jvp
def _variances(C: Separable, basis: Eigenbasis, cross: Float[Array, "m n"]) -> Float[Array, "m p"]:
    """The diagonal of `_by_solves`."""
    return matmul(matmul(cross, basis.V) ** 2, matmul(basis.gains, matmul(basis.T.T, C.B) ** 2))


@_variances.defjvp
def _variances_jvp(primals: Any, tangents: Any) -> Any:
    def plain(C: Separable, cross: Array) -> Array:
        one = jax.vmap(lambda row: jnp.diagonal(_by_solves(C, primals[1], row[None])[0, :, 0]))
        return map_rows(one, cross, max(1, _ENTRIES // (len(C.K) * C.B.size)))

    with jax.default_matmul_precision("highest"):
        return _variances(*primals), jax.jvp(plain, primals[::2], tangents[::2])[1]


class Decomposed(Conditioned):
    """The posterior of `Kronecker`."""

    K: Float[Array, "n n"]
    eigenbasis: tuple[Array, ...]
    residual: Float[Array, "np k"]
    noise: Float[Array, " np"]

    def _parts(self, kernel: Any, X: Array) -> tuple[Separable, Eigenbasis, Array]:
        (inner,), (B,) = kernel.kernels, kernel.matrices
        cross = dense(inner, *(inner.check_inputs(kernel.points(r)) for r in (X, self.centers)))
        C = Separable(self.K, B, self.noise[: len(B)] + self.jitter * self.noise[: len(B)])
        return C, Eigenbasis(*jax.lax.stop_gradient(self.eigenbasis)), cross

    def moments(self, kernel: Any, X: Array) -> tuple[Array, Array]:
        p, weights = kernel.count, _as_matrices(self.coefficients, kernel.count)

        def tile(blocks: Array) -> tuple[Array, Array]:
            C, basis, cross = self._parts(kernel, rows := blocks.reshape(-1, X.shape[1]))
            mean = jnp.moveaxis(matmul(cross, matmul(weights, C.B)), 0, -1)
            return mean, diagonal(kernel, rows).reshape(-1, p) - _variances(C, basis, cross)

        mean, variance = map_rows(tile, X.reshape(-1, p, X.shape[1]), rows_per_tile(len(self.K)))
        return mean.reshape(len(X), -1), variance.ravel()

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        return dense(kernel, X) - _by_solves(*self._parts(kernel, X)).reshape(len(X), len(X))


class Kronecker(Exact):
    """It takes an `Outputs` kernel of one part, and noise that is the same in each block."""

    _leave_one_out = Exact._leave_one_out

    def _evidence(self, kernel: Any, X: Array, residual: Array, noise: Array) -> Evidence:
        C = _separable(kernel, X, noise)
        return Evidence(log_density(C, _as_matrices(residual, kernel.count)))

    def _condition(self, kernel: Any, X: Array, residual: Array, noise: Array) -> Any:
        C = _separable(kernel, X, noise)
        # Noise that is lost in the rounding of K ⊗ B is raised, by a share that is the jitter.
        least = 20 * jnp.finfo(noise.dtype).eps * jnp.trace(C.K) * jnp.sum(C.B.diagonal() / C.noise)
        jitter = jax.lax.stop_gradient(jnp.maximum(least - 1, 0))
        C = C._replace(noise=C.noise * (1 + jitter))
        basis = decompose(C)
        alpha = _as_columns(solve(C, basis, _as_matrices(residual, kernel.count)))
        jitter = unless(jnp.isnan(alpha).any(), jitter)
        return Decomposed(X, alpha, jitter, C.K, tuple(basis), residual, noise)

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        return self._condition(kernel, X, B, noise).coefficients
