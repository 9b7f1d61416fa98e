"""optax's L-BFGS on a flat vector, from several starts, one evaluation at a time.

`advance` holds the only call of the loss, so the loss compiles once, whatever the number of
starts and line-search trials. The line search enforces the weak Wolfe conditions. Where values
are too inexact to compare, it goes by the slope alone, as Hager and Zhang (2005) do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxkern.host import select

Loss = Callable[[Array], tuple[Array, Array]]
"""A vector's loss, and the standard error of that value (zero unless it is an estimate)."""

_DIRECTION = optax.scale_by_lbfgs(memory_size=30)
_MAX_TRIALS = 15
_MAX_WALLS = 30


class Path(NamedTuple):
    """The iterates from one start. `losses` repeats its last value after `steps` entries."""

    x: Array
    value: Array
    losses: Array
    steps: Array
    converged: Array


class _Search(NamedTuple):
    path: Path
    gradient: Array
    memory: Any
    direction: Array
    length: Array  # of the next trial along `direction`; it lies between `low` and `high`
    low: Array
    high: Array
    trials: Array
    calm: Array  # how many directions in a row have promised no gain worth having
    walls: Array  # how many trials have not been finite
    done: Array


class State(NamedTuple):
    """The search from start number `start`, and the best path of those before it."""

    starts: Float[Array, "s k"]
    start: Array
    search: _Search
    best: Path
    done: Array


def _begin(x: Array, max_steps: int) -> _Search:
    zero, count, no = jnp.zeros((), x.dtype), jnp.zeros((), jnp.int32), jnp.asarray(False)
    path = Path(x, zero + jnp.inf, jnp.full(max_steps, jnp.inf, x.dtype), count, no)
    memory = _DIRECTION.init(x)
    memory = memory._replace(weights_memory=memory.weights_memory.astype(x.dtype))
    return _Search(path, 0 * x, memory, 0 * x, zero, zero, zero + jnp.inf, count, count, count, no)


def begin(starts: Float[Array, "s k"], max_steps: int) -> State:
    """The state before any evaluation. Call `advance` until it is `done`."""
    search = _begin(starts[0], max_steps)
    return State(starts, search.trials, search, search.path, search.done)


def _longest(direction: Array, reach: Array) -> Array:
    return jnp.min(reach / jnp.abs(direction), initial=jnp.inf)


def _turn(search: _Search, forget: Array, reach: Array) -> _Search:
    """Begin a line search from the current iterate: along the gradient, if told to `forget`."""
    x, gradient = search.path.x, search.gradient
    fresh = _begin(x, 1)
    memory = select(forget, fresh.memory, search.memory)
    step, memory = _DIRECTION.update(gradient, memory, x)
    norm = jnp.linalg.norm(gradient)
    direction = -jnp.where(forget, gradient / jnp.where(norm > 0, norm, 1), step)
    length = jnp.minimum(1, _longest(direction, reach))
    return fresh._replace(
        path=search.path,
        gradient=gradient,
        memory=memory,
        direction=direction,
        length=length,
        calm=search.calm,
    )


def _iterate(loss: Loss, search: _Search, reach: Array, retreat: Array) -> _Search:
    path, length = search.path, search.length
    x = path.x + length * search.direction
    (value, error), gradient = jax.value_and_grad(loss, has_aux=True)(x)
    finite = jnp.isfinite(value) & jnp.all(jnp.isfinite(gradient))
    first = path.steps == 0

    # A log likelihood is judged in nats, and a loss that is smaller throughout by its own size.
    size = jnp.abs(jnp.where(first, value, path.value))
    unit = jnp.minimum(1, size + jnp.abs(jnp.where(first, 0, path.losses[0])))
    eps, error = jnp.finfo(x.dtype).eps, jnp.where(finite, error, 0)
    negligible = 1e-6 * unit + 10 * eps * size + 1e-3 * error
    blur = jnp.sqrt(eps) * (size + unit) + error

    slope0, slope = (jnp.sum(g * search.direction) for g in (search.gradient, gradient))
    lower = value <= path.value + 1e-4 * length * slope0
    lower = finite & (lower | (value <= path.value + blur) & (slope <= -0.8 * slope0))
    longest = _longest(search.direction, reach)
    last_trial = search.trials + 1 >= _MAX_TRIALS
    accept = lower & ((slope >= 0.9 * slope0) | (length >= longest) | last_trial)

    # A rejected trial narrows the bracket: to the parabola's minimum, if it was the first.
    low, high = jnp.where(lower, length, search.low), jnp.where(lower, search.high, length)
    parabola = 0.5 * slope0 * length / (slope0 * length + path.value - value)
    share = jnp.where(finite, jnp.clip(jnp.nan_to_num(parabola), 0.1, 0.5), 0.25)
    inside = low + jnp.where(low > 0, 0.5, share) * (high - low)
    retry = search._replace(
        length=jnp.where(jnp.isinf(high), jnp.minimum(4 * length, longest), inside),
        low=low,
        high=high,
        trials=search.trials + 1,
        # Nothing is finite yet: try further from the wall.
        path=path._replace(x=path.x + jnp.where(first, retreat, 0)),
        done=first & (last_trial | jnp.all(retreat == 0)),
    )

    # A line search that fails is tried once more, along the gradient.
    failed = ~accept & ~first & (last_trial | (-slope0 * retry.length < 1e-4 * negligible))
    losses = jnp.where(jnp.arange(len(path.losses)) >= path.steps, value, path.losses)
    moved = search._replace(
        path=Path(x, value, losses, path.steps + 1, path.converged), gradient=gradient
    )
    turned = _turn(select(accept, moved, search), first | failed | (slope <= slope0), reach)

    steepest = jnp.max(jnp.abs(turned.gradient), initial=0)
    promise = -jnp.sum(turned.gradient * turned.direction)
    calm = jnp.where(promise <= negligible, search.calm + 1, 0)
    settled = (calm >= 3) & (steepest**2 <= 100 * unit * negligible) | (calm >= 10)
    at_rounding = failed & finite & (-slope0 <= 1e-3 * unit + 10 * negligible)
    converged = (steepest <= 1e-5 * unit) | settled | at_rounding
    stuck = failed & (search.memory.count <= 1)
    turned = turned._replace(
        path=turned.path._replace(converged=converged),
        calm=calm,
        done=converged | stuck | (turned.path.steps >= len(losses)),
    )
    following, walls = select(accept | failed, turned, retry), search.walls + ~finite
    # A path that keeps meeting the edge of the finite region would creep along it for ever.
    return following._replace(walls=walls, done=following.done | (walls >= _MAX_WALLS))


def advance(loss: Loss, state: State, reach: Array, retreat: Array) -> State:
    """Evaluate the loss and its gradient once.

    Args:
        loss: What to minimise. It may be NaN or infinite in places.
        state: From `begin`, or the previous call.
        reach: How far each coordinate may move in one step.
        retreat: What to add, again and again, to a start at which the loss is not finite.
    """
    search, best = _iterate(loss, state.search, reach, retreat), state.best
    path, starts = search.path, state.starts

    # A start is dropped when ten times its recent gain would not take it clearly past the best.
    margin = 1e-4 * jnp.minimum(1, jnp.abs(path.value) + jnp.abs(path.losses[0]))
    recent = path.losses[jnp.maximum(path.steps - 9, 0)] - path.value
    hopeless = (path.steps > 9) & (path.value - 10 * jnp.abs(recent) > best.value - margin)
    finished = search.done | hopeless & best.converged
    wins = path.value < best.value + jnp.where(path.converged & ~best.converged, margin, -margin)
    best = select(finished & wins, path, best)

    # A model with nothing to take from the data repeats its first start.
    fresh = (jnp.arange(len(starts)) > state.start) & jnp.any(starts != starts[0], axis=1)
    following = jnp.argmax(fresh).astype(jnp.int32)
    search = select(finished, _begin(starts[following], len(path.losses)), search)
    start = jnp.where(finished, following, state.start)
    return State(starts, start, search, best, finished & ~jnp.any(fresh))
