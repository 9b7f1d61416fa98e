"""The bound on one batch of rows, and the natural-gradient step of q that the batch suggests."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.covariance.nystrom import as_landmarks
from jaxkern.inference.sites.base import Latents
from jaxkern.inference.sites.bound import (
    Basis,
    Gaussians,
    expected,
    features,
    first_sites,
    gathered,
    slopes,
    times_each,
    with_prior,
)
from jaxkern.runtime.loops import select

_ROWS_PER_POINT = 8  # the fewest that q averages over, for each inducing point


class KnownNoise(eqx.Module):
    """The likelihood of a regression with p outputs. A row's y is its residuals."""

    outputs: int = eqx.field(static=True)

    _is_log_concave: ClassVar[bool] = True

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.outputs,)

    def _expected(
        self, y: Array, mean: Array, variance: Array, noise: Array, constant: Array
    ) -> Array:
        errors = ((y - mean) ** 2 + variance) / noise
        return jnp.sum(constant - (errors + jnp.log(2 * math.pi * noise)) / 2)

    def _sites(self, y: Array, noise: Array, constant: Array) -> tuple[Array, Array]:
        return y, jnp.broadcast_to(1 / noise[:, None], y.shape)


class Estimate(NamedTuple):
    """What a batch says of q."""

    latents: Latents
    At: Float[Array, "kernels m b"]
    mean: Float[Array, "b k"]
    variance: Float[Array, "b k"]


class Running(NamedTuple):
    """q, with its precision, and the number of batches that it has seen."""

    gaussians: Gaussians
    precision: Float[Array, "k m m"]
    steps: Float[Array, ""]

    def moved(self, estimate: Estimate, share: Any) -> Self:
        """q after a step, on a batch that has this share of all the rows."""
        (latents, At, *moments), (values, R) = estimate, self.gaussians
        least = jnp.clip(len(latents.X) / self._window(jnp.sum(latents.weight)), share, 1)
        rate = jnp.maximum(1 / (self.steps + 1), jnp.minimum(least, 0.5)).astype(values.dtype)
        _, slope, sharpness = slopes(*latents.seen, *moments)
        is_concave = latents.likelihood._is_log_concave
        inner, gradient = gathered(
            At, slope, jnp.maximum(sharpness, 0) if is_concave else sharpness
        )
        change = rate * (with_prior(inner) - self.precision)
        if not is_concave:
            # The second-order term of Lin, Schmidt and Khan (2020) keeps it positive definite.
            half = matmul(change, R.mT)
            change += matmul(half, half.mT) / 2
        step = Gaussians.of(self.precision + change, rate * (gradient - values))
        values += self._share_of(step.values, estimate, rate) * step.values
        new = type(self)(Gaussians(values, step.R), self.precision + change, self.steps + 1)
        return select(jnp.isfinite(values).all(), new, self)

    def _window(self, rows: Array) -> Array:
        """How many of the latest rows q should average over: more, the less each one says.

        A long window lags behind the hyperparameters. A short one leaves noise in q, which the
        kernel's variance then shrinks to hide.
        """
        m = self.precision.shape[-1]
        signal = (jnp.mean(jnp.trace(self.precision, axis1=1, axis2=2)) - m) / jnp.maximum(rows, 1)
        return _ROWS_PER_POINT * m * (1 + 1 / jnp.maximum(signal, 0.1))

    def _share_of(self, step: Float[Array, "k m"], estimate: Estimate, rate: Array) -> Array:
        """The best share of a step in the mean. Under a log link, all may be far too much."""
        latents, At, mean, variance = estimate
        moves = times_each(step, At).T
        stiffness = (
            (1 - rate) / rate * jnp.sum(step * matmul(self.precision, step[..., None])[..., 0])
        )

        def gain(t: Array) -> Array:
            fit = jnp.sum(expected(*latents.seen, mean + t * moves, variance))
            return fit - (jnp.sum((self.gaussians.values + t * step) ** 2) + t**2 * stiffness) / 2

        shares = jnp.asarray([1, 0.2, 0.02, 1e-3], step.dtype)
        return shares[jnp.argmax(jnp.nan_to_num(jax.vmap(gain)(shares), nan=-jnp.inf))]


def _projected(latents: Latents, points: Array) -> Any:
    basis = Basis.of(latents.kernels, as_landmarks(latents.kernels[0], points, latents.X))
    return basis.project(features(latents.kernels, latents.X))


def first_q(latents: Latents, points: Array) -> Running:
    """The q of a regression on rough values of f in one batch."""
    centre, sharpness = first_sites(latents)
    inner, shift = gathered(
        _projected(latents, points).At, sharpness * (centre - latents.mean), sharpness
    )
    precision = with_prior(inner)
    return Running(Gaussians.of(precision, shift), precision, jnp.ones((), shift.dtype))


def on_batch(latents: Latents, points: Array, q: Running) -> tuple[Float[Array, ""], Estimate]:
    """An unbiased estimate of the bound."""
    At, rest = _projected(latents, points)
    mean, variance = q.gaussians.marginals(At)
    moments = latents.mean + mean, rest.T + variance
    value = jnp.sum(expected(*latents.seen, *moments)) - q.gaussians.divergence()
    return value, Estimate(latents, At, *moments)
