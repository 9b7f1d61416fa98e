"""A fixed number of steps of any optax optimizer, keeping the best finite iterate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxkern.fitting.problem import Problem
from jaxkern.fitting.starts import Coordinates
from jaxkern.host import select
from jaxkern.numerics.optimise.lbfgs import Path


class State(NamedTuple):
    """The current iterate, and in `best` the lowest so far, whose `x` is a pytree like it."""

    raw: Any
    memory: Any
    best: Path
    gradient: Any  # at the best iterate
    done: Array


def begin(problem: Problem, optimizer: Any, steps: int) -> State:
    """The state before any evaluation. Call `advance` until it is `done`."""
    raw, no = problem.raw(problem.model), jnp.asarray(False)
    losses = jnp.full(steps, jnp.inf, problem.y.dtype)
    best = Path(raw, losses[0], losses, jnp.zeros((), jnp.int32), no)
    return State(raw, optimizer.init(raw), best, jax.tree.map(jnp.zeros_like, raw), no)


def advance(problem: Problem, optimizer: Any, state: State) -> State:
    """Take one step. One more call than there are steps evaluates the last iterate."""

    def loss(raw: Any) -> Array:
        return problem.loss(raw)[0]

    value, gradient = jax.value_and_grad(loss)(state.raw)
    updates, memory = optax.with_extra_args_support(optimizer).update(
        gradient, state.memory, state.raw, value=value, grad=gradient, value_fn=loss
    )
    best, done = state.best, state.best.steps == len(state.best.losses)
    x, lowest, at_best = select(
        jnp.isfinite(value) & (value < best.value),
        (state.raw, value, gradient),
        (best.x, best.value, state.gradient),
    )

    # Converged: the score is within a tenth of its sampling error, which grows as √n.
    coordinates = Coordinates(problem)
    score = jax.vjp(coordinates.raw, coordinates.vector(x))[1](at_best)[0]
    unit = jnp.minimum(1, jnp.abs(lowest) + jnp.abs(best.losses[0]))
    small = jnp.max(jnp.abs(score), initial=0) <= 0.1 * unit * problem.y.size**0.5
    losses = best.losses.at[best.steps].set(value, mode="drop")
    best = Path(x, lowest, losses, best.steps + ~done, small & jnp.isfinite(value))
    return State(optax.apply_updates(state.raw, updates), memory, best, at_best, done)
