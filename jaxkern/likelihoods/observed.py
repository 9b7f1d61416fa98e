"""What is predicted of observations, from the prediction of f and a likelihood."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import in_64_bit_mode, to_host
from jaxkern.core.errors import corner
from jaxkern.core.inputs import as_floats, float_dtype
from jaxkern.core.parameters import Module, cast, replace
from jaxkern.likelihoods import mixtures
from jaxkern.likelihoods.expectations import at_nodes, each_row, prediction_nodes
from jaxkern.prediction import Prediction
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import Replay, pinned
from jaxkern.runtime.programs import program


def over_rows(
    fn: Callable[..., Any], latent: Prediction, *others: Array, shape: tuple[int, ...] = ()
) -> Any:
    """`fn(*others, mean, variance, std)` in each row, in which f has this shape."""
    rows = latent.mean.shape[: latent.mean.ndim - len(shape)]
    moments = (a.reshape(-1, *shape) for a in (latent.mean, latent.variance, latent.std))
    nodes = prediction_nodes(*shape)[0].size if shape else 512
    found = each_row(fn, *map(jnp.ravel, others), *moments, nodes=nodes)
    return jax.tree.map(lambda leaf: leaf.reshape(*rows, *leaf.shape[1:]), found)


def refuse_covariance(likelihood: Any, latent: Prediction) -> None:
    """For a likelihood whose observations have no covariance in closed form."""
    if latent.covariance is not None:
        raise ValueError(
            f"full_covariance=True with noisy=True has no closed form for {likelihood._name}. "
            "Leave out one of them, or transform joint draws of f from sample."
        )


def _lacks(likelihood: Any, what: str, hook: str) -> NoReturn:
    raise ValueError(
        f"Predictions of y have no {what}, since {likelihood._name} does not define {hook}. They "
        "do have .log_density(y), and .latent describes f."
    )


def moments_by_quadrature(likelihood: Any, latent: Prediction) -> tuple[Array, Array, None] | None:
    """The mean and variance of the observations, if the likelihood has them given f."""
    refuse_covariance(likelihood, latent)
    if likelihood._conditional_moments(jnp.zeros(likelihood._shape, latent.mean.dtype)) is None:
        return None
    nodes, weights = prediction_nodes(likelihood.n_latent)

    def given(f: Array) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*likelihood._conditional_moments(f)), -1)

    def one(mean: Array, variance: Array, _: Array) -> tuple[Array, Array]:
        found = jnp.moveaxis(at_nodes(given, mean, variance, nodes), (-1, 0), (0, -1))
        (means, variances), w = found.astype(mean.dtype), weights.astype(mean.dtype)
        centre = means @ w
        return centre, (variances + (means - centre[..., None]) ** 2) @ w

    mean, variance = over_rows(one, latent, shape=likelihood._shape)
    return mean, variance, None


def ends_by_bisection(likelihood: Any, latent: Prediction, tail: Array) -> tuple[Array, Array]:
    """The quantiles `tail` and 1 − `tail` of the observations, from the likelihood's cdf."""
    if likelihood._cdf(tail, jnp.zeros(likelihood._shape, tail.dtype)) is None:
        _lacks(likelihood, "intervals", "_cdf(y, f)")
    nodes, weights = prediction_nodes(likelihood.n_latent)

    def one(mean: Array, variance: Array, std: Array) -> tuple[Array, Array]:
        def cdf(y: Array) -> Array:
            given = functools.partial(likelihood._cdf, y)
            if likelihood.n_latent == 1:
                return mixtures.average_cdf(given, mean, std)
            return weights.astype(y.dtype) @ at_nodes(given, mean, variance, nodes)

        ends = jax.vmap(functools.partial(mixtures.quantile, cdf))(jnp.stack([tail, 1 - tail]))
        lower, upper = ends + corner(1, jnp.sum(mean + variance), jnp.asarray(True))
        return lower, upper

    return over_rows(one, latent, shape=likelihood._shape)


@program
def _ends(likelihood: Any, latent: Prediction, level: Array) -> tuple[Array, Array]:
    return cast(likelihood, level.dtype)._ends(latent, (1 - level) / 2)


@program
def _log_marginal(likelihood: Any, latent: Prediction, y: Array) -> Array:
    log_average = cast(likelihood, y.dtype)._log_average
    return over_rows(log_average, latent, y, shape=likelihood._shape).reshape(y.shape)


@follows_data
def _in_precision(compute: Callable[[Prediction], Any], latent: Prediction, like: Any) -> Any:
    return compute(cast(to_host(latent), float_dtype(like)))


class _Observed:
    """What follows from the prediction of f and the likelihood."""

    def _computed(self: Any, compute: Callable[[Prediction], Any]) -> Any:
        """`compute(latent)`, in the precision that the prediction had before it was rounded."""
        dtype = self.latent.mean.dtype if in_64_bit_mode() else np.float64
        dtype = self.likelihood.traces.dtype if isinstance(self.likelihood, Replay) else dtype
        return _in_precision(compute, self.latent, np.zeros((), dtype))

    def log_density(self: Any, y: Any) -> Float[Array, " m"]:
        """The log density or probability of each entry of `y`, shaped like `y`."""

        def compute(latent: Prediction) -> Array:
            seen, rows = as_floats(y, "y", latent.mean.dtype), len(latent.mean)
            if seen.shape not in ((rows,), (rows, 1)):
                raise ValueError(
                    f"y has shape {seen.shape}, but must have a row for each, ({rows},)."
                )
            likelihood = pinned(self.likelihood, seen)
            return _log_marginal(likelihood, latent, likelihood._checked(seen))

        return self._computed(compute)

    def interval(self: Any, level: Any = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central interval with probability `level`."""
        return self._computed(
            lambda latent: _ends(pinned(self.likelihood, latent.mean), latent, latent._level(level))
        )

    def _map_rows(self: Any, fn: Callable[..., Array], *others: Any) -> Any:
        bare = (replace(each, likelihood=None) for each in (self, *others))
        return replace(jax.tree.map(fn, *bare), likelihood=self.likelihood)


class NoisyPrediction(_Observed, Prediction):
    """The distribution of a `LatentGP`'s observations, with the uncertainty of f integrated out.

    Attributes:
        latent: The prediction of f. The inverse link of its interval is a band for the
            probability or the rate itself.
        likelihood: How an observation depends on f.
    """

    latent: Prediction = eqx.field(kw_only=True)
    likelihood: Any = eqx.field(kw_only=True)


class DiscretePrediction(NoisyPrediction):
    """The distribution of labels or counts.

    `.mean` is a probability or a rate, `.log_density(y)` is a log probability, and `.interval`
    gives the whole numbers that hold at least the probability asked for.
    """


class Density(_Observed, Module):
    """`NoisyPrediction`, for a likelihood that does not know its moments."""

    latent: Prediction
    likelihood: Any

    _holds_data: ClassVar[bool] = True
    _is_answer: ClassVar[bool] = True

    @property
    def mean(self) -> NoReturn:
        """Refused, as are `variance` and `std`."""
        _lacks(self.likelihood, "moments", "_conditional_moments(f)")

    variance = std = mean

    @property
    def _known(self) -> Prediction:
        return self.latent
