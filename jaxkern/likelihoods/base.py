"""How observations depend on the latent function, and what is predicted of them."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.errors import corner
from jaxkern.core.inputs import as_floats, float_dtype, require
from jaxkern.core.parameters import Module, Scales, cast, replace, reset_hooks
from jaxkern.likelihoods import mixtures
from jaxkern.likelihoods.expectations import at_nodes, expectation, normal_nodes, scattered_nodes
from jaxkern.prediction import Prediction
from jaxkern.runtime.pinning import Replay, pinned
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import map_rows

_PREDICTION_NODES = 8192  # for several latent functions
# What rests on the formula of `log_density`.
_CLOSED_FORMS = (
    "_is_log_concave",
    "_slope",
    "_log_curvature",
    "_expected",
    "_conditional_moments",
    "_cdf",
    "_moments",
    "_has_moments",
    "_ends",
    "_log_average",
    "_review",
)


def each_row(fn: Callable[..., Any], *arrays: Array, nodes: int = 512) -> Any:
    """A function of one row at every row, in tiles, since it holds so many nodes for each."""
    return map_rows(lambda rows: jax.vmap(fn)(*rows), arrays, max(1, 2**19 // nodes))


class Likelihood(Module):
    """p(y | f) for one observation. To write your own, declare its fields and define `log_density`.

    `fit` trains the fields, which are declared as a kernel's are. [Further hooks](extending.md)
    check y, and give predictions their moments and intervals.

    Attributes:
        n_latent: How many latent functions y depends on.

    Example:
        ```python
        class Logistic(jk.Likelihood):
            scale: jax.Array = jk.positive(default=1.0)

            def log_density(self, y, f):
                return jax.scipy.stats.logistic.logpdf(y, f, self.scale)

        gp = jk.LatentGP(jk.RBF(), Logistic(0.3))
        jk.log_marginal_likelihood(gp, [0.0, 1.0, 2.0], [0.1, 0.9, 0.4])
        ```
    """

    n_latent: ClassVar[int] = 1

    _rule: ClassVar[str] = "a value that the likelihood allows"  # the end of a sentence about y
    _is_log_concave: ClassVar[bool | None] = None  # in f; None where that is not known
    _is_discrete: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "log_density" in vars(cls):
            # Whatever can be called is pinned, if it is a user's.
            cls.__call__ = vars(cls)["log_density"]  # type: ignore[method-assign]
        reset_hooks(cls, Likelihood, "log_density", _CLOSED_FORMS)

    @abc.abstractmethod
    def log_density(self, y: Float[Array, ""], f: Float[Array, "*n_latent"]) -> Float[Array, ""]:
        """log p(y | f) for one row. f is a scalar, or a vector for several latent functions."""

    def _allows(self, y: Array) -> Array:
        """Whether each entry can be observed. It takes NumPy arrays too."""
        return y == y

    def _guess(self, y: Float[Array, " n"]) -> Float[Array, "n *n_latent"]:
        """Finite values of f that make y likely, from which searches start."""
        found = _likeliest(cast(self, y.dtype), y)
        return found if namespace(y) is jnp else to_host(found)

    def _conditional_moments(self, f: Float[Array, "*n_latent"]) -> tuple[Array, Array]:
        """The mean and variance of y given f."""
        self._lacks("moments", "_conditional_moments(f)")

    def _cdf(self, y: Float[Array, ""], f: Float[Array, "*n_latent"]) -> Float[Array, ""]:
        """P(Y ≤ y | f), for any real y."""
        self._lacks("intervals", "_cdf(y, f)")

    @property
    def _shape(self) -> tuple[int, ...]:
        """That of f in one row."""
        return () if self.n_latent == 1 else (self.n_latent,)

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _has_moments(self) -> bool:
        hooks = "_conditional_moments", "_moments"
        return any(getattr(type(self), hook) is not vars(Likelihood)[hook] for hook in hooks)

    def _lacks(self, what: str, hook: str) -> NoReturn:
        raise ValueError(
            f"Predictions of y have no {what}, since {self._name} does not define {hook}. They do "
            "have .log_density(y), and .latent describes f."
        )

    def _sites(self, y: Float[Array, " n"]) -> tuple[Float[Array, "n k"], Float[Array, "n k"]]:
        """The targets and precisions of a regression that roughly gives the posterior."""
        centre = self._guess(y).reshape(len(y), -1)
        if self._is_log_concave and self.n_latent == 1:
            return centre, jnp.exp(jax.vmap(self._log_curvature)(y, centre[:, 0]))[:, None]
        spread = jnp.var(centre - centre[0], axis=0)  # this is broad enough to pass outliers by
        return centre, jnp.broadcast_to(jnp.where(spread > 0, 4 / spread, 0.5), centre.shape)

    def _checked(self, y: Array) -> Array:
        """y, unless it cannot be observed: then an error, or NaN when it is traced."""
        require(y, self._allows, "y", self._rule)
        return jnp.where(self._allows(y), y, jnp.nan) if is_traced(y) else y

    def _exercise(self, X: Array) -> None:
        """Run the code of `log_density`, as a program would."""
        self.log_density(jnp.zeros((), float_dtype(X)), jnp.zeros(self._shape, float_dtype(X)))

    def _replay(self, traces: Any) -> "Likelihood":
        """This likelihood, if it is a user's, as it was when it was traced."""

        return ReplayedLikelihood(self, traces)

    # What inference asks of one row. A closed form may stand in for each.

    def _slope(self, y: Array, f: Array) -> Array:
        """The derivative of log p in a scalar f."""
        return jax.grad(self.log_density, 1)(y, f)

    def _log_curvature(self, y: Array, f: Array) -> Array:
        """The logarithm of minus its second derivative, or −inf where that is not positive."""
        W = -jax.grad(self._slope, 1)(y, f)
        return jnp.where(W <= 0, -jnp.inf, jnp.log(jnp.where(W <= 0, 1, W)))

    def _expected(self, y: Array, mean: Array, variance: Array) -> Array:
        """E log p(y | f), for a normal f with independent entries."""
        return expectation(functools.partial(self.log_density, y), mean, variance)

    def _log_average(self, y: Array, mean: Array, variance: Array, std: Array) -> Array:
        """log E p(y | f), for the same."""
        log_p = functools.partial(self.log_density, y)
        if self.n_latent == 1:
            return mixtures.log_marginal(log_p, mean, std, self._guess(y[None])[0], None)
        nodes, weights = self._nodes()
        return logsumexp(at_nodes(log_p, mean, variance, nodes), b=weights.astype(mean.dtype))

    def _review(self, y: Array, mean: Array, variance: Array) -> str | None:
        """On the host, what is wrong with these marginals of f at the observations."""

    # What predictions ask of all their rows.

    def _nodes(self) -> Any:
        several = self.n_latent > 1
        return scattered_nodes(self.n_latent, _PREDICTION_NODES) if several else normal_nodes(1)

    def _over(self, fn: Callable[..., Any], latent: Prediction, *others: Array) -> Any:
        """`fn(*others, mean, variance, std)` in each row, with the shapes of the rows put back."""
        rows = latent.mean.shape[: latent.mean.ndim - len(self._shape)]
        moments = (a.reshape(-1, *self._shape) for a in (latent.mean, latent.variance, latent.std))
        nodes = _PREDICTION_NODES * self.n_latent if self._shape else 512
        found = each_row(fn, *map(jnp.ravel, others), *moments, nodes=nodes)
        return jax.tree.map(lambda leaf: leaf.reshape(*rows, *leaf.shape[1:]), found)

    def _moments(self, latent: Prediction) -> tuple[Array, Array, Array | None]:
        """The mean, variance and covariance of observations of an uncertain f."""
        self._refuse_covariance(latent)
        nodes, weights = self._nodes()

        def one(mean: Array, variance: Array, _: Array) -> tuple[Array, Array]:
            def given(f: Array) -> Array:
                return jnp.stack(jnp.broadcast_arrays(*self._conditional_moments(f)), -1)

            found = jnp.moveaxis(at_nodes(given, mean, variance, nodes), (-1, 0), (0, -1))
            (means, variances), w = found.astype(mean.dtype), weights.astype(mean.dtype)
            centre = means @ w
            return centre, (variances + (means - centre[..., None]) ** 2) @ w

        mean, variance = self._over(one, latent)
        return mean, variance, None

    def _refuse_covariance(self, latent: Prediction) -> None:
        if latent.covariance is not None:
            raise ValueError(
                f"full_covariance=True with noisy=True has no closed form for {self._name}. Leave "
                "out one of them, or transform joint draws of f from sample."
            )

    def _ends(self, latent: Prediction, tail: Array) -> tuple[Array, Array]:
        """The quantiles `tail` and 1 − `tail` of those observations."""
        nodes, weights = self._nodes()

        def one(mean: Array, variance: Array, std: Array) -> tuple[Array, Array]:
            def cdf(y: Array) -> Array:
                given = functools.partial(self._cdf, y)
                if self.n_latent == 1:
                    return mixtures.average_cdf(given, mean, std)
                return weights.astype(y.dtype) @ at_nodes(given, mean, variance, nodes)

            ends = jax.vmap(functools.partial(mixtures.quantile, cdf))(jnp.stack([tail, 1 - tail]))
            lower, upper = ends + corner(1, jnp.sum(mean + variance), jnp.asarray(True))
            return lower, upper

        return self._over(one, latent)

    def _log_marginal(self, latent: Prediction, y: Array) -> Array:
        return self._over(self._log_average, latent, y)

    def _predicted(self, latent: Prediction) -> Any:
        """The distribution of observations, from that of f."""
        if not self._has_moments:
            self._refuse_covariance(latent)
            return Density(latent, self)
        kind = DiscretePrediction if self._is_discrete else NoisyPrediction
        return kind(*self._moments(latent), latent=latent, likelihood=self)


@program
def _likeliest(likelihood: Likelihood, y: Float[Array, " n"]) -> Array:
    """For each latent function in turn, the likeliest of some usual links of y."""
    shape, level = (len(y), *likelihood._shape), jnp.log(jnp.var(y)) + 0 * y
    usual = [0 * y, y, 2 * y - 1, jnp.log(y + 0.5), jnp.log(y), -jnp.log(y), jnp.log(y / (1 - y))]
    options = jnp.stack(usual + [level, level / 2] * (likelihood.n_latent > 1))

    def improve(f: Array, j: Array) -> tuple[Array, None]:
        def score(column: Array) -> Array:
            logs = jax.vmap(likelihood.log_density)(y, f.at[:, j].set(column).reshape(shape))
            return jnp.nan_to_num(jnp.sum(logs + 0 * column), nan=-jnp.inf)

        return f.at[:, j].set(options[jnp.argmax(jax.lax.map(score, options))]), None

    zeros = jnp.zeros((len(y), likelihood.n_latent), y.dtype)
    found = jax.lax.scan(improve, zeros, jnp.arange(likelihood.n_latent))[0]
    return jax.lax.stop_gradient(found.reshape(shape))


@program
def _ends(likelihood: Likelihood, latent: Prediction, level: Array) -> tuple[Array, Array]:
    return cast(likelihood, level.dtype)._ends(latent, (1 - level) / 2)


@program
def _log_marginal(likelihood: Likelihood, latent: Prediction, y: Array) -> Array:
    return cast(likelihood, y.dtype)._log_marginal(latent, y).reshape(y.shape)


class _Observed:
    """What follows from the prediction of f and the likelihood."""

    def log_density(self: Any, y: Any) -> Float[Array, " m"]:
        """The log density or probability of each entry of `y`, shaped like `y`."""
        y, rows = as_floats(y, "y", self.latent.mean.dtype), len(self.latent.mean)
        if y.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"y has shape {y.shape}, but must have a row for each, ({rows},).")
        return _log_marginal(pinned(self.likelihood, y), self.latent, self.likelihood._checked(y))

    def _interval(self: Any, level: Array) -> tuple[Array, Array]:
        return _ends(pinned(self.likelihood, self.latent.mean), self.latent, level)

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
    likelihood: Likelihood = eqx.field(kw_only=True)


class DiscretePrediction(NoisyPrediction):
    """The distribution of labels or counts.

    `.mean` is a probability or a rate, `.log_density(y)` is a log probability, and `.interval`
    gives the whole numbers that hold at least the probability asked for.
    """


class Density(_Observed, Module):
    """`NoisyPrediction`, for a likelihood that does not know its moments."""

    latent: Prediction
    likelihood: Likelihood

    @property
    def mean(self) -> NoReturn:
        """Refused, as are `variance` and `std`."""
        self.likelihood._lacks("moments", "_conditional_moments(f)")

    variance = std = mean

    def interval(self, level: Any = 0.95) -> tuple[Array, Array]:
        """The central interval with probability `level`, if the likelihood has a cdf."""
        return self._interval(self.latent._level(level))

    @property
    def _known(self) -> Prediction:
        return self.latent


# A user's own likelihood, pinned to what its `log_density` computed when it was traced.


def _from_source(name: str) -> Any:
    return property(lambda self: getattr(self.source, name))


class ReplayedLikelihood(Likelihood, Replay):
    """`source` by its trace. Its other hooks, and its fields, are read as they are."""

    def log_density(self, y: Array, f: Array) -> Array:
        value = jnp.asarray(self.traces.call(self.source, y, f), f.dtype)
        if value.shape != ():
            raise ValueError(
                f"{self._name}.log_density returned shape {value.shape} for one row, where f has "
                f"shape {f.shape}, but must return a scalar."
            )
        return value

    def _guess(self, y: Array) -> Array:
        is_own = type(self.source)._guess is not Likelihood._guess
        return self.source._guess(y) if is_own else super()._guess(y)

    def _start(self, scales: Scales) -> Self:
        return replace(self, source=self.source._start(scales))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    n_latent = _from_source("n_latent")
    _name = _from_source("_name")
    _rule = _from_source("_rule")
    _allows = _from_source("_allows")
    _is_log_concave = _from_source("_is_log_concave")
    _is_discrete = _from_source("_is_discrete")
    _has_moments = _from_source("_has_moments")
    _conditional_moments = _from_source("_conditional_moments")
    _cdf = _from_source("_cdf")
