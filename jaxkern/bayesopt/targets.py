"""What the models are fitted to: measurements without their cliffs, units and skew."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.bayesopt.history import History
from jaxkern.host import namespace
from jaxkern.inputs import float_dtype

_STEEP = 10  # how many times the range of the values below it makes a gap a cliff
_FAR = 1e3  # standard deviations: a limit further away than this says no more


class Targets(NamedTuple):
    """One measured quantity, standardised. Lower is better, so a constraint is negated."""

    y: Float[Array, " size"]
    observed: Bool[Array, " size"]  # what the hyperparameters are fitted to
    failed: Bool[Array, " size"]  # padding is neither observed nor failed
    limit: Float[Array, ""]  # where zero went


class Evaluations(NamedTuple):
    """A history for the models, padded to a power of two so that few shapes are compiled."""

    objective: Targets
    constraints: tuple[Targets, ...]
    feasible: Bool[Array, " size"]


def padded_size(n: int) -> int:
    """The rows that the models have, for n points."""
    return max(64, 1 << (n - 1).bit_length())


def over_cliff(y: Any, n_spread: int) -> Any:
    """Which finite values lie beyond a gap that dwarfs the range of all the lower ones.

    A search that has converged leaves such a gap too, above its cluster. So the lower values must
    also hold half of the first `n_spread`, which are spread out; or else the higher ones must be
    level, as a penalty is.
    """
    xp = namespace(y)
    finite = xp.isfinite(y)
    ranked, top = xp.sort(xp.where(finite, y, np.nan)), xp.where(finite, y, -np.inf).max()
    below, above = ranked[:-1], ranked[1:]
    gap, spread = above - below, xp.where(finite, y, np.nan)[:n_spread]
    held = (spread <= below[:, None]).sum(axis=1)
    is_typical = (2 * held >= xp.isfinite(spread).sum()) & (held >= 3)
    is_level = gap / _STEEP > top - above
    is_cliff = (below > ranked[0]) & (gap / _STEEP > below - ranked[0]) & (is_typical | is_level)
    return finite & (y >= xp.where(is_cliff, above, np.inf).min(initial=np.inf))


def moments(y: Any, observed: Any) -> tuple[Any, Any]:
    """The mean and the standard deviation of the observed values. A constant is its own scale."""
    xp, count = namespace(y, observed), namespace(observed).maximum(observed.sum(), 1)
    lowest = xp.where(observed, y, np.inf).min()
    y = xp.where(observed, y - lowest, 0)
    span = xp.where(y.max() > 0, y.max(), 1)  # dividing by it first keeps the squares finite
    level = (y / span).sum() / count
    deviation = xp.sqrt((((y / span - level) * observed) ** 2).sum() / count)
    scale = xp.where(y.max() > 0, deviation * span, xp.where(lowest == 0, 1, abs(lowest)))
    return lowest + level * span, scale


def _padded(rows: Any, size: int) -> Any:
    """The rows again and again, or for a mask, followed by False."""
    index = np.arange(size)
    found = rows[index % len(rows)]
    return found & (index < len(rows)) if rows.dtype == bool else found


def _targets(y: Any, observed: Any, failed: Any, size: int) -> Targets:
    xp, (level, scale) = namespace(y, observed), moments(y, observed)
    y = xp.where(observed, (y - level) / scale, 0).astype(float_dtype())
    limit = xp.clip(-level / scale, -_FAR, _FAR).astype(y.dtype)
    return Targets(_padded(y, size), _padded(observed, size), _padded(failed, size), limit)


def usable(history: History) -> Any:
    """The rows whose value the model of the objective is fitted to."""
    y = namespace(*history).where(history.succeeded, history.y, np.nan)
    return history.succeeded & ~over_cliff(y, 2 * history.X.shape[1] + 2)


def evaluations(history: History, size: int) -> Evaluations:
    """The history as the models take it. A value over a cliff counts as a failure."""
    # In NumPy where possible: JAX would compile each operation again for every length.
    xp, good = namespace(*history), usable(history)
    feasible = history.feasible & good

    def constraint(g: Any) -> Targets:
        largest = xp.where(xp.isfinite(g), abs(g), 0).max()
        g = xp.where(g == np.inf, xp.where(largest > 0, largest, 1), g)
        observed = xp.isfinite(g) & ~(over_cliff(-g, 2 * history.X.shape[1] + 2) & (g < 0))
        # Until a point is feasible the constraints alone steer, so they must know of all failures.
        return _targets(-g, observed, ~observed | ~good & ~feasible.any(), size)

    constraints = tuple(map(constraint, history.constraints.T))
    objective = _targets(history.y, good, ~good, size)
    return Evaluations(objective, constraints, _padded(feasible, size))


def warped(targets: Targets, active: Any) -> Targets:
    """The Yeo–Johnson transform under which y looks most normal, standardised again.

    Without it, a few steep walls would set the scale, and hide the shape of the valley.
    """
    xp, dtype = namespace(targets.y), targets.y.dtype
    y, counted = xp.append(targets.y, targets.limit), xp.append(targets.observed, False)
    weights, logs = counted.astype(dtype) / counted.sum(dtype=dtype), xp.log1p(xp.abs(y))
    powers = xp.where(active, np.linspace(-4, 6, 101, dtype=dtype), 1)
    exponents = xp.where(y >= 0, powers[:, None], 2 - powers[:, None])
    exponents = xp.where(exponents == 0, 1e-6, exponents)
    found = xp.sign(y) * xp.expm1(exponents * logs) / exponents
    found -= (found @ weights)[:, None]
    variances = (found * counted) ** 2 @ weights
    variances = xp.where(variances > 0, variances, 1)
    best = xp.argmax(powers * ((xp.sign(y) * logs) @ weights) - 0.5 * xp.log(variances))
    y = found[best] / xp.sqrt(variances[best])
    return targets._replace(y=y[:-1], limit=xp.clip(y[-1], -_FAR, _FAR))
