"""optax's L-BFGS on a flat vector, from several starts, on the host or under a trace.

`advance` holds the only call of the loss, so under a trace too the loss compiles once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxkern.host import (
    FALSE,
    TRUE,
    branch,
    int32,
    namespace,
    repeat_for,
    repeat_while,
    select,
    to_host,
)
from jaxkern.numerics.optimise.line_search import MAX_TRIALS, Line, Trial
from jaxkern.numerics.programs import program

Loss = Callable[[Array], tuple[Array, Array, Array]]
"""A vector's loss, the standard error of that value (zero unless an estimate), and its gradient."""

_DIRECTION = optax.scale_by_lbfgs(memory_size=30)
_MAX_WALLS = 30  # trials that are not finite
_MAX_IDLE = 30  # evaluations in a row that find nothing lower


class Path(NamedTuple):
    """The iterates from one start. `losses` repeats its last value after `steps` entries."""

    x: Any
    value: Array
    losses: Array
    steps: Array
    converged: Array

    @classmethod
    def at(cls, x: Any, max_steps: int, dtype: Any) -> Self:
        """A path with no step yet."""
        losses: Any = np.full(max_steps, np.inf, dtype)
        return cls(x, losses[0], losses, int32(0), FALSE)

    def to(self, x: Any, value: Array) -> Self:
        """The path with one more step."""
        ahead = np.arange(len(self.losses)) >= self.steps
        losses = namespace(value).where(ahead, value, self.losses)
        return self._replace(x=x, value=value, losses=losses, steps=self.steps + 1)

    @property
    def unit(self) -> Array:
        """A log likelihood is judged in nats, and a loss that is smaller throughout by its size."""
        return namespace(self.value).minimum(1, abs(self.value) + abs(self.losses[0]))


class Limits(NamedTuple):
    """How a search may move.

    Attributes:
        reach: How far each coordinate may go in one step.
        retreat: What to add, again and again, to a start at which the loss is not finite.
    """

    reach: Float[Array, " k"]
    retreat: Float[Array, " k"]


class Search(NamedTuple):
    """The state of the search from one start."""

    path: Path
    line: Line
    memory: Any  # optax's
    steepest: Array  # whether the line follows the gradient
    calm: Array  # how many directions in a row have promised no gain worth having
    lowest: Array
    idle: Array
    walls: Array
    done: Array


@program
def _scale(x: Array, gradient: Array, memory: Any) -> tuple[Array, Any]:
    return _DIRECTION.update(gradient, memory, x)


def widened(x: Array) -> Array:
    """Zeros change no direction, and let all small problems share compiled programs."""
    zeros = np.zeros((*x.shape[:-1], -x.shape[-1] % 16 if x.size else 16), x.dtype)
    return namespace(x).concatenate([x, zeros], axis=-1)


@functools.lru_cache(maxsize=32)
def _no_memory(size: int, dtype: Any) -> Any:
    shapes = jax.eval_shape(_DIRECTION.init, jax.ShapeDtypeStruct((size,), dtype))
    return jax.tree.map(
        lambda s: np.zeros(s.shape, s.dtype if s.dtype.kind == "i" else dtype), shapes
    )


def begin(x: Array, max_steps: int, limits: Limits) -> Search:
    """The search from x, before any evaluation."""
    path, still = Path.at(x, max_steps, x.dtype), namespace(x).zeros_like(x)
    line = Line.along(Trial(x, path.value, still), still, limits.reach)
    memory, count = _no_memory(len(widened(x)), x.dtype), int32(0)
    return Search(path, line, memory, TRUE, count, path.value, count, count, FALSE)


def _turn(search: Search, origin: Trial, forget: Array, limits: Limits) -> Search:
    """Begin a line search at `origin`: along the gradient, if told to `forget` the curvature."""
    x, gradient = widened(origin.x), widened(origin.gradient)
    memory = select(forget, _no_memory(len(x), x.dtype), search.memory)
    scaled, memory = _scale(x, gradient, memory)
    norm = (gradient @ gradient) ** 0.5
    step = select(forget, gradient / select(norm == 0, 1, norm), to_host(scaled))
    line = Line.along(origin, -step[: len(origin.x)], limits.reach)
    return search._replace(line=line, memory=memory, steepest=forget)


def _has_settled(search: Search, negligible: Array) -> tuple[Array, Array]:
    """Whether the gradient, or the gain that it promises, is too small to matter; and the calm."""
    steepest, unit = abs(search.line.origin.gradient).max(initial=0), search.path.unit
    calm = (search.calm + 1) * (-search.line.slope <= negligible)
    settled = (calm >= 3) & (steepest**2 <= 100 * unit * negligible) | (calm >= 10)
    return (steepest <= 1e-5 * unit) | settled, calm


def advance(loss: Loss, limits: Limits, search: Search) -> Search:
    """Evaluate the loss once. Then move there and turn, or try again, or give the line up."""
    path, line, x = search.path, search.line, search.line.point
    value, error, gradient = loss(x)
    trial, first = Trial(x, value, gradient), path.steps == 0
    known = branch(first, lambda: path.to(x, value), lambda: path)
    eps, error = np.finfo(x.dtype).eps, select(~trial.finite, 0, error)
    negligible = 1e-6 * known.unit + 10 * eps * abs(known.value) + 1e-3 * error
    accepted, narrowed = line.judge(trial, eps**0.5 * (abs(known.value) + known.unit) + error)
    exhausted = narrowed.trials >= MAX_TRIALS
    failed = ~accepted & ~first & (exhausted | (-line.slope * narrowed.length < 1e-4 * negligible))
    counted = _count(search, trial, negligible)
    # Rounding hides a gain as small as this line promised, so there is nothing more to find.
    at_rounding = trial.finite & (-line.slope <= 1e-3 * known.unit + 10 * negligible)

    def turn() -> Search:
        moved = counted._replace(path=select(accepted, path.to(x, value), path))
        concave = (gradient * line.direction).sum() <= line.slope
        turned = _turn(
            moved, select(accepted, trial, line.origin), first | failed | concave, limits
        )
        settled, calm = _has_settled(turned, negligible)
        converged = settled | (failed | counted.done) & at_rounding
        # A line search that fails is tried once more, along the gradient.
        over = converged | failed & search.steepest | (turned.path.steps >= len(path.losses))
        ended = turned.path._replace(converged=converged)
        return turned._replace(path=ended, calm=calm, done=counted.done | over)

    def retry() -> Search:
        # While nothing is finite yet, the origin itself backs away from the wall.
        origin = line.origin._replace(x=line.origin.x + first * limits.retreat)
        lost = first & (exhausted | (limits.retreat == 0).all())
        return counted._replace(
            path=path._replace(converged=counted.done & at_rounding & ~first),
            line=narrowed._replace(origin=origin),
            done=counted.done | lost,
        )

    return branch(accepted | failed, turn, retry)


def _count(search: Search, trial: Trial, negligible: Array) -> Search:
    """End a search that creeps along the edge of the finite region, or wanders in rounding."""
    gained = trial.finite & (trial.value < search.lowest - negligible)
    idle, walls = (search.idle + 1) * ~gained, search.walls + ~trial.finite
    done = (idle >= _MAX_IDLE) | (walls >= _MAX_WALLS)
    lowest = select(gained, trial.value, search.lowest)
    return search._replace(lowest=lowest, idle=idle, walls=walls, done=done)


def is_hopeless(path: Path, best: Path) -> Array:
    """Whether ten times its recent gain would not take a path clearly past a converged one."""
    xp = namespace(path.value)
    recent = abs(path.losses[xp.maximum(path.steps - 9, 0)] - path.value)
    behind = path.value - 10 * recent > best.value - 1e-4 * path.unit
    return best.converged & (path.steps > 9) & behind


def better(path: Path, best: Path) -> Path:
    """The lower path. Of two that are level, one that has converged, and then the earlier."""
    margin = 1e-4 * path.unit
    wins = path.value < best.value + select(path.converged & ~best.converged, margin, -margin)
    return select(wins, path, best)


def minimise(
    loss: Loss,
    starts: Float[Array, "s k"],
    max_steps: int,
    limits: Limits,
    watch: Callable[[Array], None] | None = None,
) -> Path:
    """The best path from any of the starts, which are in NumPy for a search on the host.

    Args:
        loss: What to minimise. It may be NaN or infinite in places.
        starts: One in each row. Repeats are passed over.
        max_steps: The limit for each start.
        limits: How the search may move.
        watch: On the host, it is given the lowest loss so far after each evaluation.
    """
    alike = (abs(starts[:, None] - starts) <= 1e-5).all(axis=2)
    is_new = ~(alike & np.tri(len(starts), k=-1, dtype=bool)).any(axis=1)

    def from_next_start(state: tuple[Array, Path]) -> tuple[Array, Path]:
        i, best = state

        def step(search: Search) -> Search:
            search = advance(loss, limits, search)
            if watch is not None:
                watch(min(search.path.value, best.value))
            return search._replace(done=search.done | is_hopeless(search.path, best))

        first = begin(starts[i], max_steps, limits)._replace(done=~is_new[i])
        return i + 1, better(repeat_while(lambda search: ~search.done, step, first).path, best)

    first: Any = int32(0), Path.at(starts[0], max_steps, starts.dtype)
    return repeat_for(len(starts), from_next_start, first)[1]
