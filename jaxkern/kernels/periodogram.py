"""The frequencies that a series holds, at even or uneven times, on the host or under a trace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace
from jaxkern.runtime.loops import repeat_for, select

_BINS = 8  # of the fine grid, for each mean spacing of the times
_PADDING = 4  # which gives four frequencies to each cycle over the span
_ROWS = 2048  # the most in which to look for one cycle after another


class Periodogram(NamedTuple):
    """Power at each frequency, which is zero past those that the times resolve."""

    frequencies: Float[Array, " k"]
    power: Float[Array, " k"]

    def peak(self, low: Any, high: Any, otherwise: Any) -> Float[Array, ""]:
        """The frequency of the most power between two limits, if there is any."""
        power = self.power * ((self.frequencies >= low) & (self.frequencies <= high))
        return select(power.max() > 0, self.frequencies[power.argmax()], otherwise + 0 * power[0])

    def near(self, frequency: Any) -> Float[Array, ""]:
        """The best frequency within a quarter of the one given."""
        return self.peak(0.8 * frequency, 1.25 * frequency, frequency)


def _spacings(t: Float[Array, " n"]) -> Float[Array, " n"]:
    """The gaps between different times, with NaN for ties."""
    xp = namespace(t)
    gaps = xp.diff(xp.sort(t), append=t.max())
    return xp.where(gaps > 0, gaps, np.nan)


def periodogram(t: Float[Array, " n"], y: Float[Array, "n p"], degree: int = 2) -> Periodogram:
    """Schuster's periodogram of y less a polynomial, by an FFT of sums over a fine grid."""
    xp, n, span = namespace(t, y), len(t), t.max() - t.min()
    u = (t - t.min()) / xp.where(span > 0, span, 1)
    powers = xp.stack([u**i for i in range(degree + 1)], axis=1)
    y = y - powers @ xp.linalg.lstsq(powers, y)[0]
    size, bins = 1 << (_PADDING * _BINS * n - 1).bit_length(), xp.round(u * (_BINS * n)).astype(int)
    options = {"length": size} if xp is jnp else {"minlength": size}
    sums = xp.stack([xp.bincount(bins, column, **options) for column in y.T])
    # Up to a quarter of the grid's own rate, it moves a phase by π/4 at most.
    power = (abs(xp.fft.rfft(sums)[:, : size // 4]) ** 2).sum(axis=0).astype(t.dtype)
    frequencies = xp.arange(size // 4, dtype=t.dtype) * (_BINS * n / size) / span
    gaps = xp.sort(_spacings(t))  # NaN last
    nyquist = 0.5 / gaps[(xp.isfinite(gaps).sum() - 1) // 2]
    return Periodogram(frequencies, xp.where(frequencies <= nyquist, power, 0))


def strongest_cycles(t: Float[Array, " n"], y: Float[Array, "n p"], count: int) -> Array:
    """Rows of a frequency and the variance that it explains, each of what the earlier ones left."""
    # Unlike a regular subset, a random one does not alias the high frequencies.
    xp, rows = namespace(t, y), np.random.default_rng(0).permutation(len(t))[:_ROWS]
    t, y = t[rows] - t.min(), y[rows]
    slowest = 0.125 / xp.where(t.max() > 0, t.max(), np.inf)  # it stands in for a trend

    def wave(frequency: Array, y: Array) -> tuple[Array, Array]:
        angle = 2 * np.pi * frequency * t
        basis = xp.stack([t**0, xp.cos(angle), xp.sin(angle)], axis=1)
        fitted = basis @ xp.linalg.lstsq(basis, y)[0]
        return fitted, xp.stack([frequency, fitted.var(axis=0).sum()]).astype(t.dtype)

    def remove_best(state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, found = state
        peak = periodogram(t, left, degree=0).peak(slowest, np.inf, slowest)
        (trend, of_trend), (cycle, of_cycle) = wave(slowest, left), wave(peak, left)
        fitted, row = select(of_trend[1] > of_cycle[1], (trend, of_trend), (cycle, of_cycle))
        return left - fitted.astype(left.dtype), xp.vstack([found[1:], row])

    return repeat_for(count, remove_best, (y, xp.zeros((count, 2), t.dtype)))[1]


def lowest_alias(frequency: Array, t: Float[Array, " n"]) -> Array:
    """Frequencies as they appear below the Nyquist rate, if the times lie on a regular grid."""
    xp, offsets = namespace(t, frequency), t - t.min()
    gaps = _spacings(t)
    places = xp.round(offsets / xp.where(xp.isnan(gaps), np.inf, gaps).min())
    step = offsets.max() / places.max()
    turns = xp.round(frequency * step)
    # The two differ by `turns` whole cycles for each step, and by `slip` where a time is off it.
    slip = turns * abs(offsets / step - places).max()
    alias = abs(frequency - turns / xp.where(step > 0, step, 1))
    return xp.where((turns > 0) & (slip < 1e-3) & (alias > 0), alias, frequency).astype(
        frequency.dtype
    )


def by_series(fn: Callable[[Array, Array], Array], given: Array, X: Array) -> Array:
    """`fn(values, times)` for each column of X, and the values that are `given` for it."""
    columns = list(map(fn, given.reshape(-1, X.shape[1]).T, X.astype(given.dtype).T))
    return namespace(*columns).stack(columns, axis=-1).reshape(given.shape)
