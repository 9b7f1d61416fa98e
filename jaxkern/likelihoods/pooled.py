"""Observations through a likelihood, predicted from a mixture of posteriors."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.errors import corner
from jaxkern.core.parameters import Module, cast, replace
from jaxkern.likelihoods.observed import Density, over_rows, with_offset
from jaxkern.optimise.implicit import constant
from jaxkern.prediction import (
    MixedPrediction,
    Prediction,
    averaged,
    log_averaged,
    mixed,
    on_stack,
    pooled,
    special_for,
)
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import int32, repeat_while, stacked_for
from jaxkern.runtime.pinning import pinned
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import take


@program
def _cdf(likelihoods: Any, latents: Prediction, given: Any, weights: Array, y: Array) -> Array:
    """P(Y ≤ y) under the mixture, for several y at each row."""

    def one(member: tuple) -> Array:
        likelihood = cast(pinned(member[0], y), y.dtype)
        latent, read = with_offset(likelihood, *member[1:])
        options: Any = {"given": read, "shape": likelihood._shape}
        return jax.lax.map(lambda y: over_rows(likelihood._average_cdf, latent, y, **options), y)

    return averaged(weights.astype(y.dtype), jax.lax.map(one, (likelihoods, latents, given)))


class _Bracket(NamedTuple):
    """The search for a quantile in each row. An end that is yet to be found is infinite."""

    y: Any  # to try next
    low: Any
    high: Any
    below: Any  # how far the probability at `low` falls short, in probits
    above: Any  # how far that at `high` exceeds
    was_enough: Any
    count: Any


@np.errstate(all="ignore")
def quantiles(cdf: Callable[[Any], Any], ends: Any, levels: Any, is_discrete: bool) -> Any:
    """The least y with cdf(y) ≥ level: by steps outwards from `ends`, and then by regula falsi."""
    xp, ndtri, eps = namespace(ends), special_for(ends).ndtri, np.finfo(ends.dtype).eps
    stride = xp.where(ends[1] > ends[0], ends[1] - ends[0], 1) / 16

    def is_open(state: _Bracket) -> Any:
        gap = 1 if is_discrete else 4 * eps * abs(state.y)
        return (state.high - state.low > gap) & xp.isfinite(state.y)

    def closer(state: _Bracket) -> _Bracket:
        y, chance = state.y, cdf(state.y)
        # NaN is taken to lie outside the support.
        excess = ndtri(xp.clip(xp.where(chance == chance, chance, y > ends), 0, 1)) - ndtri(levels)
        enough, is_root = excess >= 0, (abs(excess) < eps**0.5) & (not is_discrete)
        low = xp.where(is_open(state) & (~enough | is_root), y, state.low)
        high = xp.where(is_open(state) & (enough | is_root), y, state.high)
        # The Illinois rule: an end that stays counts for half, so that both ends close in.
        share = 1 - (enough == state.was_enough).astype(y.dtype) / 2
        below = xp.where(enough, share * state.below, -excess)
        above = xp.where(enough, excess, share * state.above)
        inside = low + (high - low) * xp.where(below + above < np.inf, below / (below + above), 0.5)
        step = stride * 4 ** state.count.astype(y.dtype)
        y = xp.where(low == -np.inf, high - step, xp.where(high == np.inf, low + step, inside))
        y = xp.clip(xp.ceil(y), low + 1, high - 1) if is_discrete else y
        return _Bracket(y, low, high, below, above, enough, state.count + 1)

    far = xp.full_like(ends, np.inf)
    first = _Bracket(ends, -far, far, far, far, far < 0, int32(0))
    found = repeat_while(lambda state: is_open(state).any() & (state.count < 200), closer, first)
    return xp.where(xp.isfinite(ends), found.high, ends)


class _Pooled:
    """What follows from a stack of predictions of observations, and their weights."""

    @property
    @follows_data(rounds=False)
    def latent(self: Any) -> MixedPrediction:
        """The prediction of f."""
        return to_device(mixed(*to_host((self._weights, self._parts.latent))))

    @property
    def likelihood(self: Any) -> Any:
        """That of the most probable model."""
        return take(to_host(self._parts.likelihood), 0)

    def log_density(self: Any, y: Any) -> Float[Array, " m"]:
        """The log density or probability of each entry of `y`, shaped like `y`."""
        parts = to_host(self._parts)
        logs = stacked_for(len(self._weights), lambda i: take(parts, i).log_density(y), parts)
        return log_averaged(self._weights, logs)

    def _above(self: Any, threshold: Any) -> Array:
        parts = to_host(self._parts)
        each = stacked_for(len(self._weights), lambda i: take(parts, i)._above(threshold), parts)
        return averaged(*to_host((self._weights, each)))

    def interval(self: Any, level: Any = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central interval with probability `level`."""
        parts = to_host(self._parts)
        guesses, is_discrete = take(parts, 0).interval(level), parts.likelihood._is_discrete

        def compute(latents: Prediction, given: Any) -> tuple[Array, Array]:
            held = constant((parts.likelihood, latents, given, self._weights))
            ends, tail = to_host(constant((guesses, (1 - latents._level(level)) / 2)))
            xp = namespace(*ends, tail, latents.mean)
            ends = xp.stack(ends).astype(tail.dtype)
            levels = xp.stack([tail, 1 - tail]).reshape(2, *[1] * (ends.ndim - 1))
            ends = quantiles(lambda y: to_host(_cdf(*held, y)), ends, levels, is_discrete)
            if is_traced(latents) and not is_discrete:  # the search has no derivative
                ends += corner(1, xp.sum(latents.mean + latents.variance), xp.asarray(True))
            return to_device((ends[0], ends[1]))

        return parts._computed(compute)


class MixedObservations(_Pooled, MixedPrediction):
    """`NoisyPrediction`, from a mixture."""


class MixedDensity(_Pooled, Module):
    """`Density`, from a mixture."""

    _parts: Density
    _weights: Float[Array, " k"]

    _holds_data: ClassVar[bool] = True
    _is_answer: ClassVar[bool] = True

    @property
    def mean(self) -> Any:
        """Refused, as are `variance` and `std`."""
        return self._parts.mean

    variance = std = mean

    @property
    def _known(self) -> Prediction:
        return take(to_host(self._parts.latent), 0)

    def _map_rows(self, fn: Callable[..., Array]) -> "MixedDensity":
        return replace(self, _parts=on_stack(fn, self._parts))


def mixture_of(weights: Array, parts: Any) -> Any:
    """That of a stack of predictions, of f or of observations."""
    if isinstance(parts, Density):
        return MixedDensity(parts, weights)
    if not hasattr(parts, "likelihood"):
        return mixed(weights, parts)
    marginals = replace(parts, covariance=None, latent=replace(parts.latent, covariance=None))
    return MixedObservations(*pooled(weights, parts), _parts=marginals, _weights=weights)
