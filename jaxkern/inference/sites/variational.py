"""The Gaussian that is closest to the posterior (Opper and Archambeau, 2009).

One latent function goes through sites, over any method. Inducing points, several latent functions
and dense likelihoods that may not be log-concave go through the tiled solver, whose precisions
need not be those of any noise.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.errors import unless
from jaxkern.core.frames import Schema
from jaxkern.core.parameters import Parameter, Role, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import diagonal
from jaxkern.covariance.nystrom import as_landmarks, nugget, spread_rows
from jaxkern.inference.base import TOO_LARGE, Conditioned, Fitted, Inference
from jaxkern.inference.exact import Exact
from jaxkern.inference.sites.base import (
    Approximation,
    Latents,
    Limits,
    Outcome,
    Searched,
    Seen,
    following,
)
from jaxkern.inference.sites.bound import Basis, expected, first_sites
from jaxkern.inference.sites.search import Marginals, Regression, Sites, search
from jaxkern.inference.sites.tiled import Found, Tiled, optimum
from jaxkern.inference.sparse import Induced, Sparse, as_inducing_points
from jaxkern.inference.state_space.method import StateSpace
from jaxkern.inference.trend import Coefficients, Trended
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.observe.kernels import Outputs
from jaxkern.optimise.implicit import best_choice
from jaxkern.runtime import status
from jaxkern.runtime.memory import require_memory
from jaxkern.runtime.pinning import schema_field
from jaxkern.runtime.tiles import as_mesh, from_tiles, require_automatic

T = TypeVar("T")

_LOST = 0.1  # the rounding error, in nats for each row, past which a result is refused
_FAILED = (
    "The search for the optimum of Variational's bound has failed. If it ran out of steps, raise "
    "max_steps or tol, or fit the model first: a prior that is far from the data's scale takes the "
    "most, and a Trend has no optimum if its terms separate the labels. Otherwise the kernel or "
    "the log_density is not finite on these data, or the counts times the kernel's variance exceed "
    "the precision: work in float64."
)
_SWAMPED = (
    "Variational's bound is lost in rounding: the counts, or the likelihood's precision, times the "
    "kernel's variance are too large. Use a ConstantMean and a smaller variance, or work in "
    "float64."
)
_NOT_CONCAVE = (
    "The likelihood's logarithm is not concave in f, which takes StateSpace() on a sum of Matérn "
    "kernels, or else inference=Variational() or Variational(points). Use one of those."
)
_MESSAGES = (
    (status.INFEASIBLE, _SWAMPED),
    (status.NON_FINITE, _FAILED),
    (status.OUT_OF_STEPS, _FAILED),
    (status.STALLED, _NOT_CONCAVE),
)


def independence(kernels: int, count: int, dtype: Any) -> Array:
    """The matrices of `Outputs` for latent functions that share one kernel or have one each."""
    eye = np.eye(count, dtype=dtype)
    return jnp.asarray(eye[None] if kernels == 1 else eye[:, None] * eye)


class Independent(Conditioned):
    """The posterior of `Variational` for k latent functions: an `Induced` for each."""

    whiteners: Float[Array, "kernels m m"]
    root: Float[Array, "k m m"]
    values: Float[Array, "k m"]

    def _each(self, fn: Callable[..., Any], kernel: Any, X: Array, *own: Array) -> Any:
        """`fn(state, kernel, points, *own)` for each latent function, stacked."""
        count, found = len(self.root) // len(kernel.kernels), []
        for i, (part, U) in enumerate(zip(kernel.kernels, self.whiteners, strict=True)):
            Z, points = (part.check_inputs(kernel.points(rows)) for rows in (self.centers, X))

            def one(root: Array, v: Array, *own: Array, at: Any = (part, points, Z, U)) -> Any:
                return fn(Induced(at[2], v, self.jitter, at[3], root, v), *at[:2], *own)

            arrays = self.root, self.values[..., None], *own
            found.append(jax.vmap(one)(*(a[i * count : (i + 1) * count] for a in arrays)))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *found)

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        mean, variance = self._each(Induced.moments, kernel, X)
        return mean[..., 0].T.reshape(-1, 1), variance.T.ravel()

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        each = self._each(Induced.covariance, kernel, X)
        eye = np.eye(len(each), dtype=each.dtype)
        return (each.transpose(1, 0, 2)[..., None] * eye[:, None]).reshape(len(X), len(X))

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        def one(state: Induced, kernel: Kernel, points: Array, key: PRNGKeyArray) -> Array:
            return state.sample(key, kernel, points, count)[..., 0]

        draws = self._each(one, kernel, X, jax.random.split(key, len(self.root)))
        return draws.transpose(1, 2, 0).reshape(count, -1, 1)

    checked = Induced.checked


def _tolerance(limits: Limits, dtype: Any, hint: Any) -> float:
    # The bound's error is of second order in q's, so the steps of a fit need fewer digits.
    return limits.tol or (1e-7 if dtype == jnp.float64 and hint is None else 1e-4)


def _directly(problem: Any, *, solve: Callable[[Any], T]) -> T:
    return solve(problem)


class _BySites(NamedTuple):
    """The optimum, as a regression on sites."""

    problem: Regression
    sites: Sites
    f: Marginals
    outcome: Outcome

    @classmethod
    def of(
        cls, latents: Latents, method: Inference, limits: Limits, hint: Any, choose: Any
    ) -> "_BySites":
        is_concave = latents.likelihood._is_log_concave
        signed = None if is_concave else method._signed(latents.kernels[0], latents.X)
        if is_concave is False and signed is None:
            raise ValueError(_NOT_CONCAVE)
        problem = Regression.of(latents, signed or method, at_mode=False, signed=signed is not None)
        start = problem.first
        if hint is not None:
            start = Sites(*jnp.where(jnp.isnan(hint).any(), jnp.stack(start), hint[..., 0]))
        limits = limits._replace(tol=_tolerance(limits, problem.mean.dtype, hint))
        return cls(
            problem, *choose((problem, start), solve=functools.partial(_best_sites, limits=limits))
        )

    def bound(self, hint: Any) -> Searched:
        """The evidence of the sites, plus Σ E[log p − log site]."""
        problem, (targets, precision), f = self.problem, self.sites, self.f
        value, error = problem.method._evidence(*problem.arguments(self.sites)).for_fitting()
        misfit = precision * ((targets - f.mean) ** 2 + f.variance)
        terms = expected(*problem.seen, f.mean[:, None], f.variance[:, None])
        value += jnp.sum(terms + (misfit - jnp.log(jnp.abs(precision) / (2 * math.pi))) / 2)
        return self.outcome.evidence(
            value, error, hint=None if hint is None else jnp.stack(self.sites)[..., None]
        )

    def fitted(self) -> Fitted:
        return self.problem.method._fitted(*self.problem.arguments(self.sites))

    def cavities(self) -> tuple[Array, Array]:
        return self.problem.cavities(self.sites, self.f)


def _best_sites(
    given: tuple[Regression, Sites], *, limits: Any
) -> tuple[Sites, Marginals, Outcome]:
    held, start = jax.lax.stop_gradient(given)
    point, report = search(held, start, limits.tol, limits.max_steps)
    if not held.signed:
        curves_up = jnp.min(point.curvature * point.variance) < -1e-3
        report = replace(report, status=jnp.where(curves_up, status.STALLED, report.status))
    outcome = Outcome(report, _MESSAGES, limits.throw)
    outcome = outcome.unless(held.rounding(point) > _LOST, status.INFEASIBLE)
    f = Marginals(held.mean + point.shift, point.variance)
    natural = jnp.stack([point.a + point.precision * held.offsets(f), point.precision])
    (a, precision), f = following(given[0], natural, f, report.converged)
    return Sites(held.first.targets + a / precision, precision), f, outcome


class _ByTiles(NamedTuple):
    """The optimum, as a Gaussian on the whitened values at some rows Z (Hensman et al., 2015)."""

    latents: Latents
    Z: Array
    basis: Basis
    tiled: Tiled
    sites: Array
    found: Found
    outcome: Outcome

    @classmethod
    def of(
        cls,
        latents: Latents,
        points: Any,
        mesh: Mesh | None,
        limits: Limits,
        hint: Any,
        choose: Any,
    ) -> "_ByTiles":
        X, n = latents.X, len(latents.X)
        Z = (
            X[spread_rows(n, n, 0)]
            if points is None
            else as_landmarks(latents.kernels[0], points, X)
        )
        basis = Basis.of(latents.kernels, Z)
        if latents.H is not None:
            noise = 1 / first_sites(latents)[1][:, 0]
            rough = Trended(Exact(), latents.H)._least_squares(
                latents.kernels[0], X, latents.mean, noise
            )
            basis = basis.with_terms(rough.root)
        tiled, start = Tiled.of(latents, basis, mesh)
        if hint is not None:
            hint = jnp.pad(hint, ((0, 0), (0, start[0, ..., 0].size - n), (0, 0)))
            start = jnp.where(jnp.isnan(hint).any(), start, hint.reshape(start.shape))
        tol = _tolerance(limits, start.dtype, hint)
        solve = functools.partial(optimum, tol=tol, max_steps=limits.max_steps)
        sites, found, report = choose((tiled, start), solve=solve)
        # What the landmarks' nugget and rounding cost a row: shares of λ times f's variance.
        prior = jnp.stack([diagonal(k, k.check_inputs(X)) for k in latents.kernels], axis=1)
        share = jnp.finfo(start.dtype).eps + nugget(start.dtype) / 2 * min(1, len(Z) / n)
        cost = share * jnp.sum(jnp.abs(from_tiles(sites[1], n, mesh)) * prior)
        outcome = Outcome(report, _MESSAGES, limits.throw)
        outcome = outcome.unless(cost > _LOST * jnp.sum(latents.weight), status.INFEASIBLE)
        return cls(latents, Z, basis, tiled, sites, found, outcome)

    def bound(self, hint: Any) -> Searched:
        if hint is not None:
            hint = self.sites.reshape(2, -1, hint.shape[2])[:, : hint.shape[1]]
        # A flat prior has a height of one in a Trend's own coefficients.
        scales = jnp.diagonal(self.basis.whiteners[0])[len(self.Z) :]
        height = jnp.sum(jnp.log(math.sqrt(2 * math.pi) * scales))
        return self.outcome.evidence(self.tiled.bound(self.found.q) + height, hint=hint)

    def _of_one(self) -> Fitted:
        """The posterior of one latent function: of any Trend, and of the rest given that."""
        m, latents, U = len(self.Z), self.latents, self.basis.whiteners[0].T
        values, root, trend = self.found.q.values.T, self.found.q.R[0].T, None
        if latents.H is not None:
            trend = Coefficients(matmul(U[m:, m:], values[m:]), matmul(U[m:, m:], root[m:, m:]))
        U, values = U[:m, :m], jnp.hstack([values[:m], -root[:m, m:]])
        state = Induced(self.Z, matmul(U, values), jnp.zeros((), U.dtype), U, root[:m, :m], values)
        return Fitted(state.having_seen(latents.kernels[0], latents.X, latents.weight > 0), trend)

    def fitted(self) -> Fitted:
        if len(self.found.q.values) == 1:
            return self._of_one()
        values, root, U = self.found.q.values, self.found.q.R.mT, jnp.stack(self.basis.whiteners).mT
        weights, jitter = (
            matmul(U, values[..., None])[..., 0].T.reshape(-1, 1),
            jnp.zeros((), U.dtype),
        )
        kernels = self.latents.kernels
        centers = Outputs(kernels, independence(len(kernels), len(values), U.dtype)).each_output(
            self.Z
        )
        return Fitted(Independent(centers, weights, jitter, U, root, values))

    def cavities(self) -> tuple[Array, Array]:
        tiled, (a, precision), found = self.tiled, self.sites, self.found
        left = 1 - precision * found.variance
        variance = found.variance / jnp.where(left > 0, left, jnp.nan)
        mean = tiled.tiles.mean + found.mean - variance * (a - precision * tiled.offsets(found))
        return from_tiles((mean, variance + found.rest), len(self.latents.X), tiled.mesh)


class Variational(Approximation):
    """The Gaussian q that is closest to the posterior, for any likelihood.

    `log_marginal_likelihood` is the lower bound Σ E log p(y | f) − KL(q ‖ prior) at the best q,
    and `condition` keeps that q. Latent functions are independent under it. Unless the likelihood
    is log-concave, the optimum is a local one.

    Attributes:
        inducing_points: m points, which `fit` trains. A step then takes O(n·m²) time, and memory
            is O(n + m²). It is the same as `method=Sparse(inducing_points)`.
        method: What solves the regression of each step, and so sets its cost: `Exact`,
            `StateSpace`, `Sparse`, or your own.
        mesh: A `jax.sharding.Mesh`, between all of whose devices the rows are split.

    Example:
        ```python
        X = jnp.linspace(0, 10, 500)
        inference = jk.Variational(method=jk.StateSpace())
        gp = jk.LatentGP(jk.Matern32(), jk.Bernoulli(), inference=inference)
        probability = jk.predict(jk.condition(gp, X, jnp.sin(X) > 0), [1.5], noisy=True).mean
        ```
    """

    inducing_points: Parameter = declare(Role(units="x", may_be_none=True), default=None)
    mesh: Mesh | None = eqx.field(static=True, default=None)
    _schema: Schema = schema_field()

    def __init__(
        self, inducing_points: Any = None, *, method: Inference = Exact(), mesh: Mesh | None = None
    ):
        if inducing_points is not None:
            self.inducing_points, self._schema = as_inducing_points(inducing_points)
        self.method, self.mesh = method, as_mesh(mesh)

    def _check(self) -> None:
        super()._check()
        if (
            self.inducing_points is not None or self.mesh is not None
        ) and not self.method._is_exact:
            raise ValueError(
                f"method is {type(self.method).__name__}, so inducing_points and mesh would not be "
                "read. Leave them out, or give them to the method, as in Sparse(points, mesh=mesh)."
            )
        if self.method._is_estimate:
            raise ValueError(
                f"{type(self.method).__name__} only estimates the variances that Variational needs "
                "at every row. Use inference=Laplace(Iterative()), or Variational(points)."
            )

    @property
    def _regression(self) -> Inference:
        if self.inducing_points is None:
            return self.method
        return replace(object.__new__(Sparse), inducing_points=self.inducing_points, mesh=self.mesh)

    @property
    def _inducing_points(self) -> Any:  # type: ignore[override]
        return self._regression._inducing_points

    @property
    def _mesh(self) -> Mesh | None:
        return getattr(self.method, "mesh", self.mesh)

    def _is_tiled(self, likelihood: Likelihood, has_trend: bool) -> bool:
        is_plain = likelihood._is_log_concave and likelihood.n_latent == 1 and self.mesh is None
        is_dense = self.method._is_exact and not is_plain
        if has_trend and (likelihood._is_log_concave or likelihood.n_latent > 1):
            return False
        return self._inducing_points is not None or is_dense

    def _check_likelihood(self, likelihood: Likelihood, has_trend: bool) -> None:
        if likelihood.n_latent > 1 and not self._is_tiled(likelihood, has_trend):
            raise ValueError(
                f"likelihood is {likelihood._name}, which has {likelihood.n_latent} latent "
                "functions. That takes inference=Variational() or Variational(points), and "
                "ConstantMean or LinearMean in place of any Trend."
            )

    def _check_problem(self, kernel: Kernel, X: Array, likelihood: Likelihood, y: Seen) -> None:
        super()._check_problem(kernel, X, likelihood, y)
        require_automatic(X, self.mesh)
        if self._regression._is_exact:  # such a problem would take long even to trace
            needed = 2 * likelihood.n_latent * len(X) ** 2 * y.y.dtype.itemsize
            require_memory(needed, (len(X), len(X)), TOO_LARGE)

    def _first_hint(self, likelihood: Likelihood, y: Array) -> Any:
        # Where there may be several optima, the one that is found must not depend on the past.
        if likelihood._is_log_concave and self._mesh is None:
            return np.full((2, len(y), likelihood.n_latent), np.nan, y.dtype)
        return None

    def _sketch(self, likelihood: Likelihood, rows: int) -> tuple[Approximation, int] | None:
        if self._inducing_points is not None or rows < 400:
            return None
        count = max(100, rows // 6)
        # A filter takes longer to compile than a small dense problem takes to solve.
        if isinstance(self.method, StateSpace) and likelihood._is_log_concave and rows < 20_000:
            return Variational(), min(count, 500)
        return self, count

    def _solve(
        self, latents: Latents, limits: Limits, hint: Any, choose: Any
    ) -> _BySites | _ByTiles:
        if self._is_tiled(latents.likelihood, latents.H is not None):
            return _ByTiles.of(latents, self._inducing_points, self._mesh, limits, hint, choose)
        return _BySites.of(latents, self._regression, limits, hint, choose)

    def _evidence(self, latents: Latents, limits: Limits, hint: Any) -> Searched:
        # q is at its optimum, so the bound's gradient need not follow it.
        return self._solve(latents, limits, hint, best_choice).bound(hint)

    def _condition(self, latents: Latents, limits: Limits) -> Fitted:
        solved = self._solve(latents, limits, None, _directly)
        return solved.outcome.spoiling(solved.fitted())

    def _leave_one_out(self, latents: Latents, limits: Limits) -> tuple[Array, Array]:
        solved = self._solve(latents, limits, None, _directly)
        return unless(~solved.outcome.report.converged, solved.cavities())
