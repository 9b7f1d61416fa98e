"""How observations depend on the latent function."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.errors import or_impossible
from jaxkern.core.inputs import concrete, float_dtype, require
from jaxkern.core.parameters import Module, Scales, cast, replace, reset_hooks
from jaxkern.likelihoods import mixtures
from jaxkern.likelihoods.expectations import at_nodes, expectation, prediction_nodes
from jaxkern.likelihoods.given import NOT_NEGATIVE, Given, Key, Parts, named_by, taking_any_keys
from jaxkern.likelihoods.observed import (
    Density,
    DiscretePrediction,
    Moments,
    NoisyPrediction,
    ends_by_bisection,
    moments_by_quadrature,
    with_offset,
)
from jaxkern.likelihoods.tails import log_tail_from
from jaxkern.prediction import Prediction
from jaxkern.runtime.pinning import Replay, is_ours
from jaxkern.runtime.programs import program

# What rests on the formula of `log_density`.
_CLOSED_FORMS = (
    "_is_log_concave",
    "_slope",
    "_log_curvature",
    "_expected",
    "_conditional_moments",
    "_cdf",
    "_moments",
    "_ends",
    "_log_average",
    "_keys_read",
    "_parts",
    "_log_tail",
    "_average_cdf",
    "_has_tails",
)
_HOOKS = "_allows", "_guess", "_conditional_moments", "_cdf"  # those that users write


def _for_numpy_too(guess: Any) -> Any:
    """A user's `_guess` is written in JAX. The host's loops give it NumPy, and expect NumPy."""

    @functools.wraps(guess)
    def either(self: Any, y: Any, **given: Any) -> Any:
        if namespace(y) is jnp:
            return guess(self, y, **given)
        return to_host(guess(self, to_device(y), **to_device(given)))

    return either


class Likelihood(Module):
    """p(y | f) for one observation. To write your own, declare its fields and define `log_density`.

    `fit` trains the fields, which are declared as a kernel's are. [Further hooks](extending.md)
    check y, and give predictions their moments and intervals. Any further argument of
    `log_density` is a key of the verbs' `given=`, and each hook gets the keys that it names.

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
    _pinned_methods: ClassVar = "log_density", "_guess", "_conditional_moments", "_cdf"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_ours(cls.log_density):
            reset_hooks(cls, Likelihood, "log_density", _CLOSED_FORMS)
        for name in _HOOKS:
            hook = getattr(cls, name)
            if inspect.isfunction(hook) and (wrapped := taking_any_keys(hook)) is not hook:
                setattr(cls, name, wrapped)
        if not is_ours(cls._guess):
            cls._guess = _for_numpy_too(cls._guess)  # type: ignore[method-assign]

    @abc.abstractmethod
    def log_density(self, y: Float[Array, ""], f: Float[Array, "*n_latent"]) -> Float[Array, ""]:
        """log p(y | f) for one row. f is a scalar, or a vector for several latent functions."""

    def _allows(self, y: Array, **given: Any) -> Array:
        """Whether each entry can be observed. It takes NumPy arrays too."""
        return y == y

    def _guess(self, y: Float[Array, " n"], **given: Any) -> Float[Array, "n *n_latent"]:
        """Finite values of f that make y likely, from which searches start."""
        found = _likeliest(cast(self, y.dtype), y, given)
        return found if namespace(y) is jnp else to_host(found)

    def _conditional_moments(
        self, f: Float[Array, "*n_latent"], **given: Any
    ) -> tuple[Array, Array] | None:
        """The mean and variance of y given f."""

    def _cdf(
        self, y: Float[Array, ""], f: Float[Array, "*n_latent"], **given: Any
    ) -> Float[Array, ""] | None:
        """P(Y ≤ y | f), for any real y."""
        if type(self)._log_tail is Likelihood._log_tail:
            return None
        return jnp.exp(self._log_tail(y, f, -jnp.ones_like(y), **given))

    @property
    def _has_tails(self) -> bool:
        """Whether it has a `_cdf`, of its own or from its `_log_tail`."""
        own = type(self)
        return own._cdf is not Likelihood._cdf or own._log_tail is not Likelihood._log_tail

    @property
    def _shape(self) -> tuple[int, ...]:
        """That of f in one row."""
        return () if self.n_latent == 1 else (self.n_latent,)

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _keys_read(self) -> dict[str, Key]:
        """The keys of `given=` that `log_density` names."""
        return named_by(type(self).log_density, after=3)

    @property
    def _keys_taken(self) -> dict[str, Key]:
        """Those, and the two that every likelihood takes."""
        return {"offset": Key(shape=self._shape), "weight": NOT_NEGATIVE} | self._keys_read

    def _parts(self, given: Given) -> Parts:
        """What is given, as inference takes it. A key that `log_density` names is left to it."""
        read = {key: given[key] for key in self._keys_read if key in given}
        offset, weight = (None if key in read else given.get(key) for key in ("offset", "weight"))
        return Parts(offset, weight, read)

    def _as_numbers(self, y: Any) -> Any:
        """A user's y, unchecked, with codes in place of any labels that this reads."""
        return y

    def _sites(self, y: Float[Array, " n"], /, **given: Any) -> tuple[Float[Array, "n k"], Array]:
        """The targets and precisions of a regression that roughly gives the posterior."""
        centre = self._guess(y, **given).reshape(len(y), -1)
        if self._is_log_concave and self.n_latent == 1:
            return centre, jnp.exp(jax.vmap(self._log_curvature)(y, centre[:, 0], **given))[:, None]
        spread = jnp.var(centre - centre[0], axis=0)  # this is broad enough to pass outliers by
        return centre, jnp.broadcast_to(jnp.where(spread > 0, 4 / spread, 0.5), centre.shape)

    def _checked(self, y: Array, given: Given, where: Any = None) -> Array:
        """y, unless a kept row cannot be observed: then an error, or NaN when it is traced."""
        rows = y.ravel(), {key: given[key] for key in self._keys_read if key in given}, where
        values, read, where = rows if is_traced(rows) else jax.tree.map(concrete, rows)
        is_allowed = self._allows(values, **read)
        is_allowed = is_allowed if where is None else is_allowed | ~where
        if is_traced(is_allowed):
            return jnp.where(is_allowed.reshape(y.shape), y, jnp.nan)
        require(values, lambda _: is_allowed, "y", self._rule)
        return y

    def _exercise(self, X: Array) -> None:
        """Run a user's hooks, as a program would."""

    def _replay(self, traces: Any) -> "Likelihood":
        """This likelihood, if it is a user's, as it was when it was traced."""
        return ReplayedLikelihood(self, traces)

    # What inference asks of one row. A closed form may stand in for each.

    def _slope(self, y: Array, f: Array, /, **given: Any) -> Array:
        """The derivative of log p in a scalar f."""
        return jax.grad(self.log_density, 1)(y, f, **given)

    def _log_curvature(self, y: Array, f: Array, /, **given: Any) -> Array:
        """The logarithm of minus its second derivative, or −inf where that is not positive."""
        W = -jax.grad(self._slope, 1)(y, f, **given)
        return jnp.where(W <= 0, -jnp.inf, jnp.log(jnp.where(W <= 0, 1, W)))

    def _log_tail(self, y: Array, f: Array, side: Array, /, **given: Any) -> Array:
        """log P(Y > y | f) for side 1, or log P(Y ≤ y | f) for −1."""
        cdf: Any = self._cdf(y, f, **given)
        return log_tail_from(
            cdf, lambda y: self.log_density(y, f, **given), y, side, self._is_discrete
        )

    def _expected(self, y: Array, mean: Array, variance: Array, /, **given: Any) -> Array:
        """E log p(y | f), for a normal f with independent entries."""
        return expectation(functools.partial(self.log_density, y, **given), mean, variance)

    def _log_average(
        self, y: Array, mean: Array, variance: Array, std: Array, /, **given: Any
    ) -> Array:
        """log E p(y | f), for the same."""
        log_p = functools.partial(self.log_density, y, **given)
        if self.n_latent == 1:
            bend = self._guess(y[None], **{key: value[None] for key, value in given.items()})
            return mixtures.log_marginal(log_p, mean, std, bend[0], None)
        nodes, weights = prediction_nodes(self.n_latent)
        return logsumexp(at_nodes(log_p, mean, variance, nodes), b=weights.astype(mean.dtype))

    def _average_cdf(
        self, y: Array, mean: Array, variance: Array, std: Array, /, **given: Any
    ) -> Array:
        """E P(Y ≤ y | f), for the same."""
        cdf: Any = functools.partial(self._cdf, y, **given)
        if self.n_latent == 1:
            return mixtures.average_cdf(cdf, mean, std)
        nodes, weights = prediction_nodes(self.n_latent)
        return weights.astype(y.dtype) @ at_nodes(cdf, mean, variance, nodes)

    # What predictions ask of all their rows. Any offset is in `latent` by then.

    def _moments(self, latent: Prediction, /, **given: Any) -> Moments | None:
        """The mean, variance and covariance of observations of an uncertain f, if it knows them."""
        return moments_by_quadrature(self, latent, given)

    def _ends(self, latent: Prediction, tail: Array, /, **given: Any) -> tuple[Array, Array]:
        """The quantiles `tail` and 1 − `tail` of those observations."""
        return ends_by_bisection(self, latent, tail, given)

    def _predicted(self, latent: Prediction, given: Given) -> Any:
        """The distribution of observations, from that of f."""
        shifted, read = with_offset(self, latent, given)
        if (moments := self._moments(shifted, **read)) is None:
            return Density(latent, self, dict(given))
        kind = DiscretePrediction if self._is_discrete else NoisyPrediction
        return kind(*moments, latent=latent, likelihood=self, _given=dict(given))


@program
def _likeliest(likelihood: Likelihood, y: Float[Array, " n"], given: Given) -> Array:
    """For each latent function in turn, the likeliest of some usual links of y."""
    shape, level = (len(y), *likelihood._shape), jnp.log(jnp.var(y)) + 0 * y
    usual = [0 * y, y, 2 * y - 1, jnp.log(y + 0.5), jnp.log(y), -jnp.log(y), jnp.log(y / (1 - y))]
    options = jnp.stack(usual + [level, level / 2] * (likelihood.n_latent > 1))

    def improve(f: Array, j: Array) -> tuple[Array, None]:
        def score(column: Array) -> Array:
            trial = f.at[:, j].set(column).reshape(shape)
            logs = jax.vmap(likelihood.log_density)(y, trial, **given)
            return or_impossible(jnp.sum(logs + 0 * column))

        return f.at[:, j].set(options[jnp.argmax(jax.lax.map(score, options))]), None

    zeros = jnp.zeros((len(y), likelihood.n_latent), y.dtype)
    found = jax.lax.scan(improve, zeros, jnp.arange(likelihood.n_latent))[0]
    return jax.lax.stop_gradient(found.reshape(shape))


def from_field(field: str, name: str) -> Any:
    """An attribute that is that of the likelihood in a field."""
    return property(lambda self: getattr(getattr(self, field), name))


_from_source = functools.partial(from_field, "source")


def _closed_form(name: str) -> Any:
    """The source's hook, if it has that from a built-in likelihood. Otherwise the default."""

    def hook(self: Any) -> Any:
        own, default = getattr(type(self.source), name), getattr(Likelihood, name)
        is_built_in = own is not default and is_ours(own)
        return getattr(self.source if is_built_in else super(ReplayedLikelihood, self), name)

    return property(hook)


class ReplayedLikelihood(Likelihood, Replay):
    """A user's likelihood, whose hooks compute what they did when they were traced."""

    def _as_traced(self, method: str, /, *args: Any, **given: Any) -> Any:
        return self.traces.call(self.source, *args, method=method, keywords=given)

    def log_density(self, y: Array, f: Array, **given: Any) -> Array:
        value = jnp.asarray(self._as_traced("log_density", y, f, **given), f.dtype)
        if value.shape != ():
            raise ValueError(
                f"{self._name}.log_density returned shape {value.shape} for one row, where f has "
                f"shape {f.shape}, but must return a scalar."
            )
        return value

    def _guess(self, y: Array, **given: Any) -> Array:
        if type(self.source)._guess is Likelihood._guess:
            return super()._guess(y, **given)
        found = self._as_traced("_guess", y, **given)
        return found if namespace(y) is jnp else to_host(found)

    def _conditional_moments(self, f: Array, **given: Any) -> Any:
        return self._as_traced("_conditional_moments", f, **given)

    def _cdf(self, y: Array, f: Array, **given: Any) -> Any:
        return self._as_traced("_cdf", y, f, **given)

    def _exercise(self, X: Array) -> None:
        y, f = jnp.zeros((), float_dtype(X)), jnp.zeros(self._shape, float_dtype(X))

        def run(keys: Iterable[str]) -> None:
            given = dict.fromkeys(keys, y)
            self.log_density(y, f, **given)
            self._conditional_moments(f, **given)
            self._cdf(y, f, **given)
            if type(self.source)._guess is not Likelihood._guess:
                self._guess(y[None], **dict.fromkeys(keys, y[None]))

        read = self._keys_read
        run(needed := [name for name, key in read.items() if key.to_train])
        for keys in ([*needed, name] for name in read if name not in needed):
            with contextlib.suppress(Exception):  # an argument with a default may be no number
                run(keys)
                run(read)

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
    _keys_read = _from_source("_keys_read")
    _has_tails = _from_source("_has_tails")
    _parts = _from_source("_parts")
    _as_numbers = _from_source("_as_numbers")
    _is_log_concave = _from_source("_is_log_concave")
    _is_discrete = _from_source("_is_discrete")
    _slope = _closed_form("_slope")
    _log_curvature = _closed_form("_log_curvature")
    _expected = _closed_form("_expected")
    _log_average = _closed_form("_log_average")
    _log_tail = _closed_form("_log_tail")
    _average_cdf = _closed_form("_average_cdf")
    _moments = _closed_form("_moments")
    _ends = _closed_form("_ends")
