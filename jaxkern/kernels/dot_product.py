"""The constant kernel, and those that depend on where the origin is."""

import functools
from collections.abc import Hashable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.inputs import as_count
from jaxkern.core.parameters import Parameter, Scales, amount, replace, scalar
from jaxkern.core.precision import matmul, safe_sqrt
from jaxkern.kernels.base import Kernel, corners, with_variance
from jaxkern.kernels.chains import Chain, Powers, Walk
from jaxkern.kernels.distance import squared_distances
from jaxkern.kernels.spectra import Frequencies, Plane, Source
from jaxkern.runtime.loops import select


class Constant(Kernel):
    """variance, whatever the points: a random intercept."""

    variance: Parameter = scalar(units="y2")

    _readers: ClassVar[tuple[str, ...]] = ()

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance

    def _integrals(self, centers: Array, a: Array, b: Array) -> Array:
        return jnp.full(len(centers), self.variance * (b - a))

    def _double_integral(self, first: Array, second: Array) -> Array:
        return self.variance * (first[1] - first[0]) * (second[1] - second[0])

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        amplitude = jnp.full(source.count, jnp.sqrt(self.variance))
        return jnp.zeros((source.count, d), amplitude.dtype), amplitude

    def _markov(self) -> list[Chain]:
        return [Chain(self.variance)]

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return {}


class Linear(Kernel):
    """variance · x·z: a random plane through the origin."""

    variance: Parameter = scalar(units="y2")

    _has_second_guess: ClassVar[bool] = True

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * matmul(x, z)

    def _integrals(self, centers: Array, a: Array, b: Array) -> Array:
        return self.variance * centers[:, 0] * (b - a) * (b + a) / 2

    def _double_integral(self, first: Array, second: Array) -> Array:
        return self._integrals(jnp.mean(second)[None, None], *first)[0] * (second[1] - second[0])

    def _draw(self, source: Source, d: int, variance: Any) -> Plane:
        return Plane(jnp.sqrt(variance * self.variance) * source.normal(d)[0])

    def _markov(self) -> list[Chain]:
        return [Chain(self.variance, bases=(Powers(1, None),))]

    def _start(self, scales: Scales) -> Self:
        return _far_from_zero(with_variance(self, scales), scales, 1)


class Polynomial(Kernel):
    """variance · (x·z + offset)^degree.

    The degree is a static positive integer. An offset of zero is structure, and is not trained.
    """

    degree: int = eqx.field(static=True, converter=lambda p: as_count(p, "degree"))
    offset: Parameter = scalar(units="x2", may_be_zero=True)
    variance: Parameter = scalar(units="y2")

    _has_second_guess: ClassVar[bool] = True

    def __call__(self, x: Array, z: Array) -> Array:
        return self.variance * jnp.power(matmul(x, z) + amount(self.offset), self.degree)

    def _markov(self) -> list[Chain]:
        offset = self.offset if eqx.is_array(self.offset) else None
        return [Chain(self.variance, bases=(Powers(self.degree, offset),))]

    def _start(self, scales: Scales) -> Self:
        return _far_from_zero(with_variance(super()._start(scales), scales), scales, self.degree)


def _far_from_zero(kernel: Any, scales: Scales, degree: int) -> Any:
    """For a second guess, the variance at which the highest power alone varies as much as y does.

    On inputs such as years, a kernel that is only as large as y's variance is all but constant.
    """
    X = scales.X.astype(kernel.variance.dtype)
    value = scales.variance / (X - X[0]).var(axis=0).sum() ** degree
    usable = (scales.attempt > 2) & (value > 0) & (value < np.inf)
    return replace(kernel, variance=select(usable, value, kernel.variance))


# The kernel of an infinitely wide neural network with one hidden layer.


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _angular(s: Array, t: Array, order: int) -> Array:
    """J(θ), from s = ‖u − v‖² and t = ‖u + v‖² for unit vectors; arccos(u·v) would lose digits."""
    rest = jnp.pi - 2 * jnp.arctan2(jnp.sqrt(s), jnp.sqrt(t))
    sin, cos = jnp.sqrt(s * t) / 2, (t - s) / 4
    return (rest, sin + rest * cos, 3 * sin * cos + rest * (1 + 2 * cos**2))[order]


@_angular.defjvp
def _angular_jvp(order: int, primals: Any, tangents: Any) -> Any:
    # The slope in cos θ is order² times J one order down, which keeps the curvature at x = z.
    (s, t), (ds, dt) = primals, tangents
    if order > 0:
        slope = order**2 * _angular(s, t, order - 1)
    else:
        slope = jnp.where(s * t == 0, 0, 2 / jnp.sqrt(jnp.where(s * t == 0, 1, s * t)))
    return _angular(s, t, order), slope * jnp.where(s < t, -ds, dt) / 2


class ArcCosine(Kernel):
    """2·variance·E[φ(w·x̃) φ(w·z̃)], for w ~ N(0, I), x̃ = (x, √offset) and φ(a) = aᵒʳᵈᵉʳ·[a > 0].

    It equals variance · (‖x̃‖‖z̃‖)ᵒʳᵈᵉʳ · J(θ)/π, where θ is the angle between x̃ and z̃:

    | order | hidden units | J(θ) |
    |---|---|---|
    | 0 | step | π − θ |
    | 1 | ReLU | sin θ + (π − θ) cos θ |
    | 2 | squared ReLU | 3 sin θ cos θ + (π − θ)(1 + 2 cos²θ) |

    The order is static. The offset is the variance of the units' biases; zero is structure, and
    is not trained. The units' kinks lie around the origin, so centre the inputs.

    Example:
        ```python
        K = jk.gram(jk.ArcCosine(order=1), [[0.0, 1.0], [1.0, -1.0]])
        ```
    """

    order: int = eqx.field(static=True, default=1, converter=lambda p: as_count(p, "order", 0))
    offset: Parameter = scalar(units="x2", may_be_zero=True)
    variance: Parameter = scalar(units="y2")

    def _check(self) -> None:
        if self.order > 2:
            raise ValueError(f"order is {self.order}, but must be 0, 1 or 2.")

    def _features(self, X: Array) -> Any:
        X = jnp.hstack([X, jnp.full((len(X), 1), self.offset**0.5, X.dtype)])
        norms = safe_sqrt(jnp.sum(X**2, axis=1))
        return X / jnp.where(norms == 0, 1, norms)[:, None], norms**self.order

    def _block(self, F: Any, G: Any) -> Array:
        (U, left), (V, right) = F, G
        ones = jnp.ones_like(U[0])
        s, t = (squared_distances(U, W, ones, self.order > 0) for W in (V, -V))
        return self.variance / jnp.pi * left[:, None] * right * _angular(s, t, self.order)

    @property
    def _smoothness(self) -> int | None:  # type: ignore[override]
        return self.order

    def _start(self, scales: Scales) -> Self:
        return with_variance(super()._start(scales), scales)


class Brownian(Kernel):
    """variance · min(x, z) for times x, z ≥ 0: a random walk that is zero at time zero.

    In general it is variance · (‖x‖ + ‖z‖ − ‖x − z‖)/2. Negative times are then an independent
    walk, and several columns give Lévy's Brownian field. Add `Constant()` for an unknown start.

    Example:
        ```python
        K = jk.gram(jk.Brownian(), [1.0, 2.0, 3.0])  # K[i, j] is min(i, j) + 1
        ```
    """

    variance: Parameter = scalar(units="y2")

    _smoothness: ClassVar[int] = 0

    def __call__(self, x: Array, z: Array) -> Array:
        return self._value(x, z) + corners(x[None], z[None], 0)[0, 0]

    def _block(self, F: Array, G: Array) -> Array:
        values = jax.vmap(jax.vmap(self._value, (None, 0)), (0, None))(F, G)
        return values + (len(F) == 1 and F is not G and corners(F, G, 0))

    def _value(self, x: Array, z: Array) -> Array:
        if x.size == 1:
            # The same value, without the cancellation when one time is far larger than the other.
            after, before = jnp.minimum(x[0], z[0]), -jnp.maximum(x[0], z[0])
            return self.variance * (jnp.maximum(after, 0) + jnp.maximum(before, 0))
        a, b, between = (safe_sqrt(jnp.sum(v**2)) for v in (x, z, x - z))
        return self.variance * (a + b - between) / 2

    def _markov(self) -> list[Chain]:
        return [Chain(self.variance, lags=(Walk(),))]

    def _start(self, scales: Scales) -> Self:
        return with_variance(self, scales)
