"""A stationary kernel whose spectrum is a mixture of Gaussians."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import Parameter, Role, Scales, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distance import squared_distances
from jaxkern.kernels.periodogram import by_series, lowest_alias, periodogram, strongest_cycles
from jaxkern.kernels.spectra import Frequencies, Source, normal_frequencies
from jaxkern.runtime.loops import select


class SpectralMixture(Kernel):
    """Σ_q variance_q · Πⱼ exp(−τⱼ² / (2·lengthscale_qj²)) · cos(2π·frequency_qj·τⱼ), τ = x − z.

    Each of the Q components is a cycle that drifts out of phase over its lengthscale. `fit` starts
    from the values given and also from the peaks of the data's periodogram, so
    `SpectralMixture(np.ones(3))` finds three cycles by itself.

    Attributes:
        frequency: In cycles for each unit of x, of shape `(Q,)`, or `(Q, d)` for one per column.
        lengthscale: Of shape `(Q,)` or `(Q, d)`. A scalar is repeated for each component.
        variance: Of shape `(Q,)`. A scalar is repeated for each component.

    Example:
        ```python
        yearly_and_weekly = jk.SpectralMixture([1 / 365, 1 / 7], lengthscale=[2000.0, 100.0])
        K = jk.gram(yearly_and_weekly, jnp.arange(30.0))
        ```
    """

    frequency: Parameter = declare(Role(positive=True))
    lengthscale: Parameter = declare(Role(positive=True, is_length=True), default=1.0)
    variance: Parameter = declare(Role(positive=True, max_ndim=1), default=1.0)

    _has_second_guess: ClassVar[bool] = True

    def _check(self) -> None:
        count = len(jnp.atleast_1d(self.frequency))
        for name in ("frequency", "lengthscale", "variance"):
            value = getattr(self, name)
            if value.ndim == 0:
                object.__setattr__(self, name, jnp.full(count, value))
            elif value.ndim > 2 or len(value) != count:
                raise ValueError(
                    f"{name} has shape {value.shape}, but must have a row for each of the {count} "
                    f"components that frequency gives: shape ({count},) or ({count}, d)."
                )

    def _by_column(self, name: str, d: int) -> Float[Array, "Q d"]:
        value = getattr(self, name)
        if value.shape[1:] not in ((), (d,)):
            raise ValueError(
                f"{name} has shape {value.shape}, but the points have shape ({d},). Give shape "
                f"({len(value)},) or ({len(value)}, {d})."
            )
        return namespace(value).broadcast_to(value.reshape(len(value), -1), (len(value), d))

    def _rates(self, d: int) -> tuple[Array, Array]:
        return 2 * jnp.pi * self._by_column("frequency", d), 1 / self._by_column("lengthscale", d)

    def __call__(self, x: Array, z: Array) -> Array:
        omega, scale = self._rates(x.size)
        factors = jnp.exp(-0.5 * ((x - z) * scale) ** 2) * jnp.cos(omega * (x - z))
        return jnp.sum(self.variance * jnp.prod(factors, axis=1))

    def _block(self, F: Array, G: Array) -> Array:
        # cos(a − b) = cos a cos b + sin a sin b takes n + m cosines, not n·m.
        origin = jax.lax.stop_gradient(G[0])

        def add(total: Array, component: Any) -> tuple[Array, None]:
            variance, omega, scale = component
            value = variance * jnp.exp(-0.5 * squared_distances(F, G, scale, True))
            for a, b in zip((omega * (F - origin)).T, (omega * (G - origin)).T, strict=True):
                left, right = (jnp.stack([jnp.cos(c), jnp.sin(c)]) for c in (a, b))
                value *= matmul(left.T, right)
            return total + value, None

        zeros = jnp.zeros_like(F[:, :1] - G[:, 0])
        components = self.variance, *self._rates(F.shape[1])
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, components)[0]

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        (centre, scale), (omega, amplitude) = self._rates(d), normal_frequencies(source, d)
        q, signs = source.turns(len(centre)), jnp.where(source.uniform(d) < 0.5, -1, 1)
        amplitude *= jnp.sqrt(len(centre) * self.variance[q])
        return signs * centre[q] + omega * scale[q], amplitude

    def _start(self, scales: Scales) -> Self:
        started = self._from_peaks(scales)
        if self.frequency[0].size != scales.X.shape[1]:
            return started

        def near(given: Array, t: Array) -> Array:
            return namespace(t, given).stack(list(map(periodogram(t, scales.y).near, given)))

        refined = by_series(near, self.frequency, scales.X)
        return replace(started, frequency=select(scales.attempt > 2, refined, started.frequency))

    def _without_aliases(self, X: Array) -> Self:
        if self.frequency[0].size != X.shape[1]:
            return self
        return replace(self, frequency=by_series(lowest_alias, self.frequency, X))

    def _from_peaks(self, scales: Scales) -> Self:
        X, count = scales.X.astype(self.variance.dtype), len(self.variance)
        xp, _ = namespace(X, scales.y), self._rates(X.shape[1])
        frequency, power = xp.stack([strongest_cycles(t, scales.y, count) for t in X.T]).T
        share = power.sum(axis=1) / power.sum() + 0.01
        found = {
            "frequency": frequency,
            "lengthscale": xp.tile(scales.length * xp.ptp(X, axis=0), (count, 1)),
            "variance": scales.variance * (share / share.sum())[:, None],
        }

        def usable(name: str) -> Array:
            given, value = getattr(self, name), found[name]
            if given.ndim == 1:  # a column that is constant has no say
                value = value.sum(axis=1) / (value > 0).sum(axis=1).astype(value.dtype)
            return xp.where(xp.isfinite(value) & (value > 0), value, given).astype(given.dtype)

        return replace(self, **{name: usable(name) for name in found})
