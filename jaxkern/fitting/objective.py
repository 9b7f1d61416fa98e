"""What `fit` minimises: a loss of the trainable leaves, with the positive ones in logarithms."""

import itertools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import namespace
from jaxkern.core.parameters import Role, cast, map_roles, replace
from jaxkern.fitting.bounds import Box
from jaxkern.gp.model import Data, Model
from jaxkern.gp.posterior import padded_data
from jaxkern.means import LinearMean
from jaxkern.observe.functionals import as_values
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.pinning import Traces, pinned_to


class Problem(eqx.Module):
    """A model, its checked data and what to maximise. New values compile nothing again."""

    model: Any
    data: Data
    traces: Traces | None  # of the user code in the model
    objective: Any
    log_prior: Any
    mask: tuple[bool, ...] = eqx.field(static=True)  # for each leaf, whether it is trained
    pads: bool = eqx.field(static=True)  # whether the loss allows `padded_data`
    boxes: tuple[Box | None, ...] = ()  # the bounds of each trained leaf, if any has them

    @property
    def dtype(self) -> np.dtype:
        """The precision of the work."""
        return self.data.y.dtype

    def trained(self, model: Any) -> Any:
        """The model with None in place of every leaf that is not trained."""
        leaves, structure = jax.tree.flatten(model)
        pairs = zip(leaves, self.mask, strict=True)
        return jax.tree.unflatten(structure, [leaf if moves else None for leaf, moves in pairs])

    def raw(self, model: Any) -> Any:
        """The trained leaves of a model, unconstrained."""
        model = cast(self.trained(model), self.dtype)
        raw = map_roles(lambda x, role: namespace(x).log(x) if role.positive else x, model)
        return self._in_boxes(lambda box, x, _: box.unfolded(x), raw)

    def natural(self, raw: Any) -> Any:
        """The inverse of `raw`: the trained leaves in natural units, and within their bounds."""
        raw = self._in_boxes(lambda box, x, _: box.folded(x), raw)
        return map_roles(lambda x, role: namespace(x).exp(x) if role.positive else x, raw)

    def snapped(self, trained: Any) -> Any:
        """The trained leaves, exactly on any bounds that they have reached."""
        return self._in_boxes(Box.snapped, trained)

    def _in_boxes(self, fn: Callable[[Box, Array, Role], Array], tree: Any) -> Any:
        boxes = iter(self.boxes)
        return map_roles(lambda x, role: fn(b, x, role) if (b := next(boxes, None)) else x, tree)

    def padded(self) -> Self:
        """The same loss, on rows that other sizes share."""
        return replace(self, data=padded_data(self.model, self.data)) if self.pads else self

    def model_at(self, raw: Any) -> Any:
        """The whole model, with these unconstrained values for its trained leaves."""
        return eqx.combine(self.natural(raw), cast(self.model, self.dtype))

    def loss(self, raw: Any) -> tuple[Array, Array]:
        """The negative objective, and the standard error of it where it is an estimate."""
        return self.resumed(raw, None)[:2]

    def resumed(self, raw: Any, hint: Any) -> tuple[Array, Array, Any]:
        """`loss`, given a hint from the evidence at other values, and its own hint."""
        model = self.model_at(raw)
        if self.objective is None:
            evidence = pinned_to(model, self.traces)._evidence(self.data, hint)
            (value, error), hint = evidence.for_fitting(), evidence._hint()
        else:
            value, error = self.objective(model, self.data), jnp.zeros(())
        if self.log_prior is not None:
            value += self.log_prior(model)
        return -jnp.asarray(value, self.dtype), error.astype(self.dtype), hint


# A flat vector for the trained leaves, in which a unit step is a fair one in any units.


def spread(values: Array, axis: int | None = None) -> Array:
    """The standard deviation, or one where that is zero."""
    deviation = (values - values[0]).std(axis=axis)
    return namespace(values).where(deviation > 0, deviation, 1)


def rough_data(problem: Problem) -> tuple[Array, Float[Array, "n p"]]:
    """Plain points, and targets on the scale of f."""
    model, data = problem.model, problem.data
    if isinstance(model, Model):
        return model._rough(data)
    return as_values(data.X, data.y.reshape(len(data.y), -1), data.where)


def ravel(tree: Any, like: Array) -> Float[Array, " k"]:
    """The leaves in a row, in the precision of `like`."""
    leaves = jax.tree.leaves(tree)
    pieces = [like[:0], *(leaf.ravel() for leaf in leaves)]
    return namespace(like, *leaves).concatenate(pieces).astype(like.dtype)


def _unit(leaf: Array, role: Role, x: Float[Array, " d"], y: Float[Array, " p"], rows: int) -> Any:
    """A leaf's natural size, given the spreads of the inputs and of the targets."""
    if role.positive and role.is_length:  # a period, whose error adds up over the cycles
        return namespace(leaf, x).clip(namespace(leaf).exp(leaf) / (10 * x.min()), 1 / rows, 1)
    if role.positive or role.units is None:
        return 1
    y = y if leaf.shape[-1:] == y.shape else (y**2).mean() ** 0.5
    if role.units == "x":
        return x if leaf.shape[-1:] == x.shape else x.mean()
    if role.units == "y/x" and leaf.shape[:1] == x.shape:
        return y / x.reshape(-1, *[1] * (leaf.ndim - 1))
    return y / x.mean() if role.units == "y/x" else y


class Coordinates(eqx.Module):
    """The map between unconstrained trained leaves and the vector that is searched."""

    template: Any  # the given values, unconstrained
    centre: Float[Array, " d"]  # of the inputs
    units: Float[Array, " k"]

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """The coordinates for a problem's data: in NumPy, if the problem is."""
        X, y = rough_data(problem)
        X = X.astype(problem.dtype)
        xp, of_x, of_y = namespace(X, y), spread(X, axis=0), spread(y, axis=0)
        unscaled = cls(problem.raw(problem.model), X.mean(axis=0), X[0, :0])
        raw = unscaled.template
        own = iter(jax.tree.leaves(raw._spreads(of_y)) if isinstance(raw, Model) else ())
        units = unscaled.each(lambda leaf, role: _unit(leaf, role, of_x, next(own, of_y), len(X)))
        # Powers of two scale exactly, so a category's code among inducing points stays whole.
        return constant(
            replace(unscaled, units=xp.ldexp(xp.ones_like(units), xp.frexp(units)[1] - 1))
        )

    def each(self, value: Callable[[Array, Role], Any]) -> Float[Array, " k"]:
        """`value(leaf, role)` for each coordinate."""
        full = namespace(self.centre).full
        tree = map_roles(lambda x, role: full(x.shape, value(x, role), x.dtype), self.template)
        return ravel(tree, self.centre)

    def _move_origin(self, raw: Any, sign: int) -> Any:
        """Measure intercepts at the data's centre, where they do not trade off with slopes."""

        def move(node: Any) -> Any:
            if not isinstance(node, LinearMean) or node.weights is None or node.intercept is None:
                return node
            weights = node.weights if node.weights.ndim else node.weights[None]
            if len(weights) != len(self.centre):
                return node
            level = (self.centre * weights.T).sum(axis=-1)
            level = level if level.shape == node.intercept.shape else level.mean()
            return replace(node, intercept=node.intercept + sign * level)

        return jax.tree.map(move, raw, is_leaf=lambda node: isinstance(node, LinearMean))

    @property
    def _is_zero(self) -> Bool[Array, " k"]:
        """Where a positive leaf has a zero, such as a group with no noise. It stays so."""
        return ravel(self.template, self.centre) == -np.inf

    def vector(self, raw: Any) -> Float[Array, " k"]:
        """The coordinates of unconstrained trained leaves."""
        x = ravel(self._move_origin(raw, 1), self.centre) / self.units
        return namespace(x).where(self._is_zero, 0, x)

    def raw(self, x: Float[Array, " k"]) -> Any:
        """The inverse of `vector`."""
        x = namespace(x, self.units).where(self._is_zero, -np.inf, x * self.units)
        return self._move_origin(self.unravel(x), -1)

    def unravel(self, values: Float[Array, " k"]) -> Any:
        """A value for each coordinate, in the structure of the trained leaves."""
        shapes, structure = jax.tree.flatten(self.template)
        pairs = zip(shapes, itertools.accumulate(leaf.size for leaf in shapes), strict=True)
        return jax.tree.unflatten(
            structure, (values[end - leaf.size : end].reshape(leaf.shape) for leaf, end in pairs)
        )
