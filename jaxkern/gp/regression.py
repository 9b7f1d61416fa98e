"""The models with Gaussian noise, and how their data become an inference method's."""

import abc
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxkern.core.arrays import namespace, on_host, to_host
from jaxkern.core.inputs import as_mask, as_targets, float_dtype, require, without_gaps
from jaxkern.core.parameters import Parameter, Scales, cast, hold, replace, start
from jaxkern.covariance.matrices import diagonal
from jaxkern.gp.model import Data, Model
from jaxkern.gp.noise import (
    as_known_noise,
    by_group,
    check_function,
    group_variances,
    noise_field,
    noise_function,
)
from jaxkern.inference import trend
from jaxkern.inference.base import Conditioned, Evidence, Inference, uninformative_noise
from jaxkern.inference.exact import Exact
from jaxkern.inference.sites.base import Latents
from jaxkern.inference.sites.stochastic import Normal
from jaxkern.inference.trend import Coefficients
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.means import Mean, Trend, ZeroMean, mean_values
from jaxkern.observe.functionals import Rows, Slots, points_of, slots_of
from jaxkern.observe.kernels import Masked
from jaxkern.prediction import Prediction
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import on_rows


class System(NamedTuple):
    """A regression, with the rows of an encoded kernel scaled to unit variance.

    Attributes:
        H: The basis of a `Trend`, or None.
        weight: What each row was multiplied by.
        offset: What the evidence lacks, for each column: of those weights, and of the gaps.
    """

    method: Inference
    kernel: Kernel
    X: Array
    residual: Float[Array, "n p"]
    noise: Float[Array, " n"]
    H: Float[Array, "n q"] | None
    weight: Any
    offset: Any

    @property
    def arguments(self) -> tuple[Kernel, Array, Array, Array]:
        """Those of a method's hooks."""
        return self.kernel, self.X, self.residual, self.noise

    def scaled(self, weight: Float[Array, " n"]) -> Self:
        """The same regression, in other units for each row."""
        residual, H = jax.tree.map(lambda a: a * weight[:, None], (self.residual, self.H))
        X, noise = self.kernel._rescaled(self.X, weight), self.noise * weight**2
        return self._replace(X=X, residual=residual, noise=noise, H=H, weight=weight)

    def keeping(self, kept: Bool[Array, " n"], *, masked: bool) -> Self:
        """The regression on some rows. The others are zeros with a vast noise, so say nothing.

        If they are `masked` from the kernel instead, they add not even rounding to the evidence.
        """
        residual, H = jax.tree.map(
            lambda a: jnp.where(kept[:, None], a, 0), (self.residual, self.H)
        )
        system = self._replace(residual=residual, H=H)
        if masked:  # this variance gives a zero the density 1
            X, noise = jnp.hstack([self.X, kept[:, None]]), jnp.full_like(self.noise, 0.5 / math.pi)
            system = system._replace(kernel=Masked(self.kernel), X=X)
        else:
            noise = uninformative_noise(diagonal(self.kernel, self.X) + self.noise)
            offset = self.offset + jnp.sum(~kept * jnp.log(2 * math.pi * noise)) / 2
            system = system._replace(offset=offset)
        return system._replace(noise=jnp.where(kept, self.noise, noise))

    def with_trend(self) -> tuple[Self, Coefficients | None]:
        """The regression whose further columns stand for a `Trend`, and its coefficients."""
        if self.H is None:
            return self, None
        beta = trend.estimate(self[:6])  # type: ignore[arg-type]
        return self._replace(residual=beta.columns(self.residual, self.H)), beta


class Gaussian(Model):
    """y = f + Gaussian noise. A subclass says how its rows and their noise are laid out."""

    if TYPE_CHECKING:  # each model places these fields among its own

        @property
        def noise_variance(self) -> Any: ...

        @property
        def inference(self) -> Inference: ...

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.inference, Inference):
            raise ValueError(
                f"inference is {self.inference!r}, but must be Exact(), Iterative(), "
                "Sparse(points), StateSpace() or Vecchia()."
            )

    @abc.abstractmethod
    def _fixed_noise(self, noise: Any, X: Rows) -> Any:
        """A noise variance that is no function, to broadcast to `(n, _block)`."""

    def _method(self, data: Data) -> Inference:
        return self.inference

    def _exercise(self, X: Array) -> None:
        self.kernel._exercise(X)
        jax.vmap(self.mean._row if isinstance(self.mean, Trend) else self.mean)(X)
        if callable(self.noise_variance):
            jax.vmap(self.noise_variance)(X)

    def _known_noise(self, X: Rows, y_variance: Any) -> Any:
        """The noise of each row and output, outside a program."""
        if callable(self.noise_variance):
            noise = check_function(self.noise_variance, X, self._block)
        else:
            noise = self._fixed_noise(to_host(self.noise_variance), X)
        return noise if y_variance is None else noise + _by_row(to_host(y_variance))

    def _check_problem(self, data: Data) -> None:
        def noise() -> Any:
            found = self._known_noise(data.X, data.y_variance)
            return found if data.where is None else found + ~_by_row(to_host(data.where))

        self._known_noise(data.X, None)
        self.inference._check_problem(self.kernel, points_of(data.X), noise)
        if isinstance(self.mean, Trend) and on_host(self, data):
            _require_identified(to_host(_design(self.mean, data.X)), to_host(data.where))

    def _check_new_noise(self, X: Rows, y_variance: Any) -> Array | None:
        self._known_noise(X, None)
        shapes = [(len(X),), (len(X), self._block)]
        return as_known_noise(y_variance, shapes, float_dtype(X))

    def _noise(self, X: Rows, y_variance: Array | None) -> Float[Array, " rows"]:
        """The noise variance of each of a method's rows."""
        noise = jnp.zeros((len(X), self._block), float_dtype(X))
        if callable(self.noise_variance):
            noise += noise_function(self.noise_variance, X, self._block)
        else:
            noise += self._fixed_noise(self.noise_variance, X)
        return (noise if y_variance is None else noise + _by_row(y_variance)).ravel()

    def _mean_at(self, X: Rows, shape: tuple[int, ...] | None = None) -> Array:
        return mean_values(ZeroMean() if isinstance(self.mean, Trend) else self.mean, X, shape)

    def _design(self, X: Rows) -> Float[Array, "rows q"] | None:
        """A `Trend`'s basis at each of a method's rows."""
        if not isinstance(self.mean, Trend):
            return None
        return jnp.kron(self.mean._design(X), jnp.eye(self._block, dtype=float_dtype(X)))

    def _system(self, data: Data, slots: Slots | None = None, *, masked: bool = False) -> System:
        X, y, y_variance, where = data
        kernel, rows = self._view(X, slots_of(X) if slots is None else slots)
        residual = (y - self._mean_at(X, y.shape)).reshape(len(rows), -1)
        method, noise = self._method(data), self._noise(X, y_variance)
        system = System(method, kernel, rows, residual, noise, self._design(X), 1, 0)
        kept = None if where is None else jnp.asarray(where).ravel()
        if kernel._is_encoded and method is self.inference:
            # Then jitter and tolerances are relative to each row, whatever its units.
            variance = jax.lax.stop_gradient(diagonal(kernel, rows) + noise)
            system = system.scaled(jax.lax.rsqrt(jnp.where(variance > 0, variance, 1)))
            system = system._replace(offset=jnp.sum(jnp.log(system.weight), where=kept))
        return system if kept is None else system.keeping(kept, masked=masked and method._pads)

    def _prepared(self, X: Rows) -> Self:
        if type(self.inference)._prepare is Inference._prepare:
            return self
        method = self.inference._prepare(*self._view(X, slots_of(X)))
        if type(method) is not type(self.inference):
            raise ValueError(
                f"{type(self.inference).__name__}._prepare returned {method!r}, but must return a "
                "method of its own class."
            )
        return replace(self, inference=hold(method))

    def _sketched(self, data: Data) -> tuple[Self, Data] | None:
        method = self.inference._sketch(len(data.X) * self._block)
        return None if method is None else (replace(self, inference=method), data)

    def _evidence(self, data: Data) -> Evidence:
        system = self._system(data, masked=True)
        if system.H is None:
            evidence = system.method._evidence(*system.arguments)
        else:
            evidence = trend.restricted_evidence(system[:6])  # type: ignore[arg-type]
        if isinstance(system.offset, int):
            return evidence
        return evidence._affine(1, system.residual.shape[1] * system.offset)

    def _latents(self, data: Data) -> Latents:
        if isinstance(self.mean, Trend):
            raise ValueError(
                "A Trend ties all the rows together, so it cannot be fitted in batches. Use "
                "LinearMean or ConstantMean, or leave out batch_size."
            )
        _, kernel, X, residual, noise, _, unit, _ = self._system(data._replace(where=None))
        weight = jnp.ones_like(noise) if data.where is None else jnp.ravel(data.where) + 0 * noise
        # A row that is left out may have no noise at all.
        y = residual, jnp.where(weight > 0, noise, 1), jnp.log(unit + 0 * noise)
        return Latents((kernel,), X, jnp.zeros_like(residual), Normal(residual.shape[1]), y, weight)

    def _condition(self, data: Data) -> tuple[Conditioned, Coefficients | None]:
        system, beta = self._system(data).with_trend()
        return system.method._condition(*system.arguments), beta

    def _update(self, state: Conditioned, data: Data, slots: Slots) -> Conditioned:
        """The state with further rows. Its own are in this layout already."""
        system = self._system(data, slots)
        return self.inference._update(state, *system.arguments)

    def _leave_one_out(self, data: Data) -> Prediction:
        y, (system, beta) = data.y, self._system(data).with_trend()
        error, variance = system.method._leave_one_out(*system.arguments)
        if beta is not None:
            error, variance = trend.without_each_row(error, variance, beta.mean.shape[1])
        error, variance = (error.T / system.weight).T, variance / system.weight**2
        variance = jnp.broadcast_to(variance[:, None], error.shape)
        return Prediction(y - error.reshape(y.shape), variance.reshape(y.shape))

    def _observe(self, latent: Prediction, X: Rows, y_variance: Array | None) -> Prediction:
        noise, covariance = self._noise(X, y_variance), latent.covariance
        if covariance is not None:
            square = covariance.reshape(len(noise), len(noise))
            covariance = add_diagonal(square, noise).reshape(covariance.shape)
        variance = latent.variance.reshape(len(noise), -1) + noise[:, None]
        return Prediction(latent.mean, variance.reshape(latent.mean.shape), covariance)

    def _sample_prior(self, key: PRNGKeyArray, X: Rows, count: int, p: int) -> Array:
        kernel, rows = self._view(X, slots_of(X))
        return self.inference._sample_prior(key, kernel, rows, count, p // self._block)

    def _residual(self, scales: Scales) -> Array:
        if not isinstance(self.mean, Trend):
            return super()._residual(scales)
        H = on_rows(_design, self.mean, scales.X)
        Q = namespace(H, scales.y).linalg.qr(H)[0]
        return scales.y - Q @ (Q.T @ scales.y)

    def _with_noise(self, natural: Any, scales: Scales) -> Self:
        """The start with these noise variances. A zero stays, and a function starts itself."""
        noise = self.noise_variance
        if not eqx.is_array(noise):
            return replace(
                self, noise_variance=start(noise, scales._replace(variance=natural.mean()))
            )
        value = namespace(natural, noise).where((natural > 0) & (noise > 0), natural, noise)
        return replace(self, noise_variance=value.astype(noise.dtype))


def _by_row(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 else values


@program
def _design(mean: Trend, X: Rows) -> Array:
    return cast(mean, float_dtype(X))._design(X)


def _require_identified(H: Any, where: Any) -> None:
    for rows in [H] if where is None else (H[kept] for kept in _by_row(where).T):
        require(rows, np.isfinite, "Trend's basis", "finite")
        if len(rows) < H.shape[1] or not trend.is_identified(np.linalg.qr(rows, mode="r")):
            raise ValueError(
                f"Trend's basis has {H.shape[1]} columns, which are collinear on these {len(rows)} "
                "rows, so the data do not determine its coefficients. Drop a column, or centre X. "
                "Derivatives alone say nothing of a constant."
            )


# The Gaussian process with Gaussian noise.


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

    def _check_targets(self, X: Rows, y: Any, y_variance: Any, where: Any) -> Data:
        where = None if where is None else as_mask(where, (len(X),))
        y, shapes = as_targets(without_gaps(y, where), X), [(len(X),), (len(X), 1)]
        if y_variance is not None and where is not None:
            y_variance = without_gaps(y_variance, where, "y_variance")
        return Data(X, y, as_known_noise(y_variance, shapes, y.dtype), where)

    def _fixed_noise(self, noise: Any, X: Rows) -> Any:
        noise = by_group(noise, X)
        return noise[:, None] if np.ndim(noise) else noise

    @property
    def _pads(self) -> bool:
        return self.inference._pads

    def _start_on(self, data: Data, scales: Scales) -> Self:
        model, noise = self._start(scales), self.noise_variance
        is_grouped = eqx.is_array(noise) and noise.ndim > 0
        if not is_grouped and not slots_of(data.X):
            return model._with_noise(
                scales.noise * model._residual(scales).var(axis=0).mean(), scales
            )
        # Noise is in the units of the observations, and not in those of f.
        each = group_variances(data.X, data.y.reshape(len(data.y), -1), data.where)
        least = namespace(each).where(each > 0, each, each.max()).min()
        return model._with_noise(scales.noise * (each if is_grouped else least), scales)
