"""What `fit` takes from the data's scales: its starts, and the coordinates that it searches in."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.fitting.problem import Problem
from jaxkern.gp.model import Model
from jaxkern.means import LinearMean
from jaxkern.numerics.precision import matmul
from jaxkern.parameters import Role, Scales, cast, map_roles, replace, start

# Pairs of a lengthscale, as a share of the inputs' spread, and the noise's share of the variance.
_STARTS = ((1.0, 0.1), (0.25, 0.1), (0.05, 0.02))
_RANDOM_STARTS = 5


def _spread(values: Array, axis: int | None = None) -> Array:
    spread = jnp.std(values - values[0], axis=axis)
    return jnp.where(spread > 0, spread, 1)


class Coordinates:
    """A flat vector for the trained leaves, in which a unit step is a fair one in any units."""

    def __init__(self, problem: Problem):
        self.problem, self.X = problem, problem.X.astype(problem.y.dtype)
        y = (
            problem.model._latent_targets(problem.y)
            if isinstance(problem.model, Model)
            else problem.y
        )
        self.y = y.reshape(len(y), -1)
        self.template = problem.raw(problem.model)
        self.unravel = ravel_pytree(self.template)[1]
        # Powers of two scale exactly, so a category's code among inducing points stays whole.
        units = self.each(self._unit)
        self.units = jnp.ldexp(jnp.ones_like(units), jnp.frexp(units)[1] - 1)

    def each(self, value: Any) -> Float[Array, " k"]:
        """`value(leaf, role)` for each coordinate."""
        tree = map_roles(lambda leaf, role: jnp.full_like(leaf, value(leaf, role)), self.template)
        return ravel_pytree(tree)[0].astype(self.y.dtype)

    def _unit(self, leaf: Array, role: Role) -> Any:
        if role.positive or role.units is None:
            return 1
        x, y = _spread(self.X, axis=0), _spread(self.y)
        if role.units == "x":
            return x if leaf.shape[-1:] == x.shape else jnp.mean(x)
        if role.units == "y/x" and leaf.shape[:1] == x.shape:
            return y / x.reshape(-1, *[1] * (leaf.ndim - 1))
        return y / jnp.mean(x) if role.units == "y/x" else y

    def _move_origin(self, raw: Any, sign: int) -> Any:
        """Measure intercepts at the data's centre, where they do not trade off with slopes."""

        def move(node: Any) -> Any:
            if not isinstance(node, LinearMean) or node.weights is None or node.intercept is None:
                return node
            weights = jnp.atleast_1d(node.weights)
            if len(weights) != self.X.shape[1]:
                return node
            level = matmul(jnp.mean(self.X, axis=0), weights)
            level = level if level.shape == node.intercept.shape else jnp.mean(level)
            return replace(node, intercept=node.intercept + sign * level)

        return jax.tree.map(move, raw, is_leaf=lambda node: isinstance(node, LinearMean))

    def vector(self, raw: Any) -> Float[Array, " k"]:
        """The coordinates of unconstrained trained leaves."""
        return ravel_pytree(self._move_origin(raw, 1))[0].astype(self.y.dtype) / self.units

    def raw(self, x: Float[Array, " k"]) -> Any:
        """The inverse of `vector`."""
        return self._move_origin(self.unravel(x * self.units), -1) if x.size else self.template

    def starts(self, key: PRNGKeyArray | None) -> Float[Array, "s k"]:
        """The given values, those from the data's scales, and with a key some random ones."""
        model = cast(self.problem.model, self.y.dtype)

        def from_data(shares: Array) -> Array:
            scales = Scales(self.problem.X, self.y, shares[0], _spread(self.y) ** 2, shares[1])
            return self.vector(self.problem.raw(start(model, scales)))

        found = jax.vmap(from_data)(jnp.asarray(_STARTS, self.y.dtype))
        if key is not None:
            noise = jax.random.normal(key, (_RANDOM_STARTS, found.shape[1]), found.dtype)
            found = jnp.vstack([found, found[1] + noise])
        return jnp.vstack([self.vector(self.template), found])
