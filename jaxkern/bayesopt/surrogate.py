"""The Gaussian process that stands in for the objective, on the unit cube."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxkern.fitting.multistart import from_starts
from jaxkern.fitting.problem import Problem
from jaxkern.gp.model import Data
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.regression import GP
from jaxkern.gp.verbs import conditioned, predict
from jaxkern.host import namespace, to_host
from jaxkern.inputs import float_dtype
from jaxkern.kernels.stationary import Matern52
from jaxkern.means import ConstantMean
from jaxkern.numerics.execution.programs import driver, program
from jaxkern.parameters import trainable

_IGNORED = 1e15  # the noise variance of a row that must have no effect


class Evaluations(NamedTuple):
    """Standardised evaluations, padded to a power of two so that few shapes are compiled."""

    X: Float[Array, "size d"]
    y: Float[Array, " size"]
    observed: Bool[Array, " size"]
    failed: Bool[Array, " size"]  # padding is neither observed nor failed


class Surrogate(NamedTuple):
    """A posterior, and the observed row at which its mean is lowest."""

    posterior: Posterior
    best_row: Array
    best_x: Float[Array, " d"]
    best_mean: Float[Array, ""]


def standardise(X: Any, y: Any) -> tuple[Evaluations, Any, Any]:
    """The data for `learn`, and the level and scale taken out of y. X lies in the unit cube."""
    # In NumPy where possible: JAX would compile each operation again for every length.
    xp = namespace(X, y)
    finite = xp.isfinite(y)
    count = xp.maximum(finite.sum(), 1)
    lowest = y[xp.argmin(xp.where(finite, y, np.inf))]
    y = xp.where(finite, y, lowest) - lowest
    span = xp.where(y.max() > 0, y.max(), 1)  # dividing by it first keeps the squares finite
    level = (y / span).sum() / count
    y = (y / span - level) * finite
    scale = xp.where(y.max() > 0, xp.sqrt((y**2).sum() / count), 1)

    index = np.arange(max(64, 1 << (len(y) - 1).bit_length()))
    rows, real = index % len(y), index < len(y)
    X, y = (array[rows].astype(float_dtype()) for array in (X, y / scale))
    return (
        Evaluations(X, y, real & finite[rows], real & ~finite[rows]),
        lowest + level * span,
        scale * span,
    )


def _warp(y: Array, observed: Array, active: Array) -> Array:
    """The Yeo–Johnson transform under which y looks most normal, standardised again.

    Without it, a few steep walls would set the scale, and hide the shape of the valley.
    """
    xp = namespace(y)
    weights, logs = observed.astype(y.dtype) / observed.sum(dtype=y.dtype), xp.log1p(xp.abs(y))
    powers = xp.where(active, np.linspace(-4, 6, 101, dtype=y.dtype), 1)
    exponents = xp.where(y >= 0, powers[:, None], 2 - powers[:, None])
    exponents = xp.where(exponents == 0, 1e-6, exponents)
    warped = xp.sign(y) * xp.expm1(exponents * logs) / exponents
    warped -= (warped @ weights)[:, None]
    variances = warped**2 @ weights
    variances = xp.where(variances > 0, variances, 1)
    best = xp.argmax(powers * ((xp.sign(y) * logs) @ weights) - 0.5 * xp.log(variances))
    return warped[best] / xp.sqrt(variances[best])


def _log_prior(gp: Any, noisy: Array) -> Array:
    """Normal densities of the logarithms. Distances in a cube grow as √d, as lengthscales do."""
    terms: list[tuple[Array, Any, Any]] = [
        (gp.kernel.lengthscale, 0.25 * len(gp.kernel.lengthscale) ** 0.5, 1.0),
        (gp.kernel.variance, 1.0, 1.5),
        (gp.noise_variance, jnp.where(noisy, 0.05, 1e-6), jnp.where(noisy, 2.0, 3.0)),
    ]
    squares = (jnp.sum((jnp.log(value / median) / width) ** 2) for value, median, width in terms)
    return -0.5 * (sum(squares) + gp.mean.value**2)


@driver
def learn(evaluations: Evaluations, noisy: Array) -> Surrogate:
    """Fit the hyperparameters to the evaluations that succeeded, and condition on all of them."""
    (X, y, observed, failed), noisy = to_host((evaluations, noisy))
    xp, nugget = namespace(y), 1e-9 if y.dtype == np.float64 else 1e-4
    # A warp would make noise uneven, and bias the mean.
    y = _warp(y, observed, ~noisy)

    def counting(y: Array, counted: Array) -> Data:
        return Data(X, y, xp.where(counted, nugget, _IGNORED).astype(y.dtype))

    gp = GP(Matern52(np.full(X.shape[1], 0.5, y.dtype)), ConstantMean(), 1e-3)
    prior = Partial(_log_prior, noisy=noisy)
    problem = Problem(gp, counting(y, observed), None, None, prior, trainable(gp), pads=False)
    gp = from_starts(problem, None, rows=len(y), steps=50, progress=False, one_of_many=True).x
    posterior = conditioned(gp, problem.data)
    mean, variance = to_host(_moments(posterior, X))
    row = xp.argmin(xp.where(observed, mean, np.inf))
    # A failure counts as a poor but plausible value. Leaving it out would have it tried again,
    # and the worst value would put a cliff in the model.
    poor = xp.maximum(mean, mean[row]) + 2 * xp.sqrt(variance)
    posterior = conditioned(gp, counting(xp.where(failed, poor, y), observed | failed))
    return Surrogate(posterior, row, X[row], mean[row])


@program
def _moments(posterior: Posterior, X: Array) -> tuple[Array, Array]:
    prediction = predict(posterior, X)
    return prediction.mean, prediction.variance
