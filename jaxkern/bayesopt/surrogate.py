"""The Gaussian processes that stand in for the objective and the constraints."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxkern.bayesopt.spaces import History
from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.inputs import float_dtype
from jaxkern.gp.model import Data
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.regression import GP
from jaxkern.gp.verbs import conditioned
from jaxkern.kernels.stationary import Matern52
from jaxkern.means import ConstantMean
from jaxkern.optimise import lbfgs
from jaxkern.runtime.programs import program

_STEEP = 10  # how many times the range of the values below it makes a gap a cliff
_FAR = 1e3  # standard deviations: a limit further away than this says no more


class Targets(NamedTuple):
    """One measured quantity, standardised. Lower is better, so a constraint is negated."""

    y: Float[Array, " size"]
    observed: Bool[Array, " size"]  # what the hyperparameters are fitted to
    failed: Bool[Array, " size"]  # padding is neither observed nor failed
    limit: Float[Array, ""]  # where zero went
    is_pass_or_fail: Bool[Array, ""]


class Evaluations(NamedTuple):
    """A history for the models, padded to a power of two so that few shapes are compiled."""

    objective: Targets
    constraints: tuple[Targets, ...]
    feasible: Bool[Array, " size"]


def padded_size(n: int) -> int:
    """The rows that the models have, for n points."""
    return max(64, 1 << (n - 1).bit_length())


def over_cliff(y: Any, n_spread: int, needed: Any) -> Any:
    """Which finite values lie beyond a gap that dwarfs the range of all the lower ones.

    A search that has converged leaves such a gap too, above its cluster. So the lower values must
    also hold half of the first `n_spread`, which are spread out; or else the higher ones must be
    level, as a penalty is. The value `needed` always counts among the lower ones, so that a few
    which happen to be alike cannot put it out of the model's sight.
    """
    xp = namespace(y, needed)
    finite = xp.isfinite(y)
    ranked, top = xp.sort(xp.where(finite, y, np.nan)), xp.where(finite, y, -np.inf).max()
    below, above = xp.fmax(ranked[:-1], needed), ranked[1:]
    gap, span = above - below, below - xp.fmin(ranked[0], needed)
    spread = xp.where(finite, y, np.nan)[:n_spread]
    held = (spread <= below[:, None]).sum(axis=1)
    is_typical = (2 * held >= xp.isfinite(spread).sum()) & (held >= 3)
    is_level = gap / _STEEP > top - above
    is_cliff = (span > 0) & (gap / _STEEP > span) & (is_typical | is_level)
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


def _targets(y: Any, observed: Any, failed: Any, size: int, is_pass_or_fail: Any) -> Targets:
    xp, (level, scale) = namespace(y, observed), moments(y, observed)
    y = xp.where(observed, (y - level) / scale, 0).astype(float_dtype())
    limit = xp.clip(-level / scale, -_FAR, _FAR).astype(y.dtype)
    y, observed, failed = (_padded(rows, size) for rows in (y, observed, failed))
    return Targets(y, observed, failed, limit, is_pass_or_fail)


def usable(history: History) -> Any:
    """The rows whose value the model of the objective is fitted to."""
    xp = namespace(*history)
    y = xp.where(history.succeeded, history.y, np.nan)
    best = xp.sort(xp.where(history.feasible, y, np.nan))[0]  # NaN comes last
    return history.succeeded & ~over_cliff(y, 2 * history.X.shape[1] + 2, best)


def evaluations(history: History, size: int) -> Evaluations:
    """The history as the models take it. A value over a cliff counts as a failure."""
    # In NumPy where possible: JAX would compile each operation again for every length.
    xp, good = namespace(*history), usable(history)
    feasible = history.feasible & good

    def constraint(g: Any) -> Targets:
        largest = xp.where(xp.isfinite(g), abs(g), 0).max()
        g = xp.where(g == np.inf, xp.where(largest > 0, largest, 1), g)
        observed = xp.isfinite(g) & ~over_cliff(-g, 2 * history.X.shape[1] + 2, 0.0)
        # Until a point is feasible the constraints alone steer, so they must know of all failures.
        failed = ~observed | ~good & ~feasible.any()
        # A fail says nothing of how far the edge is, so the limit lies nearer to a pass.
        is_pass_or_fail = ((abs(g) == 1) | ~observed).all()
        return _targets(0.5 * is_pass_or_fail - g, observed, failed, size, is_pass_or_fail)

    constraints = tuple(map(constraint, history.constraints.T))
    objective = _targets(history.y, good, ~good, size, np.False_)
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


_IGNORED = 1e15  # the noise variance of a row that must have no effect
_QUIET = 1e-6  # the noise variance that is expected of exact values
# Pairs of a lengthscale, as a share of the expected one, and a noise variance.
_STARTS = ((1.4, 1e-3), (0.8, 0.1), (0.2, 0.02))


class Fitted(NamedTuple):
    """A model of one quantity, with its values. Those of failures are made up."""

    theta: Float[Array, " k"]  # as `_model` takes it
    y: Float[Array, " size"]
    counted: Bool[Array, " size"]
    limit: Float[Array, ""]

    @property
    def noise(self) -> Float[Array, ""]:
        """The variance of a new value."""
        return namespace(self.theta).exp(self.theta[1])


class Learnt(NamedTuple):
    """All that the finished evaluations say."""

    fits: tuple[Fitted, ...]  # the objective's, then the constraints'
    means: Float[Array, "fits size"]  # at the evaluated points
    feasible: Bool[Array, " size"]  # as measured, and with noise as the models believe too

    @property
    def best_row(self) -> Array:
        """The feasible row with the lowest mean, or else the row that is nearest to feasible."""
        xp = namespace(self.means)
        limits = xp.stack([fit.limit for fit in self.fits])
        violation = xp.maximum(self.means - limits[:, None], 0)[1:].sum(axis=0)
        feasible = xp.argmin(xp.where(self.feasible, self.means[0], np.inf))
        nearest = xp.argmin(xp.where(self.fits[0].counted, violation, np.inf))
        return xp.where(self.feasible.any(), feasible, nearest)


class Surrogate(NamedTuple):
    """What an acquisition asks of.

    Attributes:
        posterior: Of the objective.
        noise: The variance of a new value.
        best_mean: The value to beat.
        constraints: Their posteriors and upper limits, stacked; or None.
        any_feasible: Whether the value to beat is that of a feasible point.
    """

    posterior: Posterior
    noise: Float[Array, ""]
    best_mean: Float[Array, ""]
    constraints: tuple[Posterior, Float[Array, " c"]] | None
    any_feasible: Bool[Array, ""]


def _nugget(y: Array) -> float:
    return 1e-9 if y.dtype == np.float64 else 1e-4


def _model(theta: Float[Array, " k"]) -> GP:
    """The GP of f. θ is the mean, and the logarithms of the noise, variance and lengthscales."""
    return GP(Matern52(jnp.exp(theta[3:]), jnp.exp(theta[2])), ConstantMean(theta[0]), 0.0)


def _vector(mean: Any, noise: Any, variance: Any, lengthscale: Any, X: Array) -> Float[Array, " k"]:
    entries = [mean, noise, variance, *[lengthscale] * X.shape[1]]
    return namespace(*entries).asarray(entries, X.dtype)


def _loss(data: Data, centres: Array, widths: Array, theta: Array) -> tuple[Array, Array, Array]:
    """Minus the log posterior of θ, whose prior is normal with these centres and widths."""

    def loss(theta: Array) -> Array:
        noisy = data._replace(y_variance=jnp.exp(theta[1]) + jnp.asarray(data.y_variance))
        evidence = _model(theta)._evidence(noisy).value
        return 0.5 * jnp.sum(((theta - centres) / widths) ** 2) - evidence

    value, gradient = jax.value_and_grad(loss)(theta)
    return value, jnp.zeros_like(value), gradient


def _fit(X: Array, targets: Targets, noisy: Array, d: int) -> Fitted:
    """The most probable hyperparameters."""
    # A smooth model can follow the step from pass to fail only by taking some of it for noise.
    xp, noisy = namespace(X), noisy | targets.is_pass_or_fail
    targets = warped(targets, ~noisy)  # a warp would make noise uneven, and bias the mean
    y, observed = targets.y, targets.observed
    data = Data(X, y, xp.where(observed, _nugget(y), _IGNORED).astype(y.dtype))
    length = np.log(0.25 * d**0.5)  # distances in a cube grow as √d
    centres = _vector(0, xp.log(xp.where(noisy, 0.05, _QUIET)), 0, length, X)
    widths = _vector(1, xp.where(noisy, 2, 3), 1.5, 1, X)
    starts = [_vector(0, np.log(noise), 0, length + np.log(share), X) for share, noise in _STARTS]
    # Shorter lengthscales take a Gram matrix away from being singular.
    limits = lbfgs.Limits(_vector(3, 3, 3, 3, X), _vector(0, 0, 0, -1, X))
    path = lbfgs.in_lockstep(Partial(_loss, data, centres, widths), xp.asarray(starts), 50, limits)
    return Fitted(path.x, y, observed, targets.limit)


@program
def _conditioned(theta: Array, data: Data) -> tuple[Posterior, Array, Array]:
    """The posterior, and its mean and variance at the rows."""
    posterior = conditioned(_model(theta), data)
    return posterior, *posterior._at(data.X).moments()


def _given(X: Array, fit: Fitted, exact: Any = np.False_) -> tuple[Posterior, Array, Array]:
    """`_conditioned` on the rows that count, and on some `exact` ones without noise."""
    xp, noise = namespace(X, fit.y), fit.noise
    noise = xp.where(exact, xp.minimum(noise, _QUIET), xp.where(fit.counted, noise, _IGNORED))
    posterior, *found = _conditioned(fit.theta, Data(X, fit.y, noise + _nugget(fit.y)))
    return posterior, *to_host(found)


def learn(X: Array, evaluations: Evaluations, noisy: Array, d: int) -> Learnt:
    """Fit a model to each quantity where it was measured. X holds the features of d variables."""
    targets, xp = (evaluations.objective, *evaluations.constraints), namespace(X)
    fits = [_fit(X, one, noisy, d) for one in targets]
    means, variances = xp.asarray([_given(X, fit)[1:] for fit in fits]).swapaxes(0, 1)
    limits = xp.stack([fit.limit for fit in fits])
    # Noise may have made a point look feasible, but a pass is a pass.
    trusted = ~noisy | xp.stack([one.is_pass_or_fail for one in targets])
    holds = (trusted[:, None] | (means <= limits[:, None]))[1:].all(axis=0)
    learnt = Learnt(tuple(fits), means, evaluations.feasible & holds)
    # A failure counts as a poor but plausible value. Leaving it out would have it tried again,
    # and the worst value would put a cliff in the model.
    floors = xp.append(means[0, learnt.best_row], limits[1:])
    poor = xp.maximum(means, floors[:, None]) + 2 * xp.sqrt(xp.maximum(variances, 0))
    filled = (
        fit._replace(y=xp.where(one.failed, y, fit.y), counted=fit.counted | one.failed)
        for fit, one, y in zip(fits, targets, poor, strict=True)
    )
    return learnt._replace(fits=tuple(filled))


def _believing(learnt: Learnt, X: Array, pending: Array) -> Learnt:
    xp, fits = namespace(X), learnt.fits
    means = xp.stack([_given(X, fit)[1] for fit in fits])
    holds = (means <= xp.stack([fit.limit for fit in fits])[:, None])[1:].all(axis=0)
    pairs = zip(fits, means, strict=True)
    fits = tuple(fit._replace(y=xp.where(pending, mean, fit.y)) for fit, mean in pairs)
    return Learnt(fits, xp.where(pending, means, learnt.means), learnt.feasible | pending & holds)


def expecting(learnt: Learnt, X: Array, pending: Array | None) -> Surrogate:
    """The surrogate, as if the pending rows of X had given exactly what the models expect.

    That is the kriging believer of Ginsbourger et al. (2010). The means stay as they are, and
    nothing is left to learn or to gain near those points.
    """
    xp = namespace(X)
    learnt = learnt if pending is None else _believing(learnt, X, pending)
    exact = np.False_ if pending is None else pending
    first, *others = (_given(X, fit, exact)[0] for fit in learnt.fits)
    constraints = None
    if others:
        limits = [fit.limit for fit in learnt.fits[1:]]
        pairs = to_host(list(zip(others, limits, strict=True)))
        constraints = jax.tree.map(lambda *leaves: xp.stack(leaves), *pairs)
    noise, best = learnt.fits[0].noise, learnt.means[0, learnt.best_row]
    return Surrogate(first, noise, best, constraints, learnt.feasible.any())
