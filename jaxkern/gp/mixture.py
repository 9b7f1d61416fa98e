"""A posterior whose hyperparameters are uncertain: a weighted mixture of plain posteriors."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxkern.core.arrays import to_device, to_host
from jaxkern.core.inputs import as_point
from jaxkern.core.parameters import replace
from jaxkern.core.paths import describe
from jaxkern.function import Pointwise
from jaxkern.gp.model import Model
from jaxkern.gp.posterior import Posterior, padded_queries
from jaxkern.gp.verbs import check_queries
from jaxkern.inference.base import AtRows
from jaxkern.likelihoods.pooled import mixture_of
from jaxkern.observe.functionals import Rows
from jaxkern.prediction import MixedPrediction, Prediction, mixed, shaped
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import stacked_for
from jaxkern.runtime.pinning import Traces
from jaxkern.runtime.programs import program


class Mixture(Posterior):
    """The result of `infer`: posteriors at several values of the hyperparameters, with weights.

    It goes to `predict`, `sample`, `component`, the plots and `save`.

    Attributes:
        model: The most probable model.
        models: The model of each member, with a first axis on every leaf. A mean whose
            coefficients are integrated exactly is a `Trend` here.
        weights: The probability of each member.
    """

    # `_state`, `_others` and `_trend` are stacks too. The first member is at the mode.
    models: Model = eqx.field(kw_only=True, repr=False)
    weights: Float[Array, " k"] = eqx.field(kw_only=True, repr=False)

    def __repr__(self) -> str:
        count, method = len(self.weights), type(self.model.inference).__name__
        rows = "" if self._schema.rows is None else f" of {self._schema.rows:,} rows"
        members = f"{count} posterior{'s' * (count > 1)}{rows}"
        return describe(self).replace("Mixture", f"Mixture of {members}, by {method}", 1)

    def _member(self, i: Any) -> Posterior:
        def one(node: Any) -> Any:
            return node if isinstance(node, Traces) else node[i]

        stacks = self.models, self._state, self._others, self._trend
        model, state, others, trend = jax.tree.map(
            one, stacks, is_leaf=lambda node: isinstance(node, Traces)
        )
        member = Posterior(model, state, self._output_shape, others, self._slots, trend)  # type: ignore[arg-type]
        return replace(member, _traces=self._traces, _schema=self._schema)

    @property
    def _inputs(self) -> jax.ShapeDtypeStruct:
        found = super()._inputs
        return jax.ShapeDtypeStruct(found.shape[1:], found.dtype)

    def _pinned_at(self) -> tuple[Any, Any]:
        others = jax.tree.map(lambda stack: stack[0], to_host(self._others or ()))
        return (self.model, *others), self._inputs

    def _padded(self, size: int) -> Self:
        return self  # its members keep the rows that they were padded with

    def _mapped(self, fn: Callable[[Posterior], Posterior]) -> Self:
        """The mixture of `fn` of each member, with the same weights."""
        whole = to_host(self)
        first = fn(mode := whole._member(0))
        is_same = jax.tree.structure(first.model.mean) == jax.tree.structure(mode.model.mean)  # type: ignore[operator]
        model = replace(first.model, mean=self.model.mean) if is_same else first.model

        def one(i: Any) -> Any:
            found = fn(whole._member(i))
            return found.model, found._state, found._others

        models, state, others = to_device(stacked_for(len(self.weights), one, whole))
        return replace(self, model=to_device(model), models=models, _state=state, _others=others)

    def _predicted(self, one: Callable[[Posterior], Prediction]) -> Any:
        if len(self.weights) == 1:
            return one(self._member(0))
        parts = stacked_for(len(self.weights), lambda i: one(self._member(i)), self)
        return mixture_of(self.weights, parts)

    def _at(self, X: Rows) -> AtRows:
        def whole(full: bool) -> Prediction:
            def one(member: Posterior) -> Prediction:
                f = member._at(X)
                return shaped(*f.moments(), f.covariance() if full else None)

            return self._predicted(one)

        def moments() -> tuple[Array, Array]:
            found = whole(False)
            return found.mean, found.variance

        def sample(key: PRNGKeyArray, count: int) -> Array:
            # Each member makes its draws in blocks of one size, of which all need fewer than 2k.
            k, (choosing, drawing) = len(self.weights), jax.random.split(key)
            size, most = -(-count // k), min(count, 2 * k - 1)
            # Sums by a triangle of ones compile far sooner than `cumsum`.
            earlier = np.tri(k, k=-1, dtype=bool)
            edges = jnp.sum(earlier * self.weights, axis=1)
            chosen = _interval_of(jax.random.uniform(choosing, (count,), edges.dtype), edges)
            totals = jnp.bincount(chosen, length=k)
            draws_before, blocks_before = (
                jnp.sum(earlier * each, axis=1) for each in (totals, -(-totals // size))
            )
            draws = jax.lax.map(
                lambda block: self._member(block[0])._at(X).sample(block[1], size),
                (_interval_of(jnp.arange(most), blocks_before), jax.random.split(drawing, most)),
            )
            places = (
                jnp.argsort(jnp.argsort(chosen)) + (blocks_before * size - draws_before)[chosen]
            )
            return draws.reshape(-1, *draws.shape[2:])[places]

        return AtRows(moments, lambda: whole(True).covariance, sample)  # type: ignore[arg-type,return-value]

    @property
    @follows_data
    def trend(self) -> MixedPrediction:
        """The distribution of the coefficients of the `Trend` in `models`."""
        whole = to_host(self)
        parts = stacked_for(len(self.weights), lambda i: whole._member(i).trend, whole)
        return to_device(mixed(whole.weights, parts))

    @property
    def mean_function(self) -> Pointwise:  # type: ignore[override]
        """The posterior mean of f at one point, as a function that can be differentiated."""
        return _MixedMean(self)

    @property
    def jitter(self) -> Float[Array, ""]:
        """The most that was added to a member's Gram matrix to factorise it; usually zero."""
        return to_host(self._state.jitter).max()

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether conditioning succeeded for every member."""
        return to_host(self._state.converged).all()


def _interval_of(values: Array, edges: Array) -> Array:
    """The place of the last edge that each value has reached."""
    return jnp.searchsorted(edges, values, "right", method="compare_all") - 1


@program
def _means(posterior: Posterior, X: Rows) -> Array:
    return posterior._at(X).moments()[0]


def mean_at_rows(posterior: Posterior, X: Any) -> Array:
    """`predict(posterior, X).mean`, without the cost of the variances."""
    posterior, X = check_queries(posterior, X)
    return to_device(to_host(_means(*padded_queries(posterior, X, None)[:2]))[: len(X)])


class _MixedMean(Pointwise):
    mixture: Mixture

    @follows_data
    def __call__(self, x: Any) -> Array:
        return self._at_rows(as_point(self.mixture._schema.point(x))[None])[0]

    def _at_rows(self, X: Any) -> Array:
        return mean_at_rows(self.mixture, X)


def refuse_mixture(posterior: Any, verb: str) -> None:
    """For a verb that works with one set of hyperparameters."""
    if isinstance(posterior, Mixture):
        raise ValueError(
            f"{verb} holds the hyperparameters, but this posterior is the result of infer, which "
            "integrates over them. Give it condition(posterior.model, X, y), which holds the most "
            "probable ones, or use infer and sample."
        )
