"""What is predicted of observations, from the prediction of f and a likelihood."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import in_64_bit_mode, to_host
from jaxkern.core.errors import corner
from jaxkern.core.inputs import as_floats, float_dtype
from jaxkern.core.parameters import Module, cast, modules_in, replace
from jaxkern.likelihoods import mixtures
from jaxkern.likelihoods.expectations import at_nodes, each_row, prediction_nodes
from jaxkern.likelihoods.given import Given
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.prediction import Prediction
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import Replay, pinned
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import take

Moments: TypeAlias = tuple[Array, Array, Array | None]  # a mean, a variance and any covariance


def over_rows(
    fn: Callable[..., Any],
    latent: Prediction,
    *others: Array,
    given: Given | None = None,
    shape: tuple[int, ...] = (),
) -> Any:
    """`fn(*others, mean, variance, std, **given)` in each row, in which f has this shape."""
    rows = latent.mean.shape[: latent.mean.ndim - len(shape)]
    moments = (a.reshape(-1, *shape) for a in (latent.mean, latent.variance, latent.std))
    nodes = prediction_nodes(*shape)[0].size if shape else 512
    own, others = jax.tree.map(jnp.ravel, (given or {}, others))
    found = each_row(lambda own, *row: fn(*row, **own), own, *others, *moments, nodes=nodes)
    return jax.tree.map(lambda leaf: leaf.reshape(*rows, *leaf.shape[1:]), found)


def with_offset(likelihood: Any, latent: Prediction, given: Given) -> tuple[Prediction, Given]:
    """The prediction of f plus its offset, and the keys that the likelihood's hooks get."""
    offset, _, read = likelihood._parts(given)
    read = {key: value.astype(latent.mean.dtype) for key, value in read.items()}
    if offset is None:
        return latent, read
    offset = offset.astype(latent.mean.dtype).reshape(latent.mean.shape)
    return replace(latent, mean=latent.mean + offset), read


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


def moments_by_quadrature(likelihood: Any, latent: Prediction, given: Given) -> Moments | None:
    """The mean and variance of the observations, if the likelihood has them given f."""
    refuse_covariance(likelihood, latent)
    f = jnp.zeros(likelihood._shape, latent.mean.dtype)
    if likelihood._conditional_moments(f, **take(given, 0)) is None:
        return None
    nodes, weights = prediction_nodes(likelihood.n_latent)

    def one(mean: Array, variance: Array, _: Array, /, **row: Any) -> tuple[Array, Array]:
        def both(f: Array) -> Array:
            return jnp.stack(jnp.broadcast_arrays(*likelihood._conditional_moments(f, **row)), -1)

        found = jnp.moveaxis(at_nodes(both, mean, variance, nodes), (-1, 0), (0, -1))
        (means, variances), w = found.astype(mean.dtype), weights.astype(mean.dtype)
        centre = means @ w
        return centre, (variances + (means - centre[..., None]) ** 2) @ w

    mean, variance = over_rows(one, latent, given=given, shape=likelihood._shape)
    return mean, variance, None


def log_link_moments(latent: Prediction, square: Any, *, counts: bool) -> Moments:
    """Those of observations with mean μ = exp f, and variance square·μ², plus μ for counts."""
    rate, covariance = jnp.exp(latent.mean + latent.variance / 2), latent.covariance
    excess = jnp.expm1(latent.variance)
    own: Any = rate if counts else 0
    own = own if square is None else own + square * rate**2 * (1 + excess)
    if covariance is not None:
        covariance = add_diagonal(jnp.outer(rate, rate) * jnp.expm1(covariance), own.ravel())
    return rate, own + rate**2 * excess, covariance


def require_tails(likelihood: Any) -> None:
    """Refuse to give chances for a likelihood that has no cdf."""
    if not likelihood._has_tails:
        _lacks(likelihood, "intervals or tails", "_cdf(y, f)")


def ends_by_bisection(
    likelihood: Any, latent: Prediction, tail: Array, given: Given
) -> tuple[Array, Array]:
    """The quantiles `tail` and 1 − `tail` of the observations, from the likelihood's cdf."""
    require_tails(likelihood)

    def one(mean: Array, variance: Array, std: Array, /, **row: Any) -> tuple[Array, Array]:
        def cdf(y: Array) -> Array:
            return likelihood._average_cdf(y, mean, variance, std, **row)

        ends = jax.vmap(functools.partial(mixtures.quantile, cdf))(jnp.stack([tail, 1 - tail]))
        lower, upper = ends + corner(1, jnp.sum(mean + variance), jnp.asarray(True))
        return lower, upper

    return over_rows(one, latent, given=given, shape=likelihood._shape)


@program
def _ends(likelihood: Any, latent: Prediction, given: Given, level: Array) -> tuple[Array, Array]:
    latent, read = with_offset(likelihood, latent, given)
    return cast(likelihood, level.dtype)._ends(latent, (1 - level) / 2, **read)


@program
def _log_marginal(likelihood: Any, latent: Prediction, given: Given, y: Array) -> Array:
    latent, read = with_offset(likelihood, latent, given)
    log_average = cast(likelihood, y.dtype)._log_average
    return over_rows(log_average, latent, y, given=read, shape=likelihood._shape).reshape(y.shape)


@program
def _above(likelihood: Any, latent: Prediction, given: Given, threshold: Array) -> Array:
    latent, read = with_offset(likelihood, latent, given)
    cdf = functools.partial(cast(likelihood, threshold.dtype)._average_cdf, threshold)
    return jnp.clip(1 - over_rows(cdf, latent, given=read, shape=likelihood._shape), 0, 1)


@follows_data
def _in_precision(compute: Callable[..., Any], latent: Prediction, given: Given, like: Any) -> Any:
    return compute(*cast(to_host((latent, given)), float_dtype(like)))


class _Observed:
    """What follows from the prediction of f and the likelihood."""

    def _computed(self: Any, compute: Callable[[Prediction, Given], Any]) -> Any:
        """`compute(latent, given)`, in the prediction's precision before it was rounded."""
        dtype = self.latent.mean.dtype if in_64_bit_mode() else np.float64
        for part in modules_in(self.likelihood):
            dtype = part.traces.dtype if isinstance(part, Replay) else dtype
        return _in_precision(compute, self.latent, self._given, np.zeros((), dtype))

    def log_density(self: Any, y: Any) -> Float[Array, " m"]:
        """The log density or probability of each entry of `y`, shaped like `y`."""

        def compute(latent: Prediction, given: Given) -> Array:
            seen = as_floats(self.likelihood._as_numbers(y), "y", latent.mean.dtype)
            rows = len(latent.mean)
            if seen.shape not in ((rows,), (rows, 1)):
                raise ValueError(
                    f"y has shape {seen.shape}, but must have a row for each, ({rows},)."
                )
            likelihood = pinned(self.likelihood, seen)
            return _log_marginal(likelihood, latent, given, likelihood._checked(seen, given))

        return self._computed(compute)

    def interval(self: Any, level: Any = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central interval with probability `level`."""

        def compute(latent: Prediction, given: Given) -> tuple[Array, Array]:
            return _ends(pinned(self.likelihood, latent.mean), latent, given, latent._level(level))

        return self._computed(compute)

    def _above(self: Any, threshold: Any) -> Array:
        """The probability that each observation exceeds the threshold."""
        require_tails(self.likelihood)

        def compute(latent: Prediction, given: Given) -> Array:
            limit = as_floats(threshold, "above", latent.mean.dtype)
            return _above(pinned(self.likelihood, latent.mean), latent, given, limit)

        return self._computed(compute)

    def _map_rows(self: Any, fn: Callable[..., Array], *others: Any) -> Any:
        bare = (replace(each, likelihood=None) for each in (self, *others))
        return replace(jax.tree.map(fn, *bare), likelihood=self.likelihood)


class NoisyPrediction(_Observed, Prediction):
    """The distribution of a `LatentGP`'s observations, with the uncertainty of f integrated out.

    Attributes:
        latent: The prediction of f, without any offset. The inverse link of its interval is a band
            for the probability or the rate itself.
        likelihood: How an observation depends on f.
    """

    latent: Prediction = eqx.field(kw_only=True)
    likelihood: Any = eqx.field(kw_only=True)
    _given: Given = eqx.field(kw_only=True, default_factory=dict, repr=False)


class DiscretePrediction(NoisyPrediction):
    """The distribution of labels or counts.

    `.mean` is a probability or a rate, `.log_density(y)` is a log probability, and `.interval`
    gives the whole numbers that hold at least the probability asked for.
    """


class Density(_Observed, Module):
    """`NoisyPrediction`, for a likelihood that does not know its moments."""

    latent: Prediction
    likelihood: Any
    _given: Given = eqx.field(default_factory=dict, repr=False)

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
