"""A fixed number of steps of any optax optimizer, keeping the best finite iterate."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxkern.core.arrays import namespace, to_device, to_host
from jaxkern.core.inputs import float_dtype
from jaxkern.fitting.objective import Coordinates, Problem
from jaxkern.fitting.starts import suggested
from jaxkern.inference.base import TOO_LARGE
from jaxkern.optimise.lbfgs import Path
from jaxkern.runtime.loops import repeat_for, select, watching
from jaxkern.runtime.programs import driver, program
from jaxkern.runtime.traces import Traced, abstract_in, trace


class Optimizer(NamedTuple):
    """What an optax optimizer computes now, its schedules included."""

    init: Traced
    update: Traced


def in_dtype(raw: Any, dtype: Any) -> Any:
    """The leaves in this dtype."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype), raw)


def _loss(problem: Problem, raw: Any) -> Array:
    return problem.loss(in_dtype(raw, problem.dtype))[0].astype(float_dtype())


def _no_line_search(*_: Any) -> Array:
    raise ValueError(
        "optimizer searches along the loss, but with batch_size each step sees another. Use one "
        "that needs only gradients, such as optax.adam(0.03)."
    )


def traced_optimizer(optimizer: Any, problem: Problem, *, whole: bool = True) -> Optimizer:
    """The optimizer for this problem. It works in JAX's default precision, like its own state.

    Unless it sees the `whole` loss, it has no function to search along, and takes None for one.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ValueError(f"optimizer is {optimizer!r}, but must be optax's, as optax.adam(0.1) is.")
    optimizer = optax.with_extra_args_support(optimizer)

    def update(problem: Problem, raw: Any, memory: Any, value: Array, gradient: Any) -> Any:
        loss = functools.partial(_loss, problem) if whole else _no_line_search
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        changes, memory = optimizer.update(gradient, memory, raw, **extra)
        return optax.apply_updates(raw, changes), memory

    raw = abstract_in(problem.trained(problem.model), float_dtype())
    init, value = (
        trace(optimizer.init, raw, origin=optimizer),
        jax.ShapeDtypeStruct((), float_dtype()),
    )
    arguments = problem.padded() if whole else None, raw, init.shapes, value, raw
    return Optimizer(init, trace(update, *arguments, origin=optimizer))


def like(tree: Any, shapes: Any) -> Any:
    """The leaves in the dtypes of these."""
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, other.dtype), tree, shapes)


@program
def begin(init: Traced, raw: Any) -> Any:
    """The first memory of an optimizer."""
    return like(init(raw), init.shapes)


@program(mend=TOO_LARGE)
def _step(problem: Problem, update: Traced, raw: Any, memory: Any) -> tuple[Array, Any, Any]:
    """The loss and its gradient at `raw`, and the next iterate and memory."""
    value, gradient = jax.value_and_grad(_loss, 1)(problem, raw)
    following = like(update(problem, raw, memory, value, gradient), (raw, memory))
    return value.astype(problem.dtype), gradient, following


@program
def _score(coordinates: Coordinates, gradient: Any) -> Array:
    """The largest entry of a gradient, in coordinates that take the data's units out."""
    pull_back = jax.vjp(coordinates.raw, jnp.zeros_like(coordinates.units))[1]
    return jnp.max(jnp.abs(pull_back(like(gradient, coordinates.template))[0]), initial=0)


class _State(NamedTuple):
    iterate: tuple[Any, Any]  # the unconstrained leaves, and the optimizer's memory
    path: Path  # of every iterate
    best: tuple[Any, Array, Any]  # the lowest iterate, its loss and its gradient


@driver(mend=TOO_LARGE)
def descend(problem: Problem, optimizer: Optimizer, *, steps: int, progress: bool | None) -> Path:
    """The losses of all steps, and the lowest iterate's trained leaves in natural units."""
    coordinates, padded = Coordinates.of(to_host(problem)), to_device(problem.padded())
    raw = in_dtype(problem.raw(to_host(problem).model), float_dtype())
    xp, path = namespace(coordinates.units), Path.at(None, steps + 1, problem.dtype)

    with watching("fit", steps + 1, progress, problem) as watch:

        def advance(state: _State) -> _State:
            value, gradient, following = _step(padded, optimizer.update, *state.iterate)
            value = to_host(value)
            lower = xp.isfinite(value) & (value < state.best[1])
            best = select(lower, (state.iterate[0], value, gradient), state.best)
            if watch is not None:
                watch(best[1])
            return _State(following, state.path.to(None, value), best)

        # One more evaluation than there are steps judges the last iterate.
        first = _State((raw, begin(optimizer.init, raw)), path, (raw, path.value, raw))
        # Under `grad`, each step's matrices are computed again rather than kept.
        step = jax.checkpoint(advance) if xp is jnp else advance
        _, path, (raw, lowest, gradient) = repeat_for(steps + 1, step, first)

    # Converged: the score is within a tenth of its sampling error, which grows as √n.
    enough = 0.1 * path._replace(value=lowest).unit * problem.data.y.size**0.5
    converged = (to_host(_score(coordinates, gradient)) <= enough) & xp.isfinite(path.value)
    # A plateau has no gradient either, but lies above where the data would have started.
    rival = in_dtype(suggested(problem), float_dtype()), first.iterate[1]
    converged &= ~(to_host(_step(padded, optimizer.update, *rival)[0]) < lowest - path.unit)
    found = to_host(problem).natural(in_dtype(to_host(raw), problem.dtype))
    return Path(found, lowest, path.losses[:-1], path.steps - 1, converged)
