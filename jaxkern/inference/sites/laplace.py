"""The mode of log p(y | f) + log N(f; m, K), by Newton's method, with implicit derivatives.

The unknown is a, with f = m + Ka, so that K is never inverted and may be singular. With g and −W
the first two derivatives of log p, the mode has a = g(f), and a Newton step is a regression with
noise variances 1/W: algorithm 3.1 of Rasmussen and Williams (2006).
"""

import math
import warnings
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import on_host
from jaxkern.core.errors import ConvergenceWarning, or_impossible, unless
from jaxkern.core.parameters import cast, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense
from jaxkern.inference.exact import Exact, Factorised
from jaxkern.inference.sites.base import Approximation, Latents, Limits, Searched, unless_failed
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.linalg.cholesky import add_diagonal, cholesky
from jaxkern.optimise import newton
from jaxkern.runtime import status
from jaxkern.runtime.loops import FALSE
from jaxkern.runtime.programs import program
from jaxkern.runtime.status import Report


class Terms(NamedTuple):
    """log p(y | f) in each row, which is concave in f. A row that is not `kept` has none."""

    likelihood: Any
    y: Float[Array, " n"]
    kept: Bool[Array, " n"]

    def _each(self, fn: Any, f: Array, otherwise: float) -> Array:
        return jnp.where(self.kept, jax.vmap(fn)(self.y, f), otherwise)

    def values(self, f: Array) -> Array:
        """log p."""
        return self._each(self.likelihood.log_density, f, 0)

    def slopes(self, f: Array) -> Array:
        """g."""
        return self._each(self.likelihood._slope, f, 0)

    def log_noise(self, f: Array, K: Array) -> Array:
        """−log W, capped where an observation says too little to change any digit."""
        variance = jnp.maximum(jax.lax.stop_gradient(jnp.diagonal(K)), 1)
        cap = jnp.log(variance) - 2 * jnp.log(jnp.finfo(f.dtype).eps)
        return jnp.minimum(-self._each(self.likelihood._log_curvature, f, -jnp.inf), cap)


def rounding(K: Array, a: Array, f: Array) -> Float[Array, " n"]:
    """How far rounding can move each entry of f = m + Ka."""
    return jnp.finfo(K.dtype).eps * (jnp.sum(jnp.abs(K * a), axis=1) + jnp.abs(f))


def _share(terms: Terms, f: Array, a: Array, df: Array, da: Array) -> Array:
    """The best of some shares of a step.

    For labels and counts, one that moves f by at most 1 is sure to gain. A sharper likelihood may
    need less, which is taken only where that gains clearly more than rounding.
    """
    longest, here = jnp.maximum(jnp.max(jnp.abs(df)), 1), terms.values(f)
    shorter = np.geomspace(0.5, 1e-6, 16, dtype=f.dtype) / longest
    t = jnp.hstack([longest ** -jnp.linspace(0, 1, 32, dtype=f.dtype), shorter])
    change = jax.vmap(terms.values)(f + t[:, None] * df) - here
    gain = jnp.sum(change, axis=1) - t * jnp.sum(a * df) - t**2 / 2 * jnp.sum(da * df)
    doubt = jnp.finfo(f.dtype).eps ** 0.5 * jnp.sum(1 + jnp.abs(here))
    gain -= jnp.where(np.arange(len(t)) < 32, 0, doubt)
    return t[jnp.argmax(jnp.where(jnp.isnan(gain), -jnp.inf, gain))]


def _newton(tol: float, max_steps: int, terms: Terms, K: Array, m: Array) -> tuple[Array, Report]:
    guess = terms.likelihood._guess(terms.y)
    unit = jnp.minimum(jnp.sqrt(jnp.max(jnp.diagonal(K))), 1)  # for an f in small units

    def look(search: tuple[Array, Array]) -> newton.Look:
        a, is_first = search
        f = m + matmul(K, a)
        # The first step expands around the data, which is near the mode however large the counts.
        u = jnp.where(is_first, guess, f)
        noise = jnp.exp(terms.log_noise(u, K))
        L = cholesky(add_diagonal(K, noise))
        da = cho_solve((L, True), u - f + noise * (terms.slopes(u) - a))
        df = matmul(K, da)
        residual, floor = jnp.max(jnp.abs(df)), 2 * jnp.max(rounding(K, a, f))
        most = 0.01 * jnp.maximum(jnp.sqrt(jnp.min(noise)), 1)
        within = ~is_first & (residual <= tol * unit + jnp.minimum(floor, most))
        trouble = status.first((jnp.isnan(residual), status.NON_FINITE), otherwise=status.RUNNING)
        a += _share(terms, f, a, df, da) * da
        return newton.Look(a, residual, within, within, trouble, lambda: (a, FALSE))

    zeros = jnp.zeros_like(m)
    return newton.iterate(look, (zeros, jnp.asarray(True)), zeros, max_steps, taken=1)


@jax.custom_jvp
def _implicit(terms: Terms, K: Array, m: Array, a: Array) -> tuple[Array, Array]:
    return a, m + matmul(K, a)


@_implicit.defjvp
def _implicit_jvp(primals: Any, tangents: Any) -> Any:
    # a = g(f) gives da = dg − W df, where dg is g's change at a fixed f; and df = dm + dK a + K da.
    (a, f), (terms, K, *_), (d_terms, dK, dm, _) = _implicit(*primals), primals, tangents
    dg = jax.jvp(lambda terms: terms.slopes(f), (terms,), (d_terms,))[1]
    noise = jnp.exp(terms.log_noise(f, K))
    L = cholesky(add_diagonal(K, noise))
    pulled = cho_solve((L, True), dm + matmul(dK, a) + matmul(K, dg))
    return (a, f), (dg - pulled, noise * pulled)


def find_mode(
    terms: Terms, K: Float[Array, "n n"], m: Float[Array, " n"], tol: float, max_steps: int
) -> tuple[Float[Array, " n"], Float[Array, " n"], Report]:
    """a and f at the mode. It stops when a step moves f by `tol`, beyond the rounding of Ka.

    The report's residual is the largest change in f that Newton last asked for.
    """
    a, report = _newton(tol, max_steps, *jax.lax.stop_gradient((terms, K, m)))
    return *_implicit(terms, K, m, a), report


# The Laplace approximation: a Gaussian at the posterior's mode.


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
