"""A Gaussian process that is seen through any likelihood."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import on_host, to_host
from jaxkern.core.inputs import as_mask, as_point, as_targets, without_gaps
from jaxkern.core.parameters import Frozen, Module, Scales, modules_in, replace, start
from jaxkern.covariance.nystrom import spread_rows
from jaxkern.covariance.solve import count_field, tol_field
from jaxkern.gp.model import (
    Data,
    Model,
    Unexplained,
    design,
    determining_rows,
    known_mean,
    require_identified,
    unexplained,
)
from jaxkern.inference.base import Evidence, Fitted, Inference
from jaxkern.inference.sites.base import Approximation, Latents, Limits, Seen
from jaxkern.inference.sites.variational import Variational, independence
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.kernels.reading import has_groups
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.given import Given, Key, counted
from jaxkern.likelihoods.labels import Ordinal
from jaxkern.means import (
    ConstantMean,
    Covariates,
    LinearMean,
    Mean,
    Trend,
    ZeroMean,
    mean_values,
    require_mean,
)
from jaxkern.observe.functionals import (
    Rows,
    as_values,
    laid_out,
    points_of,
    slots_of,
)
from jaxkern.observe.kernels import check_rows, over
from jaxkern.prediction import Prediction


def _as_given(parts: Any) -> Any:
    return tuple(parts) if isinstance(parts, list) else parts


def _parts(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


def _has_level(mean: Mean, moves: Any, data: Data) -> bool:
    """Whether the mean may rise by a constant. `moves` says which of its leaves are trained."""
    if isinstance(mean, ConstantMean | LinearMean):
        return moves.value if isinstance(mean, ConstantMean) else moves.intercept
    if not isinstance(mean, Trend):
        return False
    if mean.basis is None or isinstance(mean.basis, Covariates):
        return True
    if not on_host(mean, data):
        return False
    X = to_host(points_of(data.X))
    return bool(abs(unexplained(mean, X, np.ones((len(X), 1), data.y.dtype))(mean)).max() < 1e-4)  # type: ignore[arg-type]


class Stacked(Module):
    """Several means, side by side."""

    means: tuple[Mean, ...]

    _readers: ClassVar[tuple[str, ...]] = ("means",)

    def __call__(self, x: Any) -> Float[Array, " k"]:
        x = as_point(x)
        return jnp.concatenate([mean_values(mean, x[None], (1,)) for mean in self.means])


class LatentGP(Model):
    """y ~ p(y | f(x)), where f is a Gaussian process: labels, counts, or noise of any kind.

    `predict` and `sample` describe f, as `(m, n_latent)` if there are several latent functions.
    With `noisy=True`, `predict` describes the observation, with f integrated out.

    Attributes:
        kernel: The covariance of f. Several latent functions share it, or take a tuple.
        likelihood: One from [the table](latent.md), or a `Likelihood` of your own. What it needs
            of each row, such as `trials`, goes to the verbs in `given=`.
        mean: The mean of f: any callable pytree of one point, a tuple of them, or a `Trend`.
        tol: `Variational` stops when a step moves no marginal by this share of its width, and
            `Laplace` when it moves f by no more than this, beyond rounding. By default they are
            1e-7 and 1e-8, or 1e-4 in float32.
        max_steps: The most steps. Each solves one Gaussian regression.
        throw: Raise `ConvergenceError` if the search fails. Otherwise the likelihood is then
            `-inf`, and `posterior.converged` is false.
        inference: `Variational` or `Laplace`. A method of a `GP`, such as `StateSpace()`, stands
            for `Variational` over it.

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
    inference: Approximation | Inference = eqx.field(default=Variational(), kw_only=True)

    def _check(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(
                f"likelihood is {self.likelihood!r}, but must be Bernoulli() or Poisson(), or an "
                "instance of another Likelihood. For Gaussian noise, use GP."
            )
        if not isinstance(self.inference, Approximation | Inference):
            raise ValueError(
                f"inference is {self.inference!r}, but must be Variational(), Laplace(), or a "
                "method such as StateSpace()."
            )
        for name, require in (("kernel", require_kernel), ("mean", require_mean)):
            given, count = getattr(self, name), self.likelihood.n_latent
            if isinstance(given, tuple) and (len(given) != count or count == 1):
                raise ValueError(
                    f"{name} is a tuple of {len(given)}, but {self.likelihood._name} has {count} "
                    f"latent function(s). Give a single {name}, or one for each of several."
                )
            for part in _parts(given):
                require(part)  # type: ignore[operator]
        has_trend = any(isinstance(mean, Trend) for mean in _parts(self.mean))
        self._approximation._check_likelihood(self.likelihood, has_trend)
        super()._check()

    @property
    def _approximation(self) -> Approximation:
        is_plain = isinstance(self.inference, Inference)
        return Variational(method=self.inference) if is_plain else self.inference  # type: ignore

    @property
    def _limits(self) -> Limits:
        return Limits(self.tol, self.max_steps, self.throw)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.likelihood._shape

    @property
    def _kernels(self) -> tuple[Kernel, ...]:
        return _parts(self.kernel)

    def _matrices(self, dtype: Any) -> Array:
        return independence(len(self._kernels), self.likelihood.n_latent, dtype)

    @property
    def _mean(self) -> Mean:
        return Stacked(self.mean) if isinstance(self.mean, tuple) else self.mean

    def _exercise(self, X: Array) -> None:
        super()._exercise(X)
        self.likelihood._exercise(X)

    def _check_rows(self, X: Any, name: str = "X") -> Rows:
        found = [check_rows(kernel, X, name) for kernel in _parts(self.kernel)]
        return max(found, key=lambda rows: jnp.issubdtype(rows.dtype, jnp.floating))

    def _check_targets(
        self, X: Rows, y: Any, y_variance: Any, where: Any, given: Any = None
    ) -> Data:
        self._check_new_noise(X, y_variance)
        where = None if where is None else as_mask(where, (len(X),))
        y = as_targets(without_gaps(y, where), X)
        if y.size != len(y):
            raise ValueError(
                f"y has shape {y.shape}, but a LatentGP takes one output: shape ({len(y)},). Use "
                "one model for each column, or for classes, their codes and Softmax."
            )
        given = self._check_given(X, given, where)
        y = self.likelihood._checked(y, given, where)
        where = counted(where, self.likelihood._parts(to_host(given)).weight, (len(X),))
        return Data(X, y, None, where, given)

    def _as_numbers(self, y: Any) -> Any:
        return self.likelihood._as_numbers(y)

    @property
    def _keys_taken(self) -> tuple[dict[str, Key], str]:
        return self.likelihood._keys_taken, self.likelihood._name

    def _seen(self, data: Data) -> tuple[Seen, Any, Any]:
        """What the likelihood sees of each row; and the offsets, as `(n, k)`, and the weights."""
        data = data.filled()
        offset, weight, read = self.likelihood._parts(data.given)
        offset = 0 if offset is None else offset.reshape(len(offset), -1)
        return Seen(data.y.ravel(), read), offset, 1 if weight is None else weight

    def _check_problem(self, data: Data) -> None:
        approximation, seen = self._approximation, self._seen(to_host(data))[0]
        approximation._check_likelihood(self.likelihood, isinstance(self.mean, Trend))
        for kernel in self._kernels:
            approximation._check_problem(kernel, points_of(data.X), self.likelihood, seen)
        require_identified(self, data)

    def _check_new_noise(self, X: Rows, y_variance: Any) -> None:
        if y_variance is not None:
            raise ValueError(
                "y_variance was given, but the noise of a LatentGP is that of its likelihood. "
                "Leave it out."
            )

    def _latents(self, data: Data) -> Latents:
        X, (seen, offset, weight), slots = data.X, self._seen(data), slots_of(data.X)
        kernels = tuple(over(kernel, X.shape[1], slots) for kernel in self._kernels)
        kept = (
            jnp.ones_like(seen.y) if data.where is None else jnp.asarray(data.where, seen.y.dtype)
        )
        mean, H = known_mean(self, X, (len(X), self.likelihood.n_latent)), design(self, X)
        H = None if H is None else H * kept[:, None]
        rows = laid_out(X, slots)
        return Latents(kernels, rows, mean + offset, self.likelihood, seen, kept * weight, H)

    def _evidence(self, data: Data, hint: Any = None) -> Evidence:
        return self._approximation._evidence(self._latents(data), self._limits, hint)

    def _first_hint(self, data: Data) -> Any:
        return self._approximation._first_hint(self.likelihood, data.y)

    def _condition(self, data: Data) -> Fitted:
        return self._approximation._condition(self._latents(data), self._limits)

    def _leave_one_out(self, data: Data) -> Prediction:
        mean, variance = self._approximation._leave_one_out(self._latents(data), self._limits)
        shape = len(data.y), *(self._shape or data.y.shape[1:])
        mean = mean.reshape(len(mean), -1) - self._seen(data)[1]
        latent = Prediction(mean.reshape(shape), variance.reshape(shape))
        return self._observe(latent, given=data.given)

    def _observe(
        self, latent: Prediction, X: Rows = None, y_variance: Any = None, given: Given | None = None
    ) -> Prediction:
        return self.likelihood._predicted(latent, given or {})

    def _sample_prior(self, key: PRNGKeyArray, X: Rows, count: int, p: int) -> Array:
        # The latent functions are independent, so each kernel has a factor of its own.
        kernels, slots, method = self._kernels, slots_of(X), self._approximation._regression
        keys = [key] if len(kernels) == 1 else jax.random.split(key, len(kernels))
        each = p * self.likelihood.n_latent // len(kernels)
        draws = (
            method._sample_prior(
                key, over(kernel, X.shape[1], slots), laid_out(X, slots), count, each
            )
            for key, kernel in zip(keys, kernels, strict=True)
        )
        return jnp.concatenate(list(draws), axis=-1)

    def _sketched(self, data: Data) -> tuple[Self, Data] | None:
        found = self._approximation._sketch(self.likelihood, len(data.y))
        # A sample of single rows would break groups up.
        if found is None or slots_of(data.X) or has_groups(self.kernel):
            return None
        approximation, rows = found[0], spread_rows(len(data.y), found[1], 0)
        rows = np.union1d(rows, determining_rows(self, data))
        sample = jax.tree.map(lambda column: column[rows], to_host(data))
        return replace(self, inference=approximation), sample

    def _rough(self, data: Data) -> tuple[Array, Float[Array, "n k"]]:
        (y, read), offset, _ = self._seen(data)
        guess = self.likelihood._guess(y, **read).reshape(len(y), -1)
        return as_values(data.X, guess - offset, data.where)

    def _trained(self, frozen: Frozen, data: Data) -> tuple[bool, ...]:
        mask = super()._trained(frozen, data)
        if not any(isinstance(part, Ordinal) for part in modules_in(self.likelihood)):
            return mask
        # To move all the cuts is to move f, which a mean with a level does already.
        moves = jax.tree.unflatten(jax.tree.structure(self), mask)
        if not _has_level(self.mean, moves.mean, data):
            return mask
        held = jax.tree.map(
            lambda part: replace(part, centre=False) if isinstance(part, Ordinal) else part,
            moves,
            is_leaf=lambda part: isinstance(part, Ordinal),
        )
        return tuple(jax.tree.leaves(held))

    def _spreads(self, spreads: Float[Array, " k"]) -> Any:
        def each(given: Any) -> Any:
            own = spreads[:, None] if isinstance(given, tuple) else [spreads]
            found = [
                jax.tree.map(lambda _, s=s: s, part)
                for s, part in zip(own, _parts(given), strict=True)
            ]
            return tuple(found) if isinstance(given, tuple) else found[0]

        return replace(super()._spreads(spreads), kernel=each(self.kernel), mean=each(self.mean))

    def _start_on(self, data: Data, scales: Scales, left_by: Unexplained) -> Self:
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
        variance = (left_by(model._mean) ** 2).mean(axis=0) + (spread == 0) * bool(self._shape)
        likelihood = self.likelihood._start(scales._replace(variance=scales.noise * spread[0]))
        return replace(model, kernel=each(self.kernel, variance), likelihood=likelihood)
