"""The Laplace approximation: a Gaussian at the posterior's mode."""

import math
import warnings
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.covariance.matrices import dense
from jaxkern.errors import ConvergenceWarning
from jaxkern.gp.inference.approximate.base import (
    Approximation,
    Latents,
    Limits,
    Searched,
    unless_failed,
)
from jaxkern.gp.inference.exact import Exact, Factorised
from jaxkern.host import on_host
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.numerics import status
from jaxkern.numerics.execution.programs import program
from jaxkern.numerics.optimise.laplace import Terms, find_mode, rounding
from jaxkern.numerics.poison import or_impossible, unless
from jaxkern.numerics.status import Report
from jaxkern.parameters import cast, replace

T = TypeVar("T")

_LOST = 0.05  # the rounding error, in nats for each row, past which a result is refused
_FAILED = (
    "Newton's method did not find the mode of the Laplace approximation. If it ran out of steps, "
    "raise max_steps, or for a log_density with corners use inference=Variational(). Otherwise the "
    "kernel is not finite and positive semi-definite, or the counts times its variance exceed the "
    "precision: use a ConstantMean and a smaller variance, or work in float64."
)
_SWAMPED = (
    "The Laplace approximation is lost in rounding: the counts, or the likelihood's precision, "
    "times the kernel's variance are too large. Use a ConstantMean and a smaller variance, or work "
    "in float64."
)


def _unless_failed(result: T, report: Report) -> T:
    return unless_failed(result, report, _FAILED, _SWAMPED, "the change in f")


def _refuse(likelihood: Likelihood, reason: str) -> None:
    raise ValueError(
        f"likelihood is {likelihood._name}, {reason}, so inference=Laplace() cannot serve it. Use "
        "inference=Variational()."
    )


class AtMode(Factorised):
    """The posterior of `Laplace`: that of a regression with noise variances 1/W."""

    report: Report
    throw: bool = eqx.field(static=True)

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.report.converged & ~jnp.isnan(self.jitter)

    def checked(self) -> Any:
        if not self.throw:
            return self
        return Factorised.checked(_unless_failed(self, self.report))


class _Mode(NamedTuple):
    terms: Terms
    a: Float[Array, " n"]  # K⁻¹(f − m)
    f: Float[Array, " n"]
    log_noise: Float[Array, " n"]
    report: Report


def _mode(latents: Latents, limits: Limits) -> _Mode:
    terms = Terms(latents.likelihood, latents.y, latents.weight > 0)
    K, m = dense(latents.kernels[0], latents.X), latents.mean[:, 0]
    tol = limits.tol or (1e-8 if m.dtype == jnp.float64 else 1e-4)
    a, f, report = find_mode(terms, K, m, tol, limits.max_steps)
    logs = terms.log_noise(f, K)
    # Rounding reaches the evidence through the determinant, and through f.
    errors = jnp.exp(-logs) * (jnp.finfo(f.dtype).eps * jnp.diagonal(K) + rounding(K, a, f) ** 2)
    lost = report.converged & (jnp.mean(errors, where=terms.kept) > _LOST)
    outcome = jnp.where(lost, status.INFEASIBLE, report.status)
    return _Mode(terms, a, f, logs, replace(report, status=outcome))


@program
def _curves_downwards(likelihood: Likelihood, y: Array) -> Bool[Array, ""]:
    """Whether log p is concave in f, and not straight, near each observation and far from it."""
    likelihood = cast(likelihood, y.dtype)
    y = y.ravel()
    guess = likelihood._guess(y)
    steps = np.outer([-1, 1], np.geomspace(1e-3, 4, 16)).ravel().astype(y.dtype)
    f = guess[:, None] + jnp.hstack([0, steps, jnp.std(guess) * steps])
    W = -jax.vmap(jax.vmap(jax.grad(likelihood._slope, 1), (None, 0)))(y, f)
    W = jnp.where(jnp.isfinite(W), W, 0)
    return (jnp.min(W, axis=1) >= -1e-3 * jnp.max(W, axis=1)).all() & (W > 0).any()


class Laplace(Approximation):
    """A Gaussian at the mode f̂ of the posterior, with the curvature W there: O(n³) time.

    log p(y | X) is taken as log p(y | f̂) − ½ (f̂ − m)ᵀK⁻¹(f̂ − m) − ½ log det(I + WK). It serves a
    likelihood of one latent function whose logarithm is concave in f. Derivatives follow the mode
    by the implicit function theorem.
    """

    def _check_likelihood(self, likelihood: Likelihood) -> None:
        if likelihood.n_latent > 1:
            _refuse(likelihood, f"which has {likelihood.n_latent} latent functions")
        if likelihood._is_log_concave is False:
            _refuse(likelihood, "whose logarithm is not concave in f")

    def _check_problem(self, kernel: Kernel, X: Array, likelihood: Likelihood, y: Array) -> None:
        is_unknown = likelihood._is_log_concave is None
        if is_unknown and on_host(likelihood, y) and not _curves_downwards(likelihood, y):
            _refuse(likelihood, "whose log_density does not curve downwards at every f")

    def _evidence(self, latents: Latents, limits: Limits, hint: Any) -> Searched:
        terms, a, f, logs, report = _mode(latents, limits)
        # det(I + WK) = det W · det(K + W⁻¹), and the density of zeros holds the second factor.
        zeros = jnp.zeros_like(latents.mean)
        value = Exact()._evidence(latents.kernels[0], latents.X, zeros, jnp.exp(logs)).value
        fit = terms.values(f) - 0.5 * a * (f - latents.mean[:, 0])
        value += jnp.sum(fit + 0.5 * (logs + math.log(2 * math.pi)))
        value = or_impossible(unless(~report.converged, value))
        return Searched(value, report, limits.throw, _unless_failed)

    def _condition(self, latents: Latents, limits: Limits) -> AtMode:
        _, a, _, logs, report = _mode(latents, limits)
        X, noise = latents.X, jnp.exp(logs)
        state = Exact()._condition(latents.kernels[0], X, a[:, None], noise)
        return AtMode(X, a[:, None], state.jitter, state.upper, noise, report, limits.throw)

    def _leave_one_out(self, latents: Latents, limits: Limits) -> tuple[Array, Array]:
        # Take each row's own Gaussian factor out of its marginal (Vehtari et al., 2016). Of the
        # two equal forms of what is left, each cancels where the other does not.
        X, state = latents.X, self._condition(latents, limits)
        mean, marginal = state.moments(latents.kernels[0], X)
        noise, weak = state.noise, marginal < state.noise / 2
        total = 1 / jnp.sum(state.whiten(jnp.eye(len(X), dtype=mean.dtype)) ** 2, axis=1)
        shrunk = marginal / (1 - jnp.where(weak, marginal, 0) / noise)
        variance = jnp.maximum(jnp.where(weak, shrunk, total - noise), 0)[:, None]
        mean += latents.mean - variance * state.coefficients
        return unless(~state.converged, (mean, variance))

    def _review(self, likelihood: Likelihood, marginals: Any) -> None:
        if type(likelihood)._review is Likelihood._review:
            return
        if (fault := likelihood._review(*marginals())) is not None:
            warnings.warn(
                f"At the rows that it was given, the Laplace approximation {fault}. A Gaussian at "
                "the mode is too wide over long runs of zeros. Use inference=Variational().",
                ConvergenceWarning,
                stacklevel=4,
            )
