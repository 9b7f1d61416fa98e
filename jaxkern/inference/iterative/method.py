"""Matrix-free inference by preconditioned conjugate gradients (Gardner et al., 2018)."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.errors import or_impossible, raise_if, unless
from jaxkern.core.parameters import replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.draws import as_draws, completed_draws
from jaxkern.covariance.matrices import Covariance, dense, multiply, product, tile_size
from jaxkern.covariance.nystrom import nugget, spread_rows, whitener
from jaxkern.covariance.solve import MEND, Preconditioner, Solver, as_share, count_field
from jaxkern.inference.base import (
    Conditioned,
    Evidence,
    Inference,
    Smoother,
    correlated_normals,
    with_noise,
)
from jaxkern.inference.iterative.cache import SIDE, Tiles, factorise, pays, variances
from jaxkern.inference.iterative.evidence import log_density
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.krylov import Iterate
from jaxkern.runtime.programs import program
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import map_rows, require_automatic, take

# Up to this many rows, draws come from a Cholesky factor of their covariance.
_DENSE_PRIOR = 4096
_DENSE_POSTERIOR = 256


def _as_choice(cache: Any) -> bool | None:
    if cache is not None and not isinstance(cache, bool | np.bool_):
        raise ValueError(f"cache is {cache!r}, but must be True, False, or None to decide by size.")
    return None if cache is None else bool(cache)


class Iterative(Solver, Inference):
    """Inference that never stores the Gram matrix: O(n²) time a step, and O(n·rank) memory.

    Systems in C = K + noise are solved by conjugate gradients, preconditioned by a Nyström
    approximation. The likelihood's log det C and its gradient are unbiased estimates from random
    probes; `diagnose` gives the standard error. Each of a few predictive variances takes a solve
    of its own, and many share a `cache`. For means alone, evaluate `posterior.mean_function`.

    All arguments are keyword-only and static. It is also the `solver` of `kernel_ridge`.

    Attributes:
        seed: Fixes the probes and the preconditioner, so the same call gives the same number.
        tol: The relative residual ‖b − Ca‖ / ‖b‖ to reach. By default it is 1e-5, and 1e-3 for
            the likelihood; in float32, 1e-3 and 1e-2.
        max_steps: The limit on the steps of one solve.
        throw: Whether a failed solve raises `ConvergenceError`. Otherwise `diagnose` tells of
            it, the likelihood is −inf, and predictions, draws and derivatives are NaN.
        rank: The rank of the preconditioner. A higher one takes fewer steps and lowers the
            standard error, for O(n·rank²) time. By default it is 1,000; but a solve of more than
            12,000 rows takes n/12, as far as that fits in 2²⁶ numbers.
        mesh: A `jax.sharding.Mesh`, between all of whose devices the work is split.
        probes: How many random vectors estimate the log-determinant.
        variance_tol: A predictive variance is never too small, and too large by at most this
            share. The covariance of draws at many rows is right to within this share of a new
            observation's variance, or under the prior, of a tenth of the mean variance.
        cache: Whether variances come from a Cholesky factor of n²/2 numbers, exact to rounding.
            By default `predict` builds one for its own call, if it has more than 256 and n/100
            rows, no mesh, and four times that memory. With True, `condition` builds it and the
            posterior keeps it. With False, memory is always linear.

    Example:
        ```python
        X = jnp.linspace(0, 10, 300)
        gp = jk.GP(jk.Matern32(), noise_variance=0.01, inference=jk.Iterative(rank=50))
        prediction = jk.predict(jk.condition(gp, X, jnp.sin(X)), [2.5, 11.0])
        ```
    """

    probes: int = count_field(15, "probes", 2)
    variance_tol: float = eqx.field(
        static=True,
        default=0.01,
        kw_only=True,
        converter=functools.partial(as_share, name="variance_tol"),
    )
    cache: bool | None = eqx.field(static=True, default=None, kw_only=True, converter=_as_choice)

    _is_estimate: ClassVar[bool] = True

    def _check_problem(self, kernel: Kernel, X: Array, noise: Callable[[], Any]) -> None:
        require_automatic(X, self.mesh)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> "Estimate":
        C = Covariance(kernel, kernel._features(X), noise)
        return Estimate(*log_density(self, C, residual, self.probes), self)

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> "Solved":
        alpha, report = self._solve(kernel, X, noise, residual)
        factor = factorise(Covariance(kernel, kernel._features(X), noise)) if self.cache else None
        return Solved(X, alpha, jnp.zeros((), noise.dtype), kernel, noise, report, self, factor)

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        A, report = self._solve(kernel, X, noise, B)
        return unless(~report.converged, A)

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        C = Covariance(kernel, kernel._features(X), noise)
        P = self._preconditioner(C)

        def solve(B: Array) -> tuple[Array, Array]:
            A = _solve(C, P, B, self)  # the mean follows from it, so the two agree however loose
            return multiply(C._replace(noise=0 * noise), A, self.mesh), A

        return super()._smoother(kernel, X, noise)._replace(solve=solve)

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        if len(X) <= _DENSE_PRIOR:
            return super()._sample_prior(key, kernel, X, count, p)
        # The fine structure of a rough draw is a small part of its variance.
        scale = 0.1 * jnp.mean(kernel._diagonal(kernel._features(X)))
        return as_draws(self._draw(key, kernel, X, count * p, scale), count)

    def _draw(self, key: PRNGKeyArray, kernel: Kernel, X: Array, k: int, scale: Array) -> Array:
        """k columns from N(0, K), with a covariance that is right to `variance_tol`·scale."""
        F, rows = kernel._features(X), spread_rows(len(X), self._rank, self.seed)
        G, (first, second) = take(F, rows), jax.random.split(key)
        return completed_draws(
            first,
            kernel,
            F,
            (G, whitener(kernel, G)),
            jax.random.normal(second, (len(rows), k), scale.dtype),
            accuracy=self.variance_tol * scale,
            max_steps=self.max_steps,
            mesh=self.mesh,
        )


class Estimate(Evidence):
    """The likelihood of `Iterative`."""

    standard_error: Float[Array, ""]
    report: Report
    method: Iterative

    def checked(self) -> Array:
        return self.method._checked(self._usable(), self.report)

    def for_fitting(self) -> tuple[Array, Array]:
        return self._usable(), self.standard_error

    def _affine(self, factor: float, shift: Any) -> Self:
        return replace(super()._affine(factor, shift), standard_error=factor * self.standard_error)

    @program
    def _usable(self) -> Array:
        return or_impossible(unless(~self.report.converged, self.value))


class Solved(Conditioned):
    """The posterior of `Iterative`. It holds O(n) numbers, unless it keeps a `factor`."""

    kernel: Kernel
    noise: Float[Array, " n"]
    report: Report
    method: Iterative
    factor: Tiles | None = None

    @property
    def converged(self) -> Array:
        return self.report.converged & ~jnp.isnan(self.jitter)

    def _system(self) -> tuple[Covariance, Preconditioner]:
        C = Covariance(self.kernel, self.kernel._features(self.centers), self.noise)
        return C, self.method._preconditioner(C)

    def solve(self, B: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """(K + noise)⁻¹B, or NaN if the solve fails."""
        return _solve(*self._system(), B, self.method)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        return self.solve(with_noise(key, values, self.noise + self.jitter))

    def _solved_variances(self, kernel: Kernel, X: Array) -> Array:
        (C, P), centers = self._system(), kernel._features(self.centers)

        def tile(rows: Any) -> Array:
            problem = C, kernel._block(centers, rows), kernel._diagonal(rows)
            return _variance(problem, P, method=self.method)

        return map_rows(tile, kernel._features(X), tile_size() // 4)

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        may_build = self.method.cache is None and self.method.mesh is None
        if self.factor is not None or may_build and pays(len(self.noise), len(X), self.noise.dtype):
            variance = _cached_variances(self, kernel, X)
        else:
            variance = self._solved_variances(kernel, X)
        return product(kernel, X, self.centers, self.coefficients), variance

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        (C, P), centers = self._system(), kernel._features(self.centers)

        def tile(rows: Any) -> tuple[Array, Array]:
            cross = kernel._block(centers, rows)
            A = _solve(C, P, cross, self.method)
            return A.T, (2 * cross - multiply(C, A, self.method.mesh)).T

        # The covariance of f − Aᵀy, which is positive semi-definite whatever the error in A.
        A, B = map_rows(tile, kernel._features(X), tile_size() // 4)
        explained = matmul(A, B.T)
        return dense(kernel, X) - 0.5 * (explained + explained.T)

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        is_part = jax.tree.structure(kernel) != jax.tree.structure(self.kernel)  # type: ignore
        if len(X) <= _DENSE_POSTERIOR or is_part or kernel._is_encoded:
            mean = product(kernel, X, self.centers, self.coefficients)
            p, covariance = mean.shape[1], self.covariance(kernel, X)
            return mean + correlated_normals(key, covariance, kernel, X, count, p)
        # Matheron's rule: a draw from the prior, moved by the posterior mean of its own misfit.
        (n, p), (first, second) = self.coefficients.shape, jax.random.split(key)
        both = jnp.vstack([self.centers, X])
        prior = self.method._draw(first, kernel, both, count * p, jnp.min(self.noise))
        normals = jax.random.normal(second, (n, count * p), prior.dtype)
        misfit = self.solve(prior[:n] + jnp.sqrt(self.noise)[:, None] * normals)
        weights = jnp.tile(self.coefficients, (1, count)) - misfit
        return as_draws(prior[n:] + product(kernel, X, self.centers, weights), count)

    def checked(self) -> "Solved":
        return self.method._checked(self, self.report)

    def checked_values(self, values: Array) -> Array:
        if not self.method._raises(values):
            return values
        message = f"A solve for the posterior's variances or draws did not converge. {MEND}"
        return raise_if(values, jnp.isnan(values).any(), message)


def _solve(C: Covariance, P: Preconditioner, B: Array, method: Iterative) -> Array:
    A, report = method._solve_with(C, P, B)
    return unless(~report.converged, A)


@eqx.filter_custom_jvp
def _variance(problem: Any, P: Preconditioner, *, method: Iterative) -> Array:
    """prior − kᵀC⁻¹k for each column k, from above and to within `variance_tol`, or NaN.

    For any a, with r = k − Ca, prior − aᵀ(k + r) exceeds it by rᵀC⁻¹r. And C is at least the
    noise, and at least min(noise / D)·P, which gives two bounds on that excess.
    """
    C, cross, prior = problem
    # In units of the prior, whose squares stay in range.
    unit = jnp.sqrt(jnp.where(prior > 0, prior, 1))
    cross, prior = cross / unit, prior / unit**2
    # Without noise there is no bound, and C's eigenvalues are taken to exceed their rounding.
    noise, eps = jnp.where(C.noise == 0, P.floor, C.noise), jnp.finfo(prior.dtype).eps
    least = jnp.min(noise / P.diagonal)
    rounding = jnp.where(jnp.any(C.noise == 0), nugget(prior.dtype), 32 * eps)

    def above(now: Iterate) -> Array:
        return prior - jnp.sum(now.solution * (cross + now.residual), axis=0)

    def accurate(now: Iterate, margin: float) -> Array:
        plain = jnp.sum(now.residual**2 / noise[:, None], axis=0)
        excess = jnp.minimum(jnp.minimum(plain, jnp.abs(now.energy) / least), jnp.abs(above(now)))
        return excess <= margin * jnp.maximum(method.variance_tol * (above(now) - excess), rounding)

    A, R, *_ = method._iterate(C, P, cross, lambda now, _: accurate(now, 0.8))
    last = Iterate(A, R, jnp.sum(R * P.solve(R, method.mesh), axis=0))
    return jnp.where(accurate(last, 1), above(last) * unit**2, jnp.nan)


@_variance.def_jvp
def _variance_jvp(primals: Any, tangents: Any, *, method: Iterative) -> tuple[Array, Array]:
    # A derivative's error is of first order in the solve's, so it takes one to the full `tol`.
    def plain(problem: Any) -> Array:
        C, cross, prior = problem
        return prior - jnp.sum(cross * _solve(C, primals[1], cross, method), axis=0)

    return _variance(*primals, method=method), eqx.filter_jvp(plain, primals[:1], tangents[:1])[1]


@eqx.filter_custom_jvp
def _cached_variances(state: Solved, kernel: Kernel, X: Array) -> Array:
    """`_solved_variances` by a factor. Where there is none, as without noise, it solves."""
    L = factorise(state._system()[0]) if state.factor is None else state.factor
    tile = functools.partial(variances, L, kernel, kernel._features(state.centers))
    return jax.lax.cond(
        jnp.isnan(L[-1, -1, -1]),
        lambda: state._solved_variances(kernel, X),
        lambda: map_rows(tile, kernel._features(X), SIDE),
    )


@_cached_variances.def_jvp
def _cached_variances_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    change = eqx.filter_jvp(Solved._solved_variances, primals, tangents)[1]
    value = _cached_variances(*primals)
    return value, jnp.zeros_like(value) if change is None else change
