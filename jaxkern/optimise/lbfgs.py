"""optax's L-BFGS on a flat vector, from several starts, on the host or under a trace.

`advance` holds the only call of the loss, so under a trace too the loss compiles once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.optimise.line_search import MAX_TRIALS, Line, Trial
from jaxkern.runtime.loops import FALSE, TRUE, branch, int32, repeat_for, repeat_while, select
from jaxkern.runtime.programs import for_loop, program
from jaxkern.runtime.tiles import on_cpu, take

Loss = Callable[[Array], tuple[Array, Array, Array]]
"""A vector's loss, the standard error of that value (zero unless an estimate), and its gradient."""

_DIRECTION = optax.scale_by_lbfgs(memory_size=30)
_PROMISING = 3  # how far above the best loss a probe may begin
_SAME = 0.05  # in each coordinate: the distance within which there is only one optimum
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
        enough: A gain that is not worth having, for a loss that is itself approximate.
        is_whitened: Whether the Hessian is near the identity, so that the gradient is a fair step.
    """

    reach: Float[Array, " k"]
    retreat: Float[Array, " k"]
    enough: Any = np.float32(0)
    is_whitened: Any = FALSE


class Search(NamedTuple):
    """The state of the search from one start."""

    path: Path
    line: Line
    memory: Any  # optax's
    steepest: Array  # whether the line follows the gradient
    level_lines: Array  # how many directions in a row have promised no gain worth having
    lowest: Array
    idle: Array  # evaluations since the last that found something lower
    walls: Array  # trials that were not finite
    done: Array


@program
def _scale(x: Array, gradient: Array, memory: Any) -> tuple[Array, Any]:
    return _DIRECTION.update(gradient, memory, x)


def _widened(x: Array) -> Array:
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
    memory, count = _no_memory(len(_widened(x)), x.dtype), int32(0)
    return Search(path, line, memory, TRUE, count, path.value, count, count, FALSE)


def _turn(search: Search, origin: Trial, forget: Array, limits: Limits) -> Search:
    """Begin a line search at `origin`: along the gradient, if told to `forget` the curvature."""
    x, gradient = _widened(origin.x), _widened(origin.gradient)
    memory = select(forget, _no_memory(len(x), x.dtype), search.memory)
    scaled, memory = _scale(x, gradient, memory)
    norm = (gradient @ gradient) ** 0.5
    step = select(
        forget, gradient / select(limits.is_whitened | (norm == 0), 1, norm), to_host(scaled)
    )
    line = Line.along(origin, -step[: len(origin.x)], limits.reach)
    return search._replace(line=line, memory=memory, steepest=forget)


class _Resolution(NamedTuple):
    """How finely losses can be told apart."""

    negligible: Array  # a gain that is not worth having
    hidden: Array  # a gain that rounding may hide from a line search
    roundoff: Array  # a difference of values that says nothing


def _resolution(path: Path, trial: Trial, error: Array, enough: Array) -> _Resolution:
    path = branch(path.steps == 0, lambda: path.to(trial.x, trial.value), lambda: path)
    eps, error = np.finfo(trial.x.dtype).eps, select(~trial.finite, 0, error)
    unit, size = path.unit, abs(path.value)
    negligible = 1e-6 * unit + 10 * eps * size + 1e-3 * error + enough
    # An ill-conditioned Gram matrix costs the value more digits than it costs the gradient.
    roundoff = 5e-4 * unit + eps**0.5 * size + error
    return _Resolution(negligible, 1e-3 * unit + 10 * negligible, roundoff)


def _count(search: Search, trial: Trial, resolution: _Resolution) -> Search:
    """End a search that creeps along the edge of the finite region, or wanders in rounding."""
    gained = trial.finite & (trial.value < search.lowest - resolution.negligible)
    idle, walls = (search.idle + 1) * ~gained, search.walls + ~trial.finite
    done = (idle >= _MAX_IDLE) | (walls >= _MAX_WALLS)
    lowest = select(gained, trial.value, search.lowest)
    return search._replace(lowest=lowest, idle=idle, walls=walls, done=done)


def _is_spent(line: Line, resolution: _Resolution) -> Array:
    """Whether a line search is out of trials, or down to steps that could gain nothing."""
    return (line.trials >= MAX_TRIALS) | (-line.slope * line.length < 1e-4 * resolution.negligible)


def _next_line(search: Search, trial: Trial, accepted: Array, limits: Limits) -> Search:
    """Move to an accepted trial, and turn. A line that has failed is retried along the gradient."""
    path, line = search.path, search.line
    concave = (trial.gradient * line.direction).sum() <= line.slope
    forget = (path.steps == 0) | ~accepted | concave
    path, origin = select(accepted, (path.to(trial.x, trial.value), trial), (path, line.origin))
    stuck = ~accepted & search.steepest | (path.steps >= len(path.losses))
    return _turn(search._replace(path=path, done=search.done | stuck), origin, forget, limits)


def _same_line(search: Search, limits: Limits) -> Search:
    """Try again. While nothing is finite yet, the origin itself backs away from the wall."""
    line, first = search.line, search.path.steps == 0
    origin = line.origin._replace(x=line.origin.x + first * limits.retreat)
    lost = first & ((line.trials >= MAX_TRIALS) | (limits.retreat == 0).all())
    return search._replace(line=line._replace(origin=origin), done=search.done | lost)


def _ended_if(converged: Array, search: Search) -> Search:
    path = search.path._replace(converged=search.path.converged | converged)
    return search._replace(path=path, done=search.done | converged)


def _settled(search: Search, resolution: _Resolution, enough: Array) -> Search:
    """End a search whose gradient, or the gain that it promises, is too small to matter."""
    steepest, unit = abs(search.line.origin.gradient).max(initial=0), search.path.unit
    level = (search.level_lines + 1) * (-search.line.slope <= resolution.negligible)
    is_flat = (level >= 3) & (steepest**2 <= 100 * unit * resolution.negligible) | (level >= 10)
    is_flat |= (level >= 1) & (steepest**2 < enough)
    return _ended_if((steepest <= 1e-5 * unit) | is_flat, search._replace(level_lines=level))


def advance(loss: Loss, limits: Limits, search: Search) -> Search:
    """Evaluate the loss once. Then move there and turn, or try again, or give the line up."""
    x, begun = search.line.point, search.path.steps > 0
    value, error, gradient = loss(x)
    trial = Trial(x, value, gradient)
    resolution = _resolution(search.path, trial, error, limits.enough)

    accepted, line = search.line.judge(trial, resolution.roundoff)
    failed = begun & ~accepted & _is_spent(line, resolution)
    search = _count(search._replace(line=line), trial, resolution)
    # To find nothing lower is to have converged, if rounding hides all that the line promised.
    at_rounding = begun & (failed | search.done) & trial.finite & (-line.slope <= resolution.hidden)

    search = branch(
        accepted | failed,
        lambda: _settled(_next_line(search, trial, accepted, limits), resolution, limits.enough),
        lambda: _same_line(search, limits),
    )
    return _ended_if(at_rounding, search)


def is_hopeless(path: Path, best: Path) -> Array:
    """Whether ten times its recent gain would not take a path clearly past a converged one."""
    xp = namespace(path.value)
    recent = abs(path.losses[xp.maximum(path.steps - 9, 0)] - path.value)
    behind = path.value - 10 * recent > best.value - 1e-4 * path.unit
    return best.converged & (path.steps > 9) & behind


def _is_joining(path: Path, best: Path) -> Array:
    """Whether a path is coming down to the end of a converged one."""
    is_near = (path.steps > 0) & (abs(path.x - best.x) < _SAME).all()
    return best.converged & is_near & (path.value >= best.value)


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
    *,
    probes: int = 0,
    again: Callable[[Array], Array] | None = None,
) -> Path:
    """The best path from any of the starts, which are in NumPy for a search on the host.

    Args:
        loss: What to minimise. It may be NaN or infinite in places.
        starts: One in each row. Repeats are passed over.
        max_steps: The limit for each start.
        limits: How the search may move.
        watch: On the host, it is given the lowest loss so far after each evaluation.
        probes: How many of the last starts are given up at once, unless they begin near the best.
        again: Makes one more start from the best point that the others have found.
    """
    alike = (abs(starts[:, None] - starts) <= 1e-5).all(axis=2)
    is_new = ~(alike & np.tri(len(starts), k=-1, dtype=bool)).any(axis=1)

    def from_next_start(state: tuple[Array, Path]) -> tuple[Array, Path]:
        (i, best), count = state, len(starts)
        is_probe, x, is_done = (
            (i >= count - probes) & (i < count),
            starts[i % count],
            ~is_new[i % count],
        )
        if again is not None:
            last = again(best.x)
            is_repeat = (abs(starts[: count - probes] - last) <= 1e-5).all(axis=1).any()
            x, is_done = select(
                i == count, (last, is_repeat | ~(best.value < np.inf)), (x, is_done)
            )

        def step(search: Search) -> Search:
            search = advance(loss, limits, search)
            if watch is not None:
                watch(min(search.path.value, best.value))
            is_far = ~(search.path.value < best.value + _PROMISING * best.unit)
            given_up = is_probe & is_far | is_hopeless(search.path, best)
            given_up |= _is_joining(search.path, best)
            return search._replace(done=search.done | given_up)

        first = begin(x, max_steps, limits)._replace(done=is_done)
        return i + 1, better(repeat_while(lambda search: ~search.done, step, first).path, best)

    first: Any = int32(0), Path.at(starts[0], max_steps, starts.dtype)
    return repeat_for(len(starts) + (again is not None), from_next_start, first)[1]


# L-BFGS from all its starts at once, for a loss that costs less than the host's bookkeeping.
#
# The step is `advance`, compiled for a batch of searches. That takes a second or two, once
# for all small problems, and repays itself when hundreds of them are solved.


_BATCH = 8


@program
def _advance(limits: Limits, searches: Any, found: Array) -> tuple[Any, Array, Array]:
    """Give each search its row of gradient, value and error. Also the next points, and if any."""
    paths, k = searches.path, found.shape[1] - 2
    best = take(paths, jnp.argmin(jnp.where(paths.converged, paths.value, jnp.inf)))

    def move(search: Search, row: Array) -> Search:
        moved = advance(lambda _: (row[k], row[k + 1], row[:k]), limits, search)
        return moved._replace(done=moved.done | is_hopeless(moved.path, best))

    def one(pair: tuple[Search, Array]) -> Search:
        search, row = pair
        return branch(search.done, lambda: search, lambda: move(search, row))

    # On a CPU a loop compiles in half the time of `vmap`, and skips the searches that are done.
    searches = jax.lax.map(one, (searches, found), batch_size=None if on_cpu() else _BATCH)
    return searches, jax.vmap(lambda line: line.point)(searches.line), ~searches.done.all()


@program
def _evaluate(loss: Any, points: Array, *, shape: tuple[int, int]) -> Array:
    value, error, gradient = jax.vmap(loss)(points[: shape[0], : shape[1]])
    rows = jnp.column_stack([_widened(gradient), value, error])
    return jnp.pad(rows, ((0, len(points) - shape[0]), (0, 0)))


def descend(loss: Loss, starts: Float[Array, "s k"], max_steps: int, limits: Limits) -> Path:
    """The paths from all the starts, stacked, for a loss that is a callable pytree."""
    xp, (s, k) = namespace(starts), starts.shape
    rows = np.arange(s + -s % _BATCH)
    points = _widened(starts[rows % s])
    limits = Limits(1 + _widened(limits.reach - 1), _widened(limits.retreat))
    first = begin(points[0], max_steps, limits)
    first = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (len(rows), *leaf.shape)), first)
    line = first.line._replace(origin=first.line.origin._replace(x=points))
    first = first._replace(path=first.path._replace(x=points), line=line, done=rows >= s)
    evaluate = for_loop(_evaluate, loss, shape=(s, k), results_on_host=False)
    advance = for_loop(_advance, limits, results_on_host=False)

    def step(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        searches, points, _ = state
        return advance(searches, evaluate(points))

    searches, _, _ = repeat_while(lambda state: state[-1], step, (first, points, TRUE))
    paths = to_host(searches.path)
    return take(paths._replace(x=paths.x[:, :k]), slice(s))


def in_lockstep(loss: Loss, starts: Float[Array, "s k"], max_steps: int, limits: Limits) -> Path:
    """As `minimise`, for a loss that is a callable pytree."""
    paths = descend(loss, starts, max_steps, limits)
    each = (take(paths, i) for i in range(len(starts)))
    return functools.reduce(lambda best, path: better(path, best), each)
