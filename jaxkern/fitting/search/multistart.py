"""The default fit: L-BFGS from several starts."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxkern.errors import is_traced
from jaxkern.fitting.coordinates import Coordinates
from jaxkern.fitting.problem import Problem
from jaxkern.fitting.search.derivatives import with_derivatives
from jaxkern.fitting.search.resuming import resuming
from jaxkern.fitting.search.sketches import from_sketch
from jaxkern.fitting.search.starts import starting_points
from jaxkern.gp.inference.base import TOO_LARGE
from jaxkern.gp.verbs import evidence
from jaxkern.host import namespace, on_host, to_device, to_host
from jaxkern.kernels.encoded.functionals import points_of, slots_of
from jaxkern.numerics.execution.programs import driver, for_loop, program
from jaxkern.numerics.optimise import lbfgs
from jaxkern.numerics.optimise.implicit import constant
from jaxkern.parameters import cast, modules_in, replace
from jaxkern.progress import watching
from jaxkern.usercode.pinning import replaying, unpinned


@program(mend=TOO_LARGE)
def loss_and_gradient(
    problem: Problem, coordinates: Coordinates, x: Array
) -> tuple[Array, Array, Array]:
    """The loss at these coordinates, its standard error and its gradient."""
    with_gradient = jax.value_and_grad(lambda x: problem.loss(coordinates.raw(x)), has_aux=True)
    (value, error), gradient = with_gradient(x)
    return value, error, gradient


def _loss(problem: Problem, coordinates: Coordinates) -> lbfgs.Loss:
    return resuming(problem, coordinates) or for_loop(loss_and_gradient, problem, coordinates)


def _sketch(problem: Problem) -> lbfgs.Loss | None:
    """The loss of a model's cheap likeness, if it has one, for a loop on the host."""
    if problem.objective is not None or not on_host(problem):
        return None
    if (found := problem.model._sketched(problem.data)) is None:
        return None
    model, data = found
    coordinates = Coordinates.of(to_host(replace(problem, model=model)))
    loss = _loss(replace(problem, model=model, data=data), coordinates)
    weight = len(problem.data.y) / len(data.y)
    return lambda x: tuple(weight * part for part in loss(x))  # type: ignore[return-value]


def _is_rounding(loss: lbfgs.Loss, path: lbfgs.Path, n: int) -> Array:
    """Whether the path's end is a dip of rounding: a few bits away, the loss is clearly another."""
    xp, x = namespace(path.x), path.x
    near = x + np.finfo(x.dtype).eps * (1 + abs(x)) * np.array([[4], [-4], [12]], x.dtype)
    values, errors = (
        jax.lax.map(loss, near)[:2] if xp is jnp else np.array([loss(p)[:2] for p in near]).T
    )
    allowed = 0.03 * n**0.5 * path.unit + 1e-4 * abs(path.value) + errors
    return ~(abs(values - path.value) <= allowed).all()


def _inside(problem: Problem, coordinates: Coordinates, x: Array, retreat: Array) -> Array:
    """x, or the nearest point at which `log_marginal_likelihood` itself is finite.

    A search that fails may end at the edge of the finite region, where the last bits decide, and
    that program's need not be this one's.
    """
    for step in [0, *np.logspace(-6, -1, 11, dtype=x.dtype)]:
        moved = x + step * retreat
        trained = problem.natural(coordinates.raw(moved))
        model = replaying(to_device(eqx.combine(trained, problem.model)), problem.traces)
        if np.isfinite(evidence(model, problem.padded().data).value):
            return moved
    return x


def _lowest_frequencies(problem: Problem, trained: Any) -> Any:
    """The trained leaves, with the lowest of any frequencies that fit the data alike."""
    if not any(module._has_second_guess for module in modules_in(trained)):
        return trained
    # An objective, a prior, bounds or a method's own points may tell the aliases apart.
    method = getattr(problem.model, "inference", None)
    if (
        problem.objective
        or problem.log_prior
        or problem.boxes
        or jax.tree.leaves(method)
        or slots_of(problem.data.X)
    ):
        return trained
    model = eqx.combine(trained, cast(problem.model, problem.dtype))
    kernel = replaying(model.kernel, problem.traces)._without_aliases(points_of(problem.data.X))
    return problem.trained(replace(model, kernel=unpinned(kernel)))


@driver(mend=TOO_LARGE)
def from_starts(
    problem: Problem,
    key: PRNGKeyArray | None,
    *,
    steps: int,
    progress: bool | None,
) -> lbfgs.Path:
    """The best path from any start. It ends at the trained leaves, in natural units."""
    # The loss reads the data where they are. Only the starts and the result are the host's.
    padded, problem = constant(problem).padded(), to_host(problem)
    held = constant(problem)
    coordinates = Coordinates.of(held)
    limits = lbfgs.Limits(
        coordinates.each(lambda _, role: 3 if role.positive else np.inf),
        # Shorter lengthscales take a Gram matrix away from being singular.
        coordinates.each(lambda _, role: -1 if role.positive and role.units == "x" else 0),
    )
    starts = starting_points(held, coordinates, key)
    loss, sketch = _loss(padded, coordinates), _sketch(padded)
    search = lbfgs.minimise if sketch is None else functools.partial(from_sketch, sketch)
    with watching("fit", None, progress, starts) as watch:
        path = search(loss, starts, steps, limits, watch)
    if problem.dtype == np.float32:
        path = path._replace(
            converged=path.converged & ~_is_rounding(loss, path, problem.data.y.size)
        )
    path = with_derivatives(path, problem, coordinates)
    x = path.x
    if not is_traced(x) and problem.objective is None and not path.converged and path.steps:
        x = _inside(problem, coordinates, x, limits.retreat)
    return path._replace(x=_lowest_frequencies(problem, problem.natural(coordinates.raw(x))))
