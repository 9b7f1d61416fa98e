"""Labels of two or more classes, which may have an order."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.inputs import as_count, as_numbers, require
from jaxkern.core.parameters import Parameter, Role, declare
from jaxkern.core.precision import safe_sqrt
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.crossing import Crossed, Crossing
from jaxkern.likelihoods.expectations import MOST_LATENTS, expected_softplus, normal_nodes
from jaxkern.likelihoods.mixtures import log_marginal, log_sigmoid_average
from jaxkern.likelihoods.observed import Moments, over_rows, refuse_covariance
from jaxkern.prediction import Prediction


def _cut_above(cuts: Array, y: Array) -> Array:
    """The cut between the levels up to y and the others, which is infinite if either has none."""
    edges = jnp.hstack([-jnp.inf, cuts, jnp.inf]).astype(cuts.dtype)
    return edges[jnp.clip(jnp.floor(y) + 1, 0, len(cuts) + 1).astype(int)] + 0 * y


def _log_beyond(cuts: Array, y: Array, f: Array, side: Array) -> Array:
    return jax.nn.log_sigmoid(side * (f - _cut_above(cuts, y)))


class Bernoulli(Likelihood):
    """Labels 0 and 1, or False and True, with P(y = 1 | f) = 1 / (1 + exp(−f))."""

    _rule: ClassVar[str] = (
        "0 or 1 (or False or True) for Bernoulli. For other labels, such as -1 and 1, pass "
        "y == positive_label"
    )
    _is_log_concave: ClassVar[bool] = True
    _is_discrete: ClassVar[bool] = True

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return jax.nn.log_sigmoid((2 * y - 1) * f)

    def _allows(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def _guess(self, y: Array) -> Array:
        return 2 * y - 1

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(f), jax.nn.sigmoid(f) * jax.nn.sigmoid(-f)

    def _log_tail(self, y: Array, f: Array, side: Array) -> Array:
        return _log_beyond(jnp.zeros(1, f.dtype), y, f, side)

    def _slope(self, y: Array, f: Array) -> Array:
        return y * jax.nn.sigmoid(-f) - (1 - y) * jax.nn.sigmoid(f)

    def _log_curvature(self, y: Array, f: Array) -> Array:
        return jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return -expected_softplus((1 - 2 * y) * mean, variance)

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        log_p = functools.partial(self.log_density, y)
        return log_marginal(log_p, mean, std, self._guess(y), jax.lax.rsqrt(1 + y))

    def _chances(self, latent: Prediction) -> tuple[Array, Array]:
        """P(y = 0) and P(y = 1). The rarer is integrated, so that both keep their digits."""
        negative = latent.mean < 0
        rare = jnp.exp(over_rows(self._log_average, latent, negative.astype(latent.mean.dtype)))
        return jnp.where(negative, 1 - rare, rare), jnp.where(negative, rare, 1 - rare)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, None]:
        refuse_covariance(self, latent)
        zero, one = self._chances(latent)
        return one, zero * one, None

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        zero, one = self._chances(latent)
        unknown = 0 * (one + tail)  # carries a NaN through the comparisons
        return (zero < tail) + unknown, (one > tail) + unknown


# Labels of any number of classes.


class Softmax(Likelihood):
    """Codes 0, 1, …, n_classes − 1, with P(y = c | f) = exp f_c / Σ exp f.

    It takes up to 1,000 classes. With `noisy=True`, a prediction's `.mean` holds the
    probabilities, of shape `(m, n_classes)`.

    Example:
        ```python
        gp = jk.LatentGP(jk.RBF(1.0, 4.0), jk.Softmax(3), inference=jk.Variational())
        posterior = jk.condition(gp, [0.0, 0.2, 2.0, 2.2, 4.0], [0, 0, 1, 1, 2])
        probabilities = jk.predict(posterior, [0.1, 3.5], noisy=True).mean
        ```
    """

    n_classes: int = eqx.field(
        static=True, converter=lambda c: as_count(c, "n_classes", 2, MOST_LATENTS)
    )

    _is_log_concave: ClassVar[bool] = True
    _is_discrete: ClassVar[bool] = True

    @property
    def n_latent(self) -> int:
        """One for each class."""
        return self.n_classes

    @property
    def _rule(self) -> str:
        return (
            f"a class's code for Softmax: a whole number from 0 to {self.n_classes - 1}. "
            "np.unique(y, return_inverse=True) makes such codes"
        )

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f), for f of shape `(n_classes,)`."""
        return self._own(y, jax.nn.log_softmax(f))

    def _own(self, y: Array, values: Array) -> Array:
        """The value for class y."""
        return jnp.sum(jnp.where(np.arange(self.n_classes) == y, values, 0)) + 0 * y

    def _allows(self, y: Array) -> Array:
        return (y >= 0) & (y < self.n_classes) & (y % 1 == 0)

    def _guess(self, y: Array) -> Array:
        return 4 * ((y[:, None] == np.arange(self.n_classes)).astype(y.dtype) - 1 / self.n_classes)

    def _sites(self, y: Array) -> tuple[Array, Array]:
        centre = self._guess(y)
        return centre, jnp.full_like(centre, 0.4 / self.n_classes)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        nodes, weights = (part.astype(mean.dtype) for part in normal_nodes(self.n_classes))
        f = mean[:, None] + safe_sqrt(variance)[:, None] * nodes.T
        return self._own(y, mean) - jnp.sum(weights * logsumexp(f, axis=0))

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        p = jax.nn.softmax(f)
        return p, p * (1 - p)

    def _ends(self, latent: Prediction, tail: Array) -> NoReturn:
        raise ValueError(
            "Classes have no order, so Softmax has no interval. .mean holds their probabilities, "
            "and .latent.interval() gives bands for f."
        )


# Levels in an order.


def _categories(y: Any) -> tuple[list[Any], list[Any]] | None:
    """The labels in a column of categories or text, and its levels if they have an order."""
    if nw.dependencies.is_into_dataframe(y) and len(y.columns) == 1:
        y = y[y.columns[0]]
    dtype: Any = getattr(y, "dtype", None)
    if hasattr(dtype, "ordered"):  # pandas' own, in a series or an array
        return y.tolist(), dtype.categories.tolist() if dtype.ordered else []
    if not nw.dependencies.is_into_series(y):
        return None
    series = nw.from_native(y, series_only=True)
    if series.dtype not in (nw.Categorical, nw.Enum, nw.String):
        return None
    return series.to_list(), dtype.categories.to_list() if series.dtype == nw.Enum else []


class Ordinal(Crossed):
    """Ordered levels 0, 1, …, n_levels − 1, with P(y ≤ j | f) = 1 / (1 + exp(f − cuts[j])).

    y holds those codes, or is an ordered category of pandas' or an `Enum` of polars'. `fit` trains
    the cuts through their centre and their gaps, and holds the centre if the mean has a level of
    its own. A prediction's `.mean` is that of the code.

    Attributes:
        n_levels: How many levels there are, up to 100.
        centre: The mean of the cuts.
        gaps: Those between neighbouring cuts, or None for two levels.

    Example:
        ```python
        gp = jk.LatentGP(jk.RBF(2.0, 4.0), jk.Ordinal(3, cuts=[-1.0, 1.0]))
        posterior = jk.condition(gp, [0.0, 1.0, 2.0, 3.0], [0, 1, 1, 2])
        highest = jnp.exp(jk.predict(posterior, [2.5], noisy=True).log_density([2]))
        ```
    """

    n_levels: int = eqx.field(static=True)
    centre: Parameter = declare(Role(max_ndim=0))
    gaps: Parameter = declare(Role(positive=True, max_ndim=1, may_be_none=True))

    _is_log_concave: ClassVar[bool] = True
    _is_discrete: ClassVar[bool] = True

    def __init__(self, n_levels: int, *, cuts: Any = None):
        self.n_levels = n = as_count(n_levels, "n_levels", 2, 100)
        if cuts is None:  # at f = 0, the levels are equally likely
            cuts = np.log(np.arange(1, n)) - np.log(np.arange(n - 1, 0, -1))
        cuts = to_host(as_numbers(cuts, "cuts"))
        if cuts.shape != (n - 1,):
            raise ValueError(f"cuts has shape {cuts.shape}, but {n} levels take ({n - 1},).")
        require(cuts, lambda c: np.append(True, c[1:] > c[:-1]), "cuts", "increasing")
        self.centre = (cuts + cuts[::-1]).mean() / 2  # exactly zero if they are symmetric
        self.gaps = cuts[1:] - cuts[:-1] if n > 2 else None

    @property
    def cuts(self) -> Float[Array, " n_levels-1"]:
        """The values of f at which each level and those below it have a chance of a half."""
        centre, gaps = to_host((self.centre, self.gaps))
        xp, centre = namespace(centre, gaps), centre[..., None]
        steps = xp.concatenate([0 * centre] + ([] if gaps is None else [gaps]), -1).cumsum(-1)
        return centre + steps - steps.mean(-1, keepdims=True)

    @property
    def _rule(self) -> str:
        return (
            f"a level's code for Ordinal: a whole number from 0 to {self.n_levels - 1}. Subtract "
            "the lowest, or give an ordered category"
        )

    def _as_numbers(self, y: Any) -> Any:
        if (found := _categories(y)) is None:
            return y
        labels, levels = found
        if len(levels) != self.n_levels:
            raise ValueError(
                f"y has labels with {len(levels) or 'no'} ordered levels, but Ordinal takes "
                f"{self.n_levels}. Declare them all, from the lowest, as in "
                "pd.CategoricalDtype(levels, ordered=True) or pl.Enum(levels); or give the codes."
            )
        codes = {level: code for code, level in enumerate(levels)}
        return np.array([codes.get(label, np.nan) for label in labels], float)

    def _between(self, y: Array, softplus: Callable[[Array], Array], f: Array) -> Array:
        """log(σ(high − f) − σ(low − f)), as three terms that do not cancel."""
        low, high = (_cut_above(jnp.asarray(self.cuts), code) for code in (y - 1, y))
        has_low, has_high = low != -jnp.inf, high != jnp.inf
        low, high = jnp.where(has_low, low, high - 1), jnp.where(has_high, high, low + 1)
        width = jnp.where(has_low & has_high, jnp.log(-jnp.expm1(low - high)), 0)
        return width - has_low * softplus(low - f) - has_high * softplus(f - high)

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f)."""
        return self._between(y, jax.nn.softplus, f)

    def _allows(self, y: Array) -> Array:
        return (y >= 0) & (y < self.n_levels) & (y % 1 == 0)

    def _guess(self, y: Array) -> Array:
        cuts = self.cuts
        xp = namespace(y, cuts)
        edges = xp.concatenate([cuts[:1] - 2, cuts, cuts[-1:] + 2])
        return xp.interp(y + 0.5, xp.arange(len(edges), dtype=y.dtype), edges).astype(y.dtype)

    def _conditional_moments(self, f: Array) -> tuple[Array, Array]:
        return _code_moments(jax.nn.sigmoid(f - self.cuts), jax.nn.sigmoid(self.cuts - f))

    def _crossing(self, y: Array) -> Crossing:
        one = jnp.ones_like(y)  # Δ is then logistic
        return Crossing(one, one, _cut_above(jnp.asarray(self.cuts), y))

    def _most(self, mean: Array, std: Array) -> int:
        return self.n_levels - 1

    def _log_tail(self, y: Array, f: Array, side: Array) -> Array:
        return _log_beyond(jnp.asarray(self.cuts), y, f, side)

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._between(y, lambda gap: expected_softplus(gap, variance), mean)

    def _moments(self, latent: Prediction) -> Moments:
        refuse_covariance(self, latent)

        def one(mean: Array, _: Array, std: Array) -> tuple[Array, Array]:
            gaps = mean - self.cuts
            low = jnp.where(gaps < 0, gaps, -gaps)
            rare = jnp.exp(jax.lax.map(lambda gap: log_sigmoid_average(gap, std), low))
            return _code_moments(*(jnp.where(c, rare, 1 - rare) for c in (gaps < 0, gaps >= 0)))

        return *over_rows(one, latent), None  # type: ignore[return-value]


def _code_moments(above: Array, below: Array) -> tuple[Array, Array]:
    """The mean and variance of a code, which is the number of cuts that it is above."""
    return jnp.sum(above), jnp.sum(above * (2 * jnp.cumsum(below) - below))
