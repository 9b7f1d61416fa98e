"""Where L-BFGS starts: at the given values, and at those that the data's scales suggest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.parameters import (
    Module,
    Scales,
    cast,
    is_left_out,
    modules_in,
    replace,
    roles,
    start,
)
from jaxkern.core.paths import leaf_paths
from jaxkern.fitting.objective import Coordinates, Problem, rough_data, spread
from jaxkern.gp.model import Model, unexplained
from jaxkern.kernels.algebra import Exponentiated, Power, Product, Scaled, Sum
from jaxkern.kernels.dot_product import Linear, Polynomial
from jaxkern.kernels.grouped import Grouped
from jaxkern.kernels.stationary import Radial
from jaxkern.kernels.wrappers import Columns
from jaxkern.means import Trend
from jaxkern.optimise.implicit import constant
from jaxkern.optimise.lbfgs import Loss
from jaxkern.runtime.loops import select
from jaxkern.runtime.pinning import is_ours, pinned_to, unpinned
from jaxkern.runtime.programs import program

# Pairs of a lengthscale, as a share of the inputs' spread, and the noise's share of the variance.
# The last two are for kernels that have a second guess.
_STARTS = ((1.0, 0.1), (0.25, 0.1), (0.05, 0.02), (1.0, 0.1), (0.25, 0.1))
_RANDOM_STARTS = 5
# Finer lengthscales, down to the gaps between rows. What is too fine to find looks like noise.
PROBES = 3

Move = Callable[[Array], Array]


def _has_users_start(module: Module) -> bool:
    return not is_ours(type(module)._start)


def _guesses_twice(module: Module) -> bool:
    return module._has_second_guess or _has_users_start(module)


def _finest(X: Array) -> Array:
    """Twice the typical gap between neighbouring values, as a share of their column's spread."""
    xp = namespace(X)
    gaps = xp.sort(xp.diff(xp.sort(X, axis=0), axis=0, append=X.max(axis=0, keepdims=True)), axis=0)
    middle = len(X) - 1 - (gaps > 0).sum(axis=0, keepdims=True) // 2
    shares = 2 * xp.take_along_axis(gaps, middle, axis=0) / spread(X, axis=0)
    return xp.min(xp.where(shares > 0, shares, 1), initial=_STARTS[2][0] / 3)


def _from_data(problem: Problem, coordinates: Coordinates, *, only: int | None) -> Any:
    model = pinned_to(cast(problem.model, problem.dtype), problem.traces)
    X, y = rough_data(problem)
    begin: Callable[[Scales], Any] = functools.partial(start, model)
    if isinstance(model, Model):
        left_by = unexplained(model._mean, X, y)
        begin = functools.partial(model._start_on, problem.data, left_by=left_by)

    def one(length: Any, noise: Any, attempt: Any) -> Array:
        found = begin(Scales(X, y, length, spread(y) ** 2, noise, attempt))
        return coordinates.vector(problem.raw(unpinned(found)))

    count = len(_STARTS) - 2 * (not any(map(_guesses_twice, modules_in(problem.model))))
    (lengths, noises), xp = np.array(_STARTS[:count], problem.dtype).T, namespace(y)
    steps = np.arange(1, PROBES + 1, dtype=problem.dtype) / PROBES
    finer = lengths[2] * (_finest(X.astype(problem.dtype)) / lengths[2]) ** steps
    each: tuple[Any, ...] = (
        xp.concatenate([lengths, finer]),
        np.concatenate([noises, np.full_like(steps, 0.3)]),
        np.r_[:count, [2] * PROBES],
    )
    each = each if only is None else tuple(values[only : only + 1] for values in each)
    return jax.vmap(one)(*each) if xp is jnp else np.stack(list(map(one, *each)))


_from_data_compiled = program(_from_data)


def from_data(problem: Problem, coordinates: Coordinates, only: int | None = None) -> Array:
    """The starts that the data's scales suggest, with the probes last; or only one of them."""
    # A user's `_start` is written for JAX's arrays.
    if any(map(_has_users_start, modules_in(problem.model))):
        return to_host(_from_data_compiled(problem, coordinates, only=only))
    return _from_data(problem, coordinates, only=only)


def _mean_step(problem: Problem, coordinates: Coordinates, loss: Loss) -> Move | None:
    """For a polynomial kernel, a secant step in the mean, in which a regression is quadratic.

    On dates, such a kernel can be steep only beside a mean that is far from all the targets. The
    step ends at NaN where rounding hides the loss.
    """
    if isinstance(getattr(problem.model, "mean", None), Trend):  # which has no leaf to move
        return None
    if not any(isinstance(part, Linear | Polynomial) for part in modules_in(problem.model)):
        return None
    is_mean = coordinates.each(lambda _, role: role.units in ("y", "y/x"))

    def step(x: Array) -> Array:
        value, _, gradient = loss(x)
        slope = gradient * is_mean
        direction = slope / abs(slope).max()
        bend = (loss(x + direction)[2] - slope) @ direction
        return select(bend > 0, x - direction * (slope @ direction) / bend, x) + 0 * value

    return step


def _shrinking(coordinates: Coordinates, usual: Array) -> Move | None:
    """With a lengthscale for each column, no scale above its usual start and the rest smaller.

    A column whose lengthscale has run off has no gradient to bring it back, and what was taken for
    noise may be detail.
    """
    leaves = zip(jax.tree.leaves(coordinates.template), roles(coordinates.template), strict=True)
    if not any(role.is_lengthscale and leaf.size > 1 for leaf, role in leaves):
        return None
    is_scale = coordinates.each(lambda _, role: role.positive and role.units is not None) > 0
    xp = namespace(usual)
    return lambda x: xp.where(is_scale, xp.minimum(x - 1, usual), x)


def starting_points(
    problem: Problem, coordinates: Coordinates, loss: Loss, key: PRNGKeyArray | None
) -> tuple[Array, Move | None]:
    """The starts, with the probes last; and what makes one more from the best that they find."""
    found, mean_step = from_data(problem, coordinates), _mean_step(problem, coordinates, loss)
    xp, usual, second, probes = namespace(found), found[:3], found[3:-PROBES], found[-PROBES:]
    if mean_step is not None:
        second = (
            jax.lax.map(mean_step, second) if xp is jnp else xp.stack([*map(mean_step, second)])
        )
    rows = [coordinates.vector(coordinates.template), usual, second]
    if key is not None:
        noise = jax.random.normal(key, (_RANDOM_STARTS, found.shape[1]), found.dtype)
        rows.append(usual[1] + to_host(noise))
    return constant(xp.vstack([*rows, probes])), _shrinking(coordinates, usual[1]) or mean_step


def suggested(problem: Problem) -> Any:
    """The trained leaves at the middle one of the data's starts, unconstrained."""
    held = constant(to_host(problem))
    with np.errstate(all="ignore"):
        coordinates = Coordinates.of(held)
        return coordinates.raw(from_data(held, coordinates, only=1)[0])


def _suggested_values(problem: Problem) -> Any:
    return problem.natural(suggested(problem))


# Under `vmap` or `grad` alone, each of its hundred operations would be compiled by itself.
_suggested_compiled = program(_suggested_values)


def filled_in(problem: Problem, paths: set[str]) -> Problem:
    """The problem with the data's own scales at those of these paths that are trained."""
    if not paths.intersection(leaf_paths(problem.trained(problem.model))):
        return problem
    found = (_suggested_compiled if is_traced(problem) else _suggested_values)(problem)
    found = dict(zip(leaf_paths(found), jax.tree.leaves(found), strict=True))
    leaves = (
        found[path].astype(leaf.dtype) if path in paths and path in found else leaf
        for path, leaf in zip(
            leaf_paths(problem.model), jax.tree.leaves(problem.model), strict=True
        )
    )
    return replace(problem, model=jax.tree.unflatten(jax.tree.structure(problem.model), leaves))


def left_out(model: Any) -> set[str]:
    """The paths of the values that the user has left out."""
    leaves = zip(leaf_paths(model), jax.tree.leaves(model), roles(model), strict=True)
    return {path for path, leaf, role in leaves if is_left_out(leaf, role)}


def with_column_lengthscales(model: Any, paths: set[str], columns: int) -> Any:
    """The model with one lengthscale for each column that is read, at those of these paths."""
    leaves, structure = jax.tree.flatten(model)
    names = leaf_paths(model)

    def visit(node: Any, columns: int) -> None:
        if isinstance(node, Radial) and names[i := node.lengthscale] in paths and columns > 1:
            leaves[i] = jnp.broadcast_to(leaves[i], columns)
        elif isinstance(node, Columns):
            visit(node.kernel, len(node.indices))
        elif isinstance(node, Grouped):
            visit(node.kernel, columns - 1)
        elif isinstance(node, Model | Sum | Product | Scaled | Power | Exponentiated):
            # Any other wrapper changes what the columns mean.
            for child in jax.tree.leaves(
                node, is_leaf=lambda c: c is not node and isinstance(c, Module)
            ):
                visit(child, columns)

    visit(jax.tree.unflatten(structure, range(len(leaves))), columns)
    return jax.tree.unflatten(structure, leaves)
