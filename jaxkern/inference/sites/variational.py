"""The best Gaussian approximation, dense or through inducing points (Hensman et al., 2015)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.parameters import Parameter, Role, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import check_like, diagonal
from jaxkern.covariance.nystrom import as_landmarks, nugget, spread_rows
from jaxkern.inference.base import Conditioned
from jaxkern.inference.exact import Exact
from jaxkern.inference.sites.base import Approximation, Latents, Limits, Searched, unless_failed
from jaxkern.inference.sites.bound import Basis
from jaxkern.inference.sites.tiled import Found, Tiled, optimum
from jaxkern.inference.sparse import Induced, Sparse, as_inducing_points
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.observe.kernels import Outputs
from jaxkern.optimise.implicit import best_choice
from jaxkern.runtime import status
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import as_mesh, from_tiles, require_automatic

T = TypeVar("T")

_LOST = 0.1  # the rounding error, in nats for each row, past which a result is refused
_FAILED = (
    "Natural-gradient steps did not find the optimum of Variational's bound. If they ran out, "
    "raise max_steps or tol, or fit the model first: a prior that is far from the data's scale "
    "takes the most. Otherwise the kernel or the log_density is not finite on these data, or the "
    "counts times the kernel's variance exceed the precision: work in float64."
)
_SWAMPED = (
    "Variational's bound is lost in rounding: the counts, or the likelihood's precision, times the "
    "kernel's variance are too large. Use a ConstantMean and a smaller variance, or work in "
    "float64."
)


def _unless_failed(result: T, report: Report) -> T:
    return unless_failed(result, report, _FAILED, _SWAMPED, "the natural gradient")


def independent(kernels: tuple[Kernel, ...], count: int, dtype: Any) -> Outputs:
    """The kernel of so many latent functions, which share one or have one each."""
    eye = np.eye(count, dtype=dtype)
    return Outputs(kernels, jnp.asarray(eye[None] if len(kernels) == 1 else eye[:, None] * eye))


class Bounded(Induced):
    """The posterior of `Variational`, for one latent function."""

    report: Report
    throw: bool = eqx.field(static=True)

    def checked(self) -> Any:
        return _unless_failed(self, self.report) if self.throw else self


class Independent(Conditioned):
    """The posterior of `Variational` for k latent functions: an `Induced` for each."""

    whiteners: Float[Array, "kernels m m"]
    root: Float[Array, "k m m"]
    values: Float[Array, "k m"]
    report: Report
    throw: bool = eqx.field(static=True)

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

    def checked(self) -> Any:
        return _unless_failed(self, self.report) if self.throw else self


class _Solved(NamedTuple):
    Z: Array
    basis: Basis
    tiled: Tiled
    sites: Array
    found: Found
    report: Report


class Variational(Approximation):
    """The Gaussian q that is closest to the posterior, for any likelihood.

    `log_marginal_likelihood` is the lower bound Σ E log p(y | f) − KL(q ‖ prior) at the best q,
    which natural-gradient steps find, and `condition` keeps that q. Latent functions are
    independent under it. Unless the likelihood is log-concave, the optimum is a local one.

    Attributes:
        inducing_points: m points, which `fit` trains. A step then takes O(n·m²) time, and memory
            is O(n + m²). None takes every row, in O(n³) time and O(n²) memory.
        mesh: A `jax.sharding.Mesh`, between all of whose devices the rows are split.

    Example:
        ```python
        X = jnp.linspace(0, 10, 500)
        inference = jk.Variational(jk.select_inducing_points(jk.RBF(), X, 15))
        gp = jk.LatentGP(jk.RBF(), jk.Bernoulli(), inference=inference)
        probability = jk.predict(jk.condition(gp, X, jnp.sin(X) > 0), [1.5], noisy=True).mean
        ```
    """

    inducing_points: Parameter = declare(Role(units="x", may_be_none=True))
    mesh: Mesh | None = eqx.field(static=True, default=None)

    def __init__(self, inducing_points: Any = None, *, mesh: Mesh | None = None):
        is_dense = inducing_points is None
        self.inducing_points = None if is_dense else as_inducing_points(inducing_points)
        self.mesh = as_mesh(mesh)

    def _check_problem(self, kernel: Kernel, X: Array, likelihood: Likelihood, y: Array) -> None:
        require_automatic(X, self.mesh)
        if self.inducing_points is not None:
            check_like(kernel, self.inducing_points, X, "inducing_points", "X has shape")

    def _landmarks(self, latents: Latents) -> Array:
        X = latents.X
        if self.inducing_points is None:
            return X[spread_rows(len(X), len(X), 0)]
        return as_landmarks(latents.kernels[0], self.inducing_points, X)

    def _first_hint(self, likelihood: Likelihood, y: Array) -> Any:
        # Where there may be several optima, the one that is found must not depend on the past.
        if likelihood._is_log_concave and self.mesh is None:
            return np.full((2, len(y), likelihood.n_latent), np.nan, y.dtype)
        return None

    def _sketched_rows(self, rows: int) -> int | None:
        return max(100, rows // 6) if self.inducing_points is None and rows >= 400 else None

    def _solve(self, latents: Latents, limits: Limits, hint: Any, choose: Any) -> _Solved:
        Z = self._landmarks(latents)
        basis = Basis.of(latents.kernels, Z)
        tiled, start = Tiled.of(latents, basis, self.mesh)
        if hint is not None:
            hint = jnp.pad(hint, ((0, 0), (0, start[0, ..., 0].size - hint.shape[1]), (0, 0)))
            start = jnp.where(jnp.isnan(hint).any(), start, hint.reshape(start.shape))
        # The bound's error is of second order in q's, so the steps of a fit need fewer digits.
        is_exact = start.dtype == jnp.float64 and hint is None
        tol = limits.tol or (1e-7 if is_exact else 1e-4)
        solve = functools.partial(optimum, tol=tol, max_steps=limits.max_steps)
        sites, found, report = choose((tiled, start), solve=solve)
        lost = self._rounding(latents, len(Z), sites[1]) > _LOST
        outcome = jnp.where(report.converged & lost, status.INFEASIBLE, report.status)
        return _Solved(Z, basis, tiled, sites, found, replace(report, status=outcome))

    def _rounding(self, latents: Latents, m: int, precision: Array) -> Float[Array, ""]:
        """What the landmarks' nugget and rounding cost a row: shares of λ times f's variance."""
        n, dtype = len(latents.X), precision.dtype
        prior = jnp.stack([diagonal(k, k.check_inputs(latents.X)) for k in latents.kernels], axis=1)
        sharpness = jnp.sum(jnp.abs(from_tiles(precision, n, self.mesh)) * prior)
        share = jnp.finfo(dtype).eps + nugget(dtype) / 2 * min(1, m / n)
        return jax.lax.stop_gradient(share * sharpness / jnp.sum(latents.weight))

    def _evidence(self, latents: Latents, limits: Limits, hint: Any) -> Searched:
        # q is at its optimum, so the bound's gradient need not follow it.
        _, _, tiled, sites, found, report = self._solve(latents, limits, hint, best_choice)
        value = or_impossible(unless(~report.converged, tiled.bound(found.q)))
        if hint is not None:
            sites = sites.reshape(2, -1, sites.shape[-1])[:, : hint.shape[1]]
            hint = unless(~report.converged, jax.lax.stop_gradient(sites))
        return Searched(value, report, limits.throw, _unless_failed, hint)

    def _condition(self, latents: Latents, limits: Limits) -> Conditioned:
        Z, basis, _, _, found, report = self._solve(latents, limits, None, _directly)
        values, root, U = found.q.values, found.q.R.mT, jnp.stack(basis.whiteners).mT
        weights = matmul(U, values[..., None])[..., 0].T.reshape(-1, 1)
        jitter = unless(~report.converged, jnp.zeros((), values.dtype))
        if len(values) == 1:
            return Bounded(Z, weights, jitter, U[0], root[0], values.T, report, limits.throw)
        centers = independent(latents.kernels, len(values), values.dtype).each_output(Z)
        return Independent(centers, weights, jitter, U, root, values, report, limits.throw)

    def _leave_one_out(self, latents: Latents, limits: Limits) -> tuple[Array, Array]:
        _, _, tiled, (a, precision), found, report = self._solve(latents, limits, None, _directly)
        left = 1 - precision * found.variance
        variance = found.variance / jnp.where(left > 0, left, jnp.nan)
        mean = tiled.tiles.mean + found.mean - variance * (a - precision * tiled.offsets(found))
        moments = from_tiles((mean, variance + found.rest), len(latents.X), self.mesh)
        return unless(~report.converged, moments)

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        method = Exact() if self.inducing_points is None else Sparse(self.inducing_points)
        return method._sample_prior(key, kernel, X, count, p)


def _directly(problem: Any, *, solve: Callable[[Any], T]) -> T:
    return solve(problem)
