"""A Gaussian process that is seen through any likelihood."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import on_host, to_host
from jaxkern.core.inputs import as_mask, as_point, as_targets, float_dtype, without_gaps
from jaxkern.core.parameters import Module, Scales, replace, start
from jaxkern.covariance.nystrom import spread_rows
from jaxkern.covariance.solve import count_field, tol_field
from jaxkern.function import KernelFunction
from jaxkern.gp.model import Data, Model
from jaxkern.inference.base import Conditioned, Evidence
from jaxkern.inference.sites.base import Approximation, Latents, Limits
from jaxkern.inference.sites.laplace import Laplace
from jaxkern.inference.sites.variational import independent
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.means import Mean, Trend, ZeroMean, mean_values, require_mean
from jaxkern.observe.functionals import (
    Rows,
    Slots,
    as_values,
    from_layout,
    laid_out,
    points_of,
    slots_of,
)
from jaxkern.observe.kernels import check_rows, over
from jaxkern.prediction import Prediction
from jaxkern.runtime.programs import program


def _as_given(parts: Any) -> Any:
    return tuple(parts) if isinstance(parts, list) else parts


def _parts(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


class Stacked(Module):
    """Several means, side by side."""

    means: tuple[Mean, ...]

    def __call__(self, x: Any) -> Float[Array, " k"]:
        x = as_point(x)
        return jnp.concatenate([mean_values(mean, x[None], (1,)) for mean in self.means])


class LatentGP(Model):
    """y ~ p(y | f(x)), where f is a Gaussian process: labels, counts, or noise of any kind.

    `predict` and `sample` describe f, as `(m, n_latent)` if there are several latent functions.
    With `noisy=True`, `predict` describes the observation, with f integrated out.

    Attributes:
        kernel: The covariance of f. Several latent functions share it, or take a tuple.
        likelihood: `Bernoulli`, `Softmax`, `Poisson`, `NegativeBinomial`, `StudentT`,
            `Heteroscedastic`, or a `Likelihood` of your own.
        mean: The mean of f: any callable pytree of one point, or a tuple of them.
        tol: `Laplace` stops when a step moves f by no more than this, beyond rounding, and
            `Variational` when it moves no marginal by this share of its width. By default they
            are 1e-8 and 1e-7, or 1e-4 in float32.
        max_steps: The most steps. Each has a Cholesky factorisation.
        throw: Raise `ConvergenceError` if the search fails. Otherwise the likelihood is then
            `-inf`, and `posterior.converged` is false.
        inference: `Laplace()` or `Variational()`.

    Example:
        ```python
        X, y = [0.0, 1.0, 2.0, 3.0], [0, 0, 1, 1]
        posterior = jk.condition(jk.LatentGP(jk.RBF(2.0, 4.0), jk.Bernoulli()), X, y)
        probability = jk.predict(posterior, [0.5, 2.5], noisy=True).mean
        ```
    """

    kernel: Any = eqx.field(converter=_as_given)
    likelihood: Likelihood  # type: ignore[misc]  # mypy counts Model's abstract fields
    mean: Any = eqx.field(default=ZeroMean(), converter=_as_given)
    tol: float | None = tol_field(repr=False)
    max_steps: int = count_field(100, "max_steps", repr=False)
    throw: bool = eqx.field(static=True, default=True, kw_only=True, repr=False, converter=bool)
    inference: Approximation = eqx.field(default=Laplace(), kw_only=True)

    def _check(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(
                f"likelihood is {self.likelihood!r}, but must be Bernoulli() or Poisson(), or an "
                "instance of another Likelihood. For Gaussian noise, use GP."
            )
        if not isinstance(self.inference, Approximation):
            raise ValueError(
                f"inference is {self.inference!r}, but that of a LatentGP must be Laplace(), "
                "Variational() or Variational(inducing_points)."
            )
        for name, require in (("kernel", require_kernel), ("mean", require_mean)):
            given, count = getattr(self, name), self._block
            if isinstance(given, tuple) and (len(given) != count or count == 1):
                raise ValueError(
                    f"{name} is a tuple of {len(given)}, but {self.likelihood._name} has {count} "
                    f"latent function(s). Give a single {name}, or one for each of several."
                )
            for part in _parts(given):
                require(part)  # type: ignore[operator]
        if any(isinstance(mean, Trend) for mean in _parts(self.mean)):
            raise ValueError(
                "mean is a Trend, whose flat prior a LatentGP cannot take. Use ConstantMean or "
                "LinearMean, or add Constant or Linear with a large variance to the kernel."
            )
        self.inference._check_likelihood(self.likelihood)

    @property
    def _block(self) -> int:
        return self.likelihood.n_latent

    @property
    def _joint_mean(self) -> Mean:
        return Stacked(self.mean) if isinstance(self.mean, tuple) else self.mean

    @property
    def _limits(self) -> Limits:
        return Limits(self.tol, self.max_steps, self.throw)

    def _exercise(self, X: Array) -> None:
        for kernel in _parts(self.kernel):
            kernel._exercise(kernel.check_inputs(X))
        jax.vmap(self._joint_mean)(X)
        self.likelihood._exercise(X)

    def _check_rows(self, X: Any, name: str = "X") -> Rows:
        found = [check_rows(kernel, X, name) for kernel in _parts(self.kernel)]
        return max(found, key=lambda rows: jnp.issubdtype(rows.dtype, jnp.floating))

    def _check_targets(self, X: Rows, y: Any, y_variance: Any, where: Any) -> Data:
        self._check_new_noise(X, y_variance)
        where = None if where is None else as_mask(where, (len(X),))
        y = as_targets(without_gaps(y, where), X)
        if y.size != len(y):
            raise ValueError(
                f"y has shape {y.shape}, but a LatentGP takes one output: shape ({len(y)},). Use "
                "one model for each column, or for classes, their codes and Softmax."
            )
        return Data(X, self.likelihood._checked(y), None, where)

    def _check_problem(self, data: Data) -> None:
        self.inference._check_likelihood(self.likelihood)
        for kernel in _parts(self.kernel):
            self.inference._check_problem(kernel, points_of(data.X), self.likelihood, data.y)

    def _check_new_noise(self, X: Rows, y_variance: Any) -> None:
        if y_variance is not None:
            raise ValueError(
                "y_variance was given, but the noise of a LatentGP is that of its likelihood. "
                "Leave it out."
            )

    def _kernels(self, X: Rows, slots: Slots) -> tuple[Kernel, ...]:
        return tuple(over(kernel, X.shape[1], slots) for kernel in _parts(self.kernel))

    def _view(self, X: Rows, slots: Slots) -> tuple[Any, Array]:
        if self._block == 1:
            return super()._view(X, slots)
        kernel = independent(self._kernels(X, slots), self._block, float_dtype(X))
        return kernel, kernel.each_output(laid_out(X, slots))

    def _unviewed(self, rows: Array, slots: Slots) -> Rows:
        k = self._block
        return from_layout(rows if k == 1 else rows[..., ::k, :-k], slots)

    def _outputs(self, y: Array) -> tuple[int, ...]:
        return self.likelihood._shape or y.shape[1:]

    def _mean_at(self, X: Rows, shape: tuple[int, ...] | None = None) -> Array:
        return mean_values(self._joint_mean, X, shape or (len(X), *self.likelihood._shape))

    def _prior(self, X: Rows, full_covariance: bool) -> tuple[Array, Array, Array | None]:
        bare = replace(self, mean=ZeroMean())
        return self._mean_at(X), *Model._prior(bare, X, full_covariance)[1:]

    def _function(self, centers: Rows, coefficients: Array, mean: Any) -> KernelFunction:
        # Each further kernel makes a function that serves as the mean of the one before.
        kernels, mean = _parts(self.kernel), self._joint_mean
        for i, kernel in reversed(list(enumerate(kernels))):
            own = (
                coefficients * (jnp.arange(len(kernels)) == i) if len(kernels) > 1 else coefficients
            )
            mean = replace(KernelFunction(kernel, centers, mean=mean), coefficients=own)
        return mean

    def _latents(self, data: Data) -> Latents:
        X, y, slots = data.X, data.y.ravel(), slots_of(data.X)
        weight = jnp.ones_like(y) if data.where is None else jnp.asarray(data.where, y.dtype)
        mean = self._mean_at(X, (len(X), self._block))
        return Latents(
            self._kernels(X, slots), laid_out(X, slots), mean, self.likelihood, y, weight
        )

    def _evidence(self, data: Data) -> Evidence:
        return self._resumed(data, None)

    def _sketched(self, data: Data) -> tuple[Self, Data] | None:
        count = self.inference._sketched_rows(len(data.y))
        if count is None or slots_of(data.X):
            return None
        rows = np.sort(spread_rows(len(data.y), count, 0))
        return self, jax.tree.map(lambda column: column[rows], to_host(data))

    def _first_hint(self, data: Data) -> Any:
        return self.inference._first_hint(self.likelihood, data.y)

    def _resumed(self, data: Data, hint: Any) -> Evidence:
        return self.inference._evidence(self._latents(data), self._limits, hint)

    def _condition(self, data: Data) -> tuple[Conditioned, None]:
        return self.inference._condition(self._latents(data), self._limits), None

    def _review(self, state: Any, data: Data) -> None:
        def marginals() -> tuple[Array, ...]:
            found = to_host((data.y.ravel(), *_marginals(self, state, data.X)))
            return tuple(a if data.where is None else a[to_host(data.where)] for a in found)

        if on_host(self, state, data) and state.report.converged:
            self.inference._review(self.likelihood, marginals)

    def _leave_one_out(self, data: Data) -> Prediction:
        moments = self.inference._leave_one_out(self._latents(data), self._limits)
        shape = len(data.y), *self._outputs(data.y)
        return self._observe(Prediction(*(part.reshape(shape) for part in moments)))

    def _observe(self, latent: Prediction, X: Rows = None, y_variance: Any = None) -> Prediction:
        return self.likelihood._predicted(latent)

    def _sample_prior(self, key: PRNGKeyArray, X: Rows, count: int, p: int) -> Array:
        kernels, rows = self._kernels(X, slots_of(X)), laid_out(X, slots_of(X))
        keys = [key] if len(kernels) == 1 else jax.random.split(key, len(kernels))
        draws = (
            self.inference._sample_prior(key, kernel, rows, count, p // len(kernels))
            for key, kernel in zip(keys, kernels, strict=True)
        )
        return jnp.concatenate(list(draws), axis=-1)

    def _rough(self, data: Data) -> tuple[Array, Float[Array, "n k"]]:
        guess = self.likelihood._guess(data.y.ravel()).reshape(len(data.y), -1)
        return as_values(data.X, guess, data.where)

    def _spreads(self, spreads: Float[Array, " k"]) -> Any:
        def each(given: Any) -> Any:
            own = spreads[:, None] if isinstance(given, tuple) else [spreads]
            found = [
                jax.tree.map(lambda _, s=s: s, part)
                for s, part in zip(own, _parts(given), strict=True)
            ]
            return tuple(found) if isinstance(given, tuple) else found[0]

        return replace(super()._spreads(spreads), kernel=each(self.kernel), mean=each(self.mean))

    def _residual(self, scales: Scales) -> Array:
        return Model._residual(replace(self, mean=self._joint_mean), scales)

    def _start(self, scales: Scales) -> Self:
        def each(given: Any, variance: Array) -> Any:
            if not isinstance(given, tuple):
                return start(given, scales._replace(variance=variance.mean()))
            own = (
                scales._replace(y=y[:, None], variance=v)
                for y, v in zip(scales.y.T, variance, strict=True)
            )
            return tuple(map(start, given, own))

        spread = (scales.y - scales.y[0]).var(axis=0)
        model = replace(self, mean=each(self.mean, spread))
        # A guess that is the same in every row says nothing of its function's variance.
        variance = (model._residual(scales) ** 2).mean(axis=0) + (spread == 0) * (self._block > 1)
        likelihood = self.likelihood._start(scales._replace(variance=scales.noise * spread[0]))
        return replace(model, kernel=each(self.kernel, variance), likelihood=likelihood)


@program
def _marginals(model: LatentGP, state: Conditioned, X: Rows) -> tuple[Array, Array]:
    mean, variance = state.moments(*model._view(X, slots_of(X)))
    return mean[:, 0] + model._mean_at(X), variance
