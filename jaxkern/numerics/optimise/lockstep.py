"""L-BFGS from all its starts at once, for a loss that costs less than the host's bookkeeping.

The step is that of `lbfgs`, compiled for a batch of searches. That takes a second or two, once for
all small problems, and repays itself when hundreds of them are solved.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import TRUE, branch, namespace, repeat_while, to_host
from jaxkern.numerics.execution.programs import for_loop, program
from jaxkern.numerics.execution.tiles import on_cpu, take
from jaxkern.numerics.optimise import lbfgs

_BATCH = 8


@program
def _advance(limits: lbfgs.Limits, searches: Any, found: Array) -> tuple[Any, Array, Array]:
    """Give each search its row of gradient, value and error. Also the next points, and if any."""
    paths, k = searches.path, found.shape[1] - 2
    best = take(paths, jnp.argmin(jnp.where(paths.converged, paths.value, jnp.inf)))

    def move(search: lbfgs.Search, row: Array) -> lbfgs.Search:
        moved = lbfgs.advance(lambda _: (row[k], row[k + 1], row[:k]), limits, search)
        return moved._replace(done=moved.done | lbfgs.is_hopeless(moved.path, best))

    def one(pair: tuple[lbfgs.Search, Array]) -> lbfgs.Search:
        return branch(pair[0].done, lambda: pair[0], lambda: move(*pair))

    # On a CPU a loop compiles in half the time of `vmap`, and skips the searches that are done.
    searches = jax.lax.map(one, (searches, found), batch_size=None if on_cpu() else _BATCH)
    return searches, jax.vmap(lambda line: line.point)(searches.line), ~searches.done.all()


@program
def _evaluate(loss: Any, points: Array, *, shape: tuple[int, int]) -> Array:
    value, error, gradient = jax.vmap(loss)(points[: shape[0], : shape[1]])
    rows = jnp.column_stack([lbfgs.widened(gradient), value, error])
    return jnp.pad(rows, ((0, len(points) - shape[0]), (0, 0)))


def descend(
    loss: lbfgs.Loss, starts: Float[Array, "s k"], max_steps: int, limits: lbfgs.Limits
) -> lbfgs.Path:
    """The paths from all the starts, stacked, for a loss that is a callable pytree."""
    xp, (s, k) = namespace(starts), starts.shape
    rows = np.arange(s + -s % _BATCH)
    points = lbfgs.widened(starts[rows % s])
    limits = lbfgs.Limits(1 + lbfgs.widened(limits.reach - 1), lbfgs.widened(limits.retreat))
    first = lbfgs.begin(points[0], max_steps, limits)
    first = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (len(rows), *leaf.shape)), first)
    line = first.line._replace(origin=first.line.origin._replace(x=points))
    first = first._replace(path=first.path._replace(x=points), line=line, done=rows >= s)
    evaluate = for_loop(_evaluate, loss, shape=(s, k), results_on_host=False)
    advance = for_loop(_advance, limits, results_on_host=False)

    def step(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        return advance(state[0], evaluate(state[1]))

    paths = to_host(repeat_while(lambda state: state[2], step, (first, points, TRUE))[0].path)
    return take(paths._replace(x=paths.x[:, :k]), slice(s))


def minimise(
    loss: lbfgs.Loss, starts: Float[Array, "s k"], max_steps: int, limits: lbfgs.Limits
) -> lbfgs.Path:
    """As `lbfgs.minimise`, for a loss that is a callable pytree."""
    paths = descend(loss, starts, max_steps, limits)
    each = (take(paths, i) for i in range(len(starts)))
    return functools.reduce(lambda best, path: lbfgs.better(path, best), each)
