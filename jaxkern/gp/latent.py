"""A Gaussian process that is seen through labels or counts, by the Laplace approximation."""

import math
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxkern.covariance.matrices import dense
from jaxkern.covariance.solve import count_field, tol_field
from jaxkern.gp.inference.base import Evidence
from jaxkern.gp.inference.exact import Exact, Factorised
from jaxkern.gp.model import Data, Model
from jaxkern.inputs import as_targets
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.encoded.functionals import Rows
from jaxkern.likelihoods.base import DiscretePrediction, Likelihood
from jaxkern.means import Mean, ZeroMean, mean_values
from jaxkern.numerics.optimise.laplace import find_mode, log_noise
from jaxkern.numerics.poison import or_impossible, unless
from jaxkern.numerics.status import Report
from jaxkern.prediction import Prediction

T = TypeVar("T")

_FAILED = (
    "Newton's method did not find the mode of the Laplace approximation. If it ran out of steps, "
    "raise max_steps. Otherwise the kernel is not finite and positive semi-definite, or the counts "
    "times its variance exceed the precision: use a ConstantMean and a smaller variance, or work "
    "in float64."
)


def _unless_failed(result: T, report: Report) -> T:
    return report.unless_failed(
        result, _FAILED, "After {steps} steps the change in f is {residual:.3g}."
    )


class LaplaceEvidence(Evidence):
    """The Laplace approximation's log marginal likelihood: −inf unless the mode was found."""

    report: Report
    throw: bool = eqx.field(static=True)

    def checked(self) -> Array:
        return _unless_failed(self.value, self.report) if self.throw else self.value


class AtMode(Factorised):
    """The posterior of a `LatentGP`: that of a regression with noise variances 1/W."""

    report: Report
    throw: bool = eqx.field(static=True)

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.report.converged & ~jnp.isnan(self.jitter)

    def checked(self) -> Any:
        if not self.throw:
            return self
        return Factorised.checked(_unless_failed(self, self.report))


class LatentGP(Model):
    """Labels or counts y ~ p(y | f(x)), where f is a Gaussian process.

    The posterior of f is approximated by a Gaussian at its mode f̂, with the curvature W there,
    and log p(y | X) by log p(y | f̂) − ½ (f̂ − m)ᵀK⁻¹(f̂ − m) − ½ log det(I + WK). Derivatives
    follow the mode by the implicit function theorem. `predict` and `sample` describe f; with
    `noisy=True`, `predict` describes the observation, and its `.mean` is a probability or a rate.

    Attributes:
        kernel: The covariance of f.
        likelihood: `Bernoulli()` or `Poisson()`.
        mean: The mean of f: any callable pytree of one point.
        tol: Newton's method stops when a step moves f by no more than this, beyond rounding. By
            default 1e-8, or 1e-4 in float32.
        max_steps: The most Newton steps. Each is a Cholesky factorisation.
        throw: Raise `ConvergenceError` if the mode is not found. Otherwise the likelihood is then
            `-inf`, and `posterior.converged` is false.

    Example:
        ```python
        X, y = [0.0, 1.0, 2.0, 3.0], [0, 0, 1, 1]
        posterior = jk.condition(jk.LatentGP(jk.RBF(2.0, 4.0), jk.Bernoulli()), X, y)
        probability = jk.predict(posterior, [0.5, 2.5], noisy=True).mean
        ```
    """

    kernel: Kernel
    likelihood: Likelihood  # type: ignore[misc]  # mypy counts Model's abstract fields
    mean: Mean = ZeroMean()
    tol: float | None = tol_field(repr=False)
    max_steps: int = count_field(100, "max_steps", repr=False)
    throw: bool = eqx.field(static=True, default=True, kw_only=True, repr=False, converter=bool)

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(
                f"likelihood is {self.likelihood!r}, but must be Bernoulli() or Poisson(). For "
                "Gaussian noise, use GP."
            )

    def _check_new_noise(self, X: Rows, y_variance: Any) -> None:
        if y_variance is not None:
            raise ValueError(
                "y_variance was given, but the noise of a LatentGP is that of its likelihood. "
                "Leave it out."
            )

    def _check_targets(self, X: Rows, y: Any, y_variance: Any, where: Any) -> Data:
        self._check_new_noise(X, y_variance)
        if where is not None:
            raise ValueError("where is not taken by a LatentGP. Drop the rows.")
        y = as_targets(y, X)
        if y.size != len(y):
            raise ValueError(
                f"y has shape {y.shape}, but a LatentGP takes one output: shape ({len(y)},). Use "
                "one model for each column or class."
            )
        return Data(X, self.likelihood._checked(y))

    def _mode(self, X: Array, y: Array) -> tuple[Array, Array, Array, Report]:
        """m, a = K⁻¹(f̂ − m) and f̂, as vectors."""
        m = mean_values(self.mean, X, (len(X),))
        tol = self.tol or (1e-8 if y.dtype == jnp.float64 else 1e-4)
        K = dense(self.kernel, X)
        return m, *find_mode(self.likelihood, K, m, y.ravel(), tol, self.max_steps)

    def _evidence(self, data: Data) -> LaplaceEvidence:
        X, y = data[:2]
        m, a, f, report = self._mode(X, y)
        # det(I + WK) = det W · det(K + W⁻¹), and the density of zeros holds the second factor.
        logs = log_noise(self.likelihood, f)
        value = Exact()._evidence(self.kernel, X, jnp.zeros_like(f)[:, None], jnp.exp(logs)).value
        fit = self.likelihood._log_density(y.ravel(), f) - 0.5 * a * (f - m)
        value += jnp.sum(fit + 0.5 * (logs + math.log(2 * math.pi)))
        return LaplaceEvidence(or_impossible(unless(~report.converged, value)), report, self.throw)

    def _condition(self, data: Data) -> tuple[AtMode, None]:
        X, y = data[:2]
        _, a, f, report = self._mode(X, y)
        noise = jnp.exp(log_noise(self.likelihood, f))
        state = Exact()._condition(self.kernel, X, a[:, None], noise)
        return AtMode(X, a[:, None], state.jitter, state.upper, noise, report, self.throw), None

    def _leave_one_out(self, data: Data) -> Prediction:
        # Take each row's own Gaussian factor out of its marginal (Vehtari et al., 2016). Of the
        # two equal forms of what is left, each cancels where the other does not.
        (X, y), state = data[:2], self._condition(data)[0]
        mean, marginal = state.moments(self.kernel, X)
        noise, weak = state.noise, marginal < state.noise / 2
        total = 1 / jnp.sum(state.whiten(jnp.eye(len(X), dtype=y.dtype)) ** 2, axis=1)
        shrunk = marginal / (1 - jnp.where(weak, marginal, 0) / noise)
        variance = jnp.maximum(jnp.where(weak, shrunk, total - noise), 0)
        mean = (
            mean[:, 0] + mean_values(self.mean, X, (len(X),)) - variance * state.coefficients[:, 0]
        )
        mean, variance = unless(~state.converged, (mean, variance))
        return self._observe(Prediction(mean.reshape(y.shape), variance.reshape(y.shape)), X, None)

    def _observe(self, latent: Prediction, X: Rows, y_variance: Array | None) -> Prediction:
        moments = self.likelihood._moments(latent)
        return DiscretePrediction(*moments, latent=latent, likelihood=self.likelihood)

    def _sample_prior(self, key: PRNGKeyArray, X: Array, count: int, p: int) -> Array:
        return Exact()._sample_prior(key, self.kernel, X, count, p)

    def _latent_targets(self, y: Array) -> Array:
        return self.likelihood._guess(y)
