"""The models with Gaussian noise, and how their data become an inference method's."""

import abc
import math
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.inputs import as_mask, as_targets, float_dtype, without_gaps
from jaxkern.core.parameters import Parameter, Scales, replace, start
from jaxkern.covariance.matrices import diagonal
from jaxkern.gp.model import (
    Data,
    Model,
    Unexplained,
    design,
    known_mean,
    require_identified,
    rows_each,
    view,
)
from jaxkern.gp.noise import (
    as_known_noise,
    by_group,
    check_function,
    group_variances,
    noise_field,
    noise_function,
    zero_in_gaps,
)
from jaxkern.inference.base import Conditioned, Evidence, Fitted, Inference, uninformative_noise
from jaxkern.inference.exact import Exact
from jaxkern.inference.sites.base import Latents, Seen
from jaxkern.inference.sites.stochastic import KnownNoise
from jaxkern.inference.trend import with_trend
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.likelihoods.given import NOT_NEGATIVE, Given, Key, counted
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.means import Mean, ZeroMean, require_mean
from jaxkern.observe.functionals import Rows, Slots, as_values, points_of, slots_of
from jaxkern.prediction import Prediction


class System(NamedTuple):
    """A regression as a method gets it.

    Attributes:
        weight: What each row was multiplied by.
        offset: What the evidence lacks, for each column: of those weights, and of the gaps.
    """

    method: Inference
    kernel: Kernel
    X: Array
    residual: Float[Array, "n p"]
    noise: Float[Array, " n"]
    weight: Any = 1
    offset: Any = 0

    @property
    def arguments(self) -> tuple[Kernel, Array, Array, Array]:
        """Those of a method's hooks."""
        return self.kernel, self.X, self.residual, self.noise

    def repeated(self, times: Float[Array, " n"], kept: Bool[Array, " n"] | None) -> Self:
        """The regression in which each row counts so many times: its density to that power."""
        logs = xlogy(1 - times, 2 * math.pi * self.noise) - jnp.log(times)
        return self._replace(noise=self.noise / times, offset=jnp.sum(logs, where=kept) / 2)

    def scaled(self, kept: Bool[Array, " n"] | None) -> Self:
        """The same regression with rows of unit variance, to which jitter and tolerances refer."""
        variance = jax.lax.stop_gradient(diagonal(self.kernel, self.X) + self.noise)
        weight = jax.lax.rsqrt(jnp.where(variance > 0, variance, 1))
        return self._replace(
            X=self.kernel._rescaled(self.X, weight),
            residual=self.residual * weight[:, None],
            noise=self.noise * weight**2,
            weight=weight,
            offset=self.offset + jnp.sum(jnp.log(weight), where=kept),
        )

    def keeping(self, kept: Bool[Array, " n"]) -> Self:
        """The regression on some rows. The others are zeros, whose noise makes them say nothing."""
        noise = uninformative_noise(diagonal(self.kernel, self.X) + self.noise)
        return self._replace(
            residual=jnp.where(kept[:, None], self.residual, 0),
            noise=jnp.where(kept, self.noise, noise),
            offset=self.offset + jnp.sum(~kept * jnp.log(2 * math.pi * noise)) / 2,
        )


class Gaussian(Model):
    """y = f + Gaussian noise. A subclass says how its rows and their noise are laid out."""

    _readers: ClassVar[tuple[str, ...]] = ("kernel", "mean", "noise_variance")

    if TYPE_CHECKING:  # each model places these fields among its own

        @property
        def noise_variance(self) -> Any: ...

    def _check(self) -> None:
        require_kernel(self.kernel)
        require_mean(self.mean)
        if not isinstance(self.inference, Inference):
            raise ValueError(
                f"inference is {self.inference!r}, but must be Exact(), Iterative(), "
                "Sparse(points), StateSpace() or Vecchia()."
            )
        super()._check()

    @abc.abstractmethod
    def _fixed_noise(self, noise: Any, X: Rows) -> Any:
        """A noise variance that is no function, to broadcast to `(n, _block)`."""

    @property
    def _keys_taken(self) -> tuple[dict[str, Key], str]:
        return {"offset": Key(shape=self._shape), "weight": NOT_NEGATIVE}, type(self).__name__

    def _with_given(self, data: Data, given: Any) -> Data:
        """Checked data, with what the user has given."""
        given = self._check_given(data.X, given, data.where)
        where = counted(data.where, to_host(given).get("weight"), (len(data.X), *self._shape))
        return data._replace(where=where, given=given)

    def _method(self, data: Data) -> Inference:
        return self.inference

    def _exercise(self, X: Array) -> None:
        super()._exercise(X)
        if callable(self.noise_variance):
            jax.vmap(self.noise_variance)(X)

    def _known_noise(self, X: Rows, y_variance: Any) -> Any:
        """The noise of each row and output, outside a program."""
        if callable(self.noise_variance):
            noise = check_function(self.noise_variance, X, rows_each(self))
        else:
            noise = self._fixed_noise(to_host(self.noise_variance), X)
        return noise if y_variance is None else noise + _by_row(to_host(y_variance))

    def _check_problem(self, data: Data) -> None:
        def noise() -> Any:
            found = self._known_noise(data.X, data.y_variance)
            return found if data.where is None else found + ~_by_row(to_host(data.where))

        self._known_noise(data.X, None)
        self.inference._check_problem(self.kernel, points_of(data.X), noise)
        require_identified(self, data)

    def _check_new_noise(self, X: Rows, y_variance: Any) -> Array | None:
        self._known_noise(X, None)
        shapes = [(len(X),), (len(X), rows_each(self))]
        return as_known_noise(y_variance, shapes, float_dtype(X))

    def _noise(self, X: Rows, y_variance: Array | None) -> Float[Array, " rows"]:
        """The noise variance of each of a method's rows."""
        noise = jnp.zeros((len(X), rows_each(self)), float_dtype(X))
        if callable(self.noise_variance):
            noise += noise_function(self.noise_variance, X, rows_each(self))
        else:
            noise += self._fixed_noise(self.noise_variance, X)
        return (noise if y_variance is None else noise + _by_row(y_variance)).ravel()

    def _times(self, data: Data) -> Any:
        """How many times each of a method's rows counts, if it is kept."""
        if "weight" not in data.given:
            return 1
        return jnp.repeat(data.filled().given["weight"], rows_each(self))

    def _system(self, data: Data, slots: Slots | None = None) -> System:
        kernel, rows = view(self, data.X, slots)
        residual = (less_offset(data) - known_mean(self, data.X, data.y.shape)).reshape(
            len(rows), -1
        )
        method, noise = self._method(data), self._noise(data.X, data.y_variance)
        system, H = System(method, kernel, rows, residual, noise), design(self, data.X)
        kept = None if data.where is None else jnp.asarray(data.where).ravel()
        if "weight" in data.given:
            system = system.repeated(self._times(data), kept)
        if kernel._is_encoded and method is self.inference:  # its rows differ in their units
            system = system.scaled(kept)
        if H is not None:
            H = (H.T * system.weight * (1 if kept is None else kept)).T
        system = system._replace(method=with_trend(method, H))
        return system if kept is None else system.keeping(kept)

    def _sketched(self, data: Data) -> tuple[Self, Data] | None:
        method = self.inference._sketch(len(data.X) * rows_each(self))
        return None if method is None else (replace(self, inference=method), data)

    def _evidence(self, data: Data, hint: Any = None) -> Evidence:
        system = self._system(data)
        evidence = system.method._evidence(*system.arguments)
        if isinstance(system.offset, int):
            return evidence
        return evidence._affine(1, system.residual.shape[1] * system.offset)

    def _latents(self, data: Data) -> Latents:
        system = self._system(data._replace(y=less_offset(data), where=None, given={}))
        residual, noise = system.residual, system.noise
        weight = jnp.ones_like(noise) if data.where is None else jnp.ravel(data.where) + 0 * noise
        # A row that is left out may have no noise at all.
        own = {
            "noise": jnp.where(weight > 0, noise, 1),
            "constant": jnp.log(system.weight + 0 * noise),
        }
        likelihood, y = KnownNoise(residual.shape[1]), Seen(residual, own)
        weight *= self._times(data)
        return Latents((system.kernel,), system.X, 0 * residual, likelihood, y, weight)

    def _condition(self, data: Data) -> Fitted:
        system = self._system(data)
        return system.method._fitted(*system.arguments)

    def _update(self, state: Conditioned, data: Data, slots: Slots) -> Conditioned:
        """The state with further rows. Its own are in this layout already."""
        system = self._system(data, slots)
        return self.inference._update(state, *system.arguments)

    def _leave_one_out(self, data: Data) -> Prediction:
        y, system = data.y, self._system(data)
        error, variance = system.method._leave_one_out(*system.arguments)
        error, variance = (error.T / system.weight).T, variance / system.weight**2
        if "weight" in data.given:  # what is predicted is one observation, and not their mean
            variance += self._noise(data.X, data.y_variance) * (1 - 1 / self._times(data))
        variance = jnp.broadcast_to(variance[:, None], error.shape)
        return Prediction(y - error.reshape(y.shape), variance.reshape(y.shape))

    def _observe(
        self, latent: Prediction, X: Rows, y_variance: Array | None, given: Given
    ) -> Prediction:
        noise, covariance = self._noise(X, y_variance), latent.covariance
        if covariance is not None:
            square = covariance.reshape(len(noise), len(noise))
            covariance = add_diagonal(square, noise).reshape(covariance.shape)
        variance = latent.variance.reshape(len(noise), -1) + noise[:, None]
        mean = (latent.mean.T + given["offset"].T).T if "offset" in given else latent.mean
        return Prediction(mean, variance.reshape(mean.shape), covariance)

    def _rough(self, data: Data) -> tuple[Array, Float[Array, "n p"]]:
        return as_values(data.X, less_offset(data).reshape(len(data.y), -1), data.where)

    def _with_noise(self, natural: Any, scales: Scales) -> Self:
        """The start with these noise variances. A zero stays, and a function starts itself."""
        noise = self.noise_variance
        if not eqx.is_array(noise):
            return replace(
                self, noise_variance=start(noise, scales._replace(variance=natural.mean()))
            )
        value = namespace(natural, noise).where((natural > 0) & (noise > 0), natural, noise)
        return replace(self, noise_variance=value.astype(noise.dtype))


def less_offset(data: Data) -> Array:
    if "offset" not in data.given:
        return data.y
    data = data.filled()
    return (data.y.T - data.given["offset"].T).T


def _by_row(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 else values


class GP(Gaussian):
    """y = f(x) + noise, where f is a Gaussian process.

    Attributes:
        kernel: The covariance of f.
        mean: The mean of f: any callable pytree of one point, or a `Trend`.
        noise_variance: The variance of the noise: a scalar, a value for each group of a stack, or a
            callable pytree of one point. Zero makes the rows noise-free, and is not trained.
            Known noise for each row goes to the verbs, as `y_variance`.
        inference: How to compute: `Exact`, `Iterative`, `Sparse`, `StateSpace` or `Vecchia`.

    Example:
        ```python
        gp = jk.GP(jk.Matern52(), mean=jk.ConstantMean(), noise_variance=0.1)
        jk.log_marginal_likelihood(gp, [0.0, 1.0, 2.0], [1.0, 0.5, -0.2])
        ```
    """

    kernel: Kernel
    mean: Mean = ZeroMean()
    noise_variance: Parameter = noise_field()
    inference: Inference = Exact()

    def _check_targets(
        self, X: Rows, y: Any, y_variance: Any, where: Any, given: Any = None
    ) -> Data:
        where = None if where is None else as_mask(where, (len(X),))
        y, shapes = as_targets(without_gaps(y, where), X), [(len(X),), (len(X), 1)]
        if y_variance is not None and where is not None:
            y_variance = zero_in_gaps(y_variance, where)
        return self._with_given(
            Data(X, y, as_known_noise(y_variance, shapes, y.dtype), where), given
        )

    def _fixed_noise(self, noise: Any, X: Rows) -> Any:
        noise = by_group(noise, X)
        return noise[:, None] if np.ndim(noise) else noise

    def _start_on(self, data: Data, scales: Scales, left_by: Unexplained) -> Self:
        mean, noise = start(self.mean, scales), self.noise_variance
        residual = left_by(mean)
        kernel = self.kernel._start(scales._replace(variance=(residual**2).mean()))
        model = replace(self, mean=mean, kernel=kernel)
        is_grouped = eqx.is_array(noise) and noise.ndim > 0
        if not is_grouped and not slots_of(data.X):
            return model._with_noise(scales.noise * residual.var(axis=0).mean(), scales)
        # Noise is in the units of the observations, and not in those of f.
        each = group_variances(data.X, less_offset(data).reshape(len(data.y), -1), data.where)
        least = namespace(each).where(each > 0, each, each.max()).min()
        return model._with_noise(scales.noise * (each if is_grouped else least), scales)
