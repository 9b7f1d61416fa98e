"""The Laplace approximation: a Gaussian at the posterior's mode."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import on_host
from jaxkern.core.errors import unless
from jaxkern.core.parameters import cast
from jaxkern.covariance.nystrom import spread_rows
from jaxkern.inference.base import Fitted
from jaxkern.inference.sites.base import Approximation, Latents, Limits, Outcome, Searched, Seen
from jaxkern.inference.sites.search import Marginals, Regression, Sites, search
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.counts import Counts
from jaxkern.runtime import status
from jaxkern.runtime.programs import program

_LOST = 0.05  # the rounding error, in nats for each row, past which a result is refused
_REVIEWED = 256  # rows, at which predicted counts are compared with the data
_FAILED = (
    "Newton's method did not find the mode of the Laplace approximation. If it ran out of steps, "
    "raise max_steps, or for a log_density with corners use inference=Variational(). A Trend has "
    "no mode if its terms separate the labels. Otherwise the kernel is not finite and positive "
    "semi-definite, a solve of Iterative failed, or the counts times the kernel's variance exceed "
    "the precision: use a ConstantMean and a smaller variance, or work in float64."
)
_SWAMPED = (
    "The Laplace approximation is lost in rounding: the counts, or the likelihood's precision, "
    "times the kernel's variance are too large. Use a ConstantMean and a smaller variance, or work "
    "in float64."
)
_WILD = (
    "At the rows that it was given, the Laplace approximation predicts counts that add up to more "
    "than twice the data's. A Gaussian at the mode is too wide over long runs of zeros. Use "
    "inference=Variational(), the default."
)
_MESSAGES = (
    (status.INFEASIBLE, _SWAMPED),
    (status.NON_FINITE, _FAILED),
    (status.OUT_OF_STEPS, _FAILED),
    (status.RAN_AWAY, _WILD),
)


def _refuse(likelihood: Likelihood, reason: str) -> None:
    raise ValueError(
        f"likelihood is {likelihood._name}, {reason}, so inference=Laplace() cannot serve it. Use "
        "inference=Variational()."
    )


class _Mode(NamedTuple):
    """f = m + shift, where shift = Ka."""

    shift: Float[Array, " n"]
    a: Float[Array, " n"]

    def sites(self, problem: Regression) -> Sites:
        """Those of Newton's step from here."""
        f = problem.mean + self.shift
        _, slope, curvature = problem.terms(Marginals(f, 0 * f))
        return Sites(f + slope / problem.held(curvature), problem.held(curvature))


@eqx.filter_custom_jvp
def _following(problem: Regression, mode: _Mode) -> _Mode:
    """The mode, with its derivative."""
    return mode


@_following.def_jvp
def _following_jvp(primals: Any, tangents: Any) -> Any:
    # Newton's step has no derivative in its own start, so the mode moves as one step does.
    mode = _following(*primals)
    f, precision = primals[0].mean + mode.shift, mode.sites(primals[0]).precision

    def step(problem: Regression) -> _Mode:
        residual = f - problem.mean + problem.terms(Marginals(f, 0 * f))[1] / precision
        shift, a = problem.smoother(precision).solve(residual[:, None])
        return _Mode(shift[:, 0], a[:, 0])

    with jax.default_matmul_precision("highest"):
        return mode, eqx.filter_jvp(step, primals[:1], tangents[:1])[1]


@program
def _curves_downwards(likelihood: Likelihood, y: Seen) -> Bool[Array, ""]:
    """Whether log p is concave in f, and not straight, near each observation and far from it."""
    likelihood = cast(likelihood, y.y.dtype)
    guess = likelihood._guess(y.y, **y.given)
    steps = np.outer([-1, 1], np.geomspace(1e-3, 4, 16)).ravel().astype(y.y.dtype)
    f = guess[:, None] + jnp.hstack([0, steps, jnp.std(guess) * steps])
    W = -jax.vmap(lambda f: y.each(jax.grad(likelihood._slope, 1), f), 1, 1)(f)
    W = jnp.where(jnp.isfinite(W), W, 0)
    return (jnp.min(W, axis=1) >= -1e-3 * jnp.max(W, axis=1)).all() & (W > 0).any()


def _overshoots(latents: Latents, fitted: Fitted, f: Array) -> Bool[Array, ""]:
    """Where a count is zero, f has a long lower tail, which a Gaussian at its mode mirrors."""
    rows = spread_rows(len(f), _REVIEWED, 0)
    at_rows = fitted.state._at(latents.kernels[0], latents.X[rows])
    if latents.H is not None:
        at_rows = fitted.trend.added_to(at_rows, latents.H[rows])
    f, kept = f[rows], latents.weight[rows] > 0
    predicted = jnp.sum(jnp.exp(f + at_rows.moments()[1] / 2), where=kept)
    return predicted > 2 * jnp.sum(jnp.maximum(latents.y.y[rows], jnp.exp(f)), where=kept) + 10


class Laplace(Approximation):
    """A Gaussian at the mode f̂ of the posterior, with the curvature W there.

    log p(y | X) is taken as log p(y | f̂) − ½ (f̂ − m)ᵀK⁻¹(f̂ − m) − ½ log det(I + WK). It serves a
    likelihood of one latent function whose logarithm is concave in f. It is quicker than
    `Variational`, but too unsure of labels that are certain, and `condition` refuses the wild
    counts that it predicts over long runs of zeros.

    Attributes:
        method: What solves the regression of each step: `Exact`, `StateSpace`, `Sparse`,
            `Iterative`, or your own.
    """

    def _check_likelihood(self, likelihood: Likelihood, has_trend: bool) -> None:
        if likelihood.n_latent > 1:
            _refuse(likelihood, f"which has {likelihood.n_latent} latent functions")
        if likelihood._is_log_concave is False:
            _refuse(likelihood, "whose logarithm is not concave in f")

    def _check_problem(self, kernel: Kernel, X: Array, likelihood: Likelihood, y: Seen) -> None:
        super()._check_problem(kernel, X, likelihood, y)
        is_unknown = likelihood._is_log_concave is None
        if is_unknown and on_host(likelihood, y) and not _curves_downwards(likelihood, y):
            _refuse(likelihood, "whose log_density does not curve downwards at every f")

    def _solve(self, latents: Latents, limits: Limits) -> tuple[Regression, _Mode, Outcome]:
        problem = Regression.of(latents, self.method, at_mode=True)
        tol = limits.tol or (1e-8 if problem.mean.dtype == jnp.float64 else 1e-4)
        point, report = search(problem, problem.first, tol, limits.max_steps)
        lost = jax.lax.stop_gradient(problem).rounding(point) > _LOST
        outcome = Outcome(report, _MESSAGES, limits.throw).unless(lost, status.INFEASIBLE)
        return problem, _following(problem, _Mode(point.shift, point.a)), outcome

    def _evidence(self, latents: Latents, limits: Limits, hint: Any) -> Searched:
        problem, mode, outcome = self._solve(latents, limits)
        # det(I + WK) = det W · det(K + W⁻¹), and the density of zeros holds the second factor.
        # The method's own fit of the sites takes the place of a rough smoother's.
        f, (targets, precision) = problem.mean + mode.shift, mode.sites(problem)
        sites = Sites(targets if problem.is_rough else problem.mean, precision)
        value, standard_error = problem.method._evidence(*problem.arguments(sites)).for_fitting()
        value += mode.a @ (sites.targets - problem.mean) / 2
        fit = problem.terms(Marginals(f, 0 * f))[0] - mode.a * mode.shift / 2
        value += jnp.sum(fit - jnp.log(precision / (2 * math.pi)) / 2)
        return outcome.evidence(value, standard_error)

    def _condition(self, latents: Latents, limits: Limits) -> Fitted:
        problem, mode, outcome = self._solve(latents, limits)
        fitted = problem.method._fitted(*problem.arguments(mode.sites(problem)))
        if isinstance(latents.likelihood, Counts):
            reviewed = jax.lax.stop_gradient((latents, fitted, problem.mean + mode.shift))
            outcome = outcome.unless(_overshoots(*reviewed), status.RAN_AWAY)
        return outcome.spoiling(fitted)

    def _leave_one_out(self, latents: Latents, limits: Limits) -> tuple[Array, Array]:
        problem, mode, outcome = self._solve(latents, limits)
        sites = mode.sites(problem)
        f = Marginals(problem.mean + mode.shift, problem.smoother(sites.precision).variance())
        return unless(~outcome.report.converged, problem.cavities(sites, f))
