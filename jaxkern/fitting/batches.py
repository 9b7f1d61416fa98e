"""`fit` with a `batch_size`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxkern.core.arrays import namespace, on_host, to_host
from jaxkern.core.inputs import as_array, as_count, float_dtype
from jaxkern.core.parameters import replace
from jaxkern.fitting.descent import Optimizer, begin, in_dtype, like, traced_optimizer
from jaxkern.fitting.objective import Problem
from jaxkern.fitting.starts import suggested
from jaxkern.gp.model import Data, Model
from jaxkern.gp.reading import Arrays
from jaxkern.gp.verbs import check_problem
from jaxkern.inference.sites.base import Latents
from jaxkern.inference.sites.stochastic import Estimate, Running, first_q, on_batch
from jaxkern.likelihoods.given import Given
from jaxkern.means import Trend
from jaxkern.observe.functionals import Observations, sizes_of
from jaxkern.optimise.lbfgs import Path
from jaxkern.runtime.loops import int32, select, watching
from jaxkern.runtime.pinning import pinned_to
from jaxkern.runtime.programs import for_loop, program

_CHUNK = 2**16  # rows that are checked at once


class Strata(NamedTuple):
    """Stretches of rows. A batch takes one row from each, and weighs it by the stretch's size.

    So sorted data are covered evenly, and each group of a stack has a fixed share of the batch.
    """

    first: Int[Array, " b"]
    size: Int[Array, " b"]

    @classmethod
    def of(cls, groups: tuple[int, ...], batch_size: int) -> tuple[Self, tuple[int, ...]]:
        """The strata for groups of these sizes, and how many each group has."""
        counts = tuple(int(np.clip(round(batch_size * n / sum(groups)), 1, n)) for n in groups)
        pairs = zip(groups, counts, strict=True)
        size = np.concatenate([np.diff(np.arange(b + 1) * n // b) for n, b in pairs])
        return cls(np.cumsum(size) - size, size), counts  # type: ignore[arg-type]

    def draw(self, key: PRNGKeyArray, step: Any) -> Int[Array, " b"]:
        """The rows of one step."""
        bits = jax.random.bits(jax.random.fold_in(key, step), self.size.shape, jnp.uint32)
        return self.first + (bits % self.size.astype(jnp.uint32)).astype(self.first.dtype)


class Batches(NamedTuple):
    """`take(strata.draw(key, step))` is a checked batch."""

    strata: Strata
    take: Callable[[Array], Data]


def taken(data: Data, rows: Array, sizes: tuple[int, ...]) -> Data:
    """Some rows of checked data, whose groups have these sizes."""
    xp = namespace(rows, *jax.tree.leaves(data))
    batch = jax.tree.map(lambda leaf: xp.asarray(leaf)[rows] if leaf.ndim else leaf, data)
    is_stack = isinstance(batch.X, Observations)
    return batch._replace(X=replace(batch.X, _sizes=sizes)) if is_stack else batch


def stays_on_host(X: Any, y: Any, y_variance: Any, where: Any, given: Given) -> bool:
    """Whether these are large NumPy arrays, whose shapes agree."""
    rows = [X, y] + [a for a in (y_variance, where) if a is not None and np.ndim(a)]
    if not all(isinstance(a, np.ndarray) and a.shape[:1] == X.shape[:1] != () for a in rows):
        return False
    if not on_host(given) or any(np.shape(a)[:1] not in ((), (len(X),)) for a in given.values()):
        return False
    return len(X) > _CHUNK and (
        where is None or where.ndim == 1 and where.dtype == bool and where.sum() > _CHUNK
    )


def in_place(
    model: Model, X: Any, y: Any, y_variance: Any, where: Any, given: Given, batch_size: int
) -> Batches:
    """Batches of arrays that are checked a chunk at a time, and never copied whole."""
    given = {key: as_array(value, f"given[{key!r}]") for key, value in given.items()}
    counts = np.zeros(len(X), bool)

    def raw(rows: Any, where: Any) -> tuple[Any, ...]:
        own = jax.tree.map(lambda a: a[rows] if np.ndim(a) else a, (y, y_variance, where, given))
        return X[rows], *own

    for first in range(0, len(X), _CHUNK):
        rows = slice(max(0, min(first, len(X) - _CHUNK)), first + _CHUNK)
        chunk = raw(rows, where)
        if np.any((where is None or where[rows]) & (chunk[-1].get("weight", 1) != 0)):
            try:
                data = check_problem(model, *chunk)[1]
            except ValueError as error:
                raise ValueError(f"With rows counted from {rows.start:,}: {error}") from error
            counts[rows] = data.where is None or np.reshape(data.where, (_CHUNK, -1)).any(axis=1)
    kept = None if counts.all() else np.flatnonzero(counts)

    def take(rows: Array) -> Data:
        X_b, *others = raw(rows if kept is None else kept[rows], None)
        return model._check_targets(model._check_rows(X_b), *others)

    return Batches(Strata.of((len(X) if kept is None else len(kept),), batch_size)[0], take)


# Stochastic variational inference (Hensman et al., 2013): `fit` with a `batch_size`.
#
# Each step estimates the uncollapsed bound on one batch. The optimizer follows its gradient in the
# hyperparameters, and q takes a natural-gradient step.


_TOO_LARGE = "Lower batch_size or the number of inducing_points."
_REVIEWED = 0.1  # the share of the steps, at the end, over which progress is judged


class _Fixed(NamedTuple):
    problem: Problem
    optimizer: Optimizer
    strata: Strata
    key: PRNGKeyArray


class _State(NamedTuple):
    raw: Any  # the unconstrained leaves
    memory: Any  # the optimizer's
    q: Running
    last: Any  # the latest leaves whose loss was finite
    steps: Array


def _at(problem: Problem, raw: Any) -> Any:
    return problem.model_at(in_dtype(raw, problem.dtype))


def _laid_out(fixed: _Fixed, model: Any, batch: Data) -> Latents:
    latents = pinned_to(model, fixed.problem.traces)._latents(batch)
    weight = jnp.repeat(fixed.strata.size, len(latents.X) // len(batch.y)).astype(batch.y.dtype)
    return latents._replace(weight=latents.weight * weight)


@program(mend=_TOO_LARGE)
def _first(fixed: _Fixed, raw: Any, batch: Data) -> _State:
    model = _at(fixed.problem, raw)
    q = first_q(_laid_out(fixed, model, batch), model.inference._inducing_points)
    return _State(raw, begin(fixed.optimizer.init, raw), q, raw, int32(0))


@program
def _rows(strata: Strata, key: PRNGKeyArray, step: Array) -> Array:
    return strata.draw(key, step)


@program(mend=_TOO_LARGE)
def _step(fixed: _Fixed, state: _State, batch: Data) -> tuple[_State, Array]:
    """The next state, and the loss at this one."""
    problem = fixed.problem

    def loss(raw: Any) -> tuple[Array, Estimate]:
        model = _at(problem, raw)
        value, estimate = on_batch(
            _laid_out(fixed, model, batch), model.inference._inducing_points, state.q
        )
        value += 0 if problem.log_prior is None else problem.log_prior(model)
        return -value.astype(float_dtype()), estimate

    (value, estimate), gradient = jax.value_and_grad(loss, has_aux=True)(state.raw)
    moved = fixed.optimizer.update(None, state.raw, state.memory, value, gradient)
    q = state.q.moved(estimate, len(batch.y) / jnp.sum(fixed.strata.size))
    raw, memory = like(moved, state[:2])
    new = _State(raw, memory, q, state.raw, state.steps + 1)
    # A step that is not finite is taken back.
    finite = jnp.isfinite(value + sum(jnp.sum(0 * leaf) for leaf in jax.tree.leaves(gradient)))
    back = state._replace(raw=state.last, steps=new.steps)
    return select(finite, new, back), jnp.where(finite, value, jnp.inf).astype(problem.dtype)


def _reviewed(losses: Array) -> int:
    return max(1, int(_REVIEWED * len(losses)))


def _has_settled(losses: Array, rival: Array) -> Array:
    """Whether the last losses are not clearly below those before, nor above the data's start."""
    count = _reviewed(losses)
    before, last = losses[-2 * count :][:count], losses[-count:]
    error = ((before.var() + last.var()) / count) ** 0.5
    is_plateau = rival < last.mean() - 3 * last.std() - 1
    return (before.mean() - last.mean() <= 3 * error + 0.1) & (count > 1) & ~is_plateau


def _path(problem: Problem, state: _State, losses: Any, rival: Any) -> Path:
    found = to_host(problem).natural(in_dtype(to_host(state.last), problem.dtype))
    return Path(
        found,
        losses[-_reviewed(losses) :].mean(),
        losses,
        int32(len(losses)),
        _has_settled(losses, rival),
    )


def _begin(fixed: _Fixed, take: Callable[[Array], Data], raw: Any = None) -> _State:
    raw = fixed.problem.raw(to_host(fixed.problem.model)) if raw is None else raw
    batch = take(to_host(_rows(fixed.strata, fixed.key, int32(0))))
    return _first(fixed, in_dtype(raw, float_dtype()), batch)


def _rival(fixed: _Fixed, take: Callable[[Array], Data]) -> Array:
    """The loss of one batch where the data's scales would have started."""
    batch = take(to_host(_rows(fixed.strata, fixed.key, int32(1))))
    return to_host(_step(fixed, _begin(fixed, take, suggested(fixed.problem)), batch)[1])


def _on_host(
    fixed: _Fixed, take: Callable[[Array], Data], steps: int, progress: bool | None
) -> Path:
    state, losses = _begin(fixed, take), np.empty(steps, fixed.problem.dtype)
    step, rows = for_loop(_step, fixed, results_on_host=False), for_loop(_rows, *fixed[2:])
    with watching("fit", steps, progress, ()) as watch:
        for i in range(steps):
            state, losses[i] = step(state, take(rows(int32(i + 1))))
            if watch is not None:
                watch(losses[max(0, i - 19) : i + 1].mean())
    with np.errstate(all="ignore"):
        return _path(fixed.problem, state, losses, _rival(fixed, take))


@program(mend=_TOO_LARGE)
def _traced(fixed: _Fixed, data: Data, *, steps: int, sizes: tuple[int, ...]) -> Path:
    take = functools.partial(taken, data, sizes=sizes)

    def step(state: _State, _: None) -> tuple[_State, Array]:
        return _step(fixed, state, take(fixed.strata.draw(fixed.key, state.steps + 1)))

    state, losses = jax.lax.scan(jax.checkpoint(step), _begin(fixed, take), length=steps)
    return _path(fixed.problem, state, losses, jax.lax.stop_gradient(_rival(fixed, take)))


def require_batches(model: Any, optimizer: Any, objective: Any, key: Any) -> None:
    """Refuse arguments of `fit` that do not go with a `batch_size`."""
    if objective is not None:
        raise ValueError(
            "batch_size estimates the variational bound, which is a sum over rows, so it takes no "
            "objective. Leave out one of them."
        )
    if getattr(getattr(model, "inference", None), "_inducing_points", None) is None:
        raise ValueError(
            "batch_size needs a model with inference=Sparse(points) or Variational(points): no "
            "other method's likelihood is a sum over rows, nor that of a subclass with its own "
            "_evidence or _condition. select_inducing_points picks the points."
        )
    if isinstance(model.mean, Trend):
        raise ValueError(
            "A Trend ties all the rows together, so it cannot be fitted in batches. Use "
            "LinearMean or ConstantMean, or leave out batch_size."
        )
    if optimizer is None or key is None:
        raise ValueError(
            f"batch_size was given without {'an optimizer' if optimizer is None else 'a key'}, but "
            "needs both, such as optimizer=optax.adam(0.03) and key=jax.random.key(0)."
        )


def in_batches(
    model: Any,
    arrays: Arrays,
    problem_of: Callable[[Data], Problem],
    batch_size: int,
    optimizer: Any,
    key: Any,
    *,
    steps: int,
    progress: bool | None,
) -> tuple[Problem, Path]:
    """The problem on one batch; and each batch's loss, with the last finite iterate.

    Args:
        model: The user's.
        arrays: The data, unchecked.
        problem_of: Makes the problem for checked data.
        batch_size: With the rest, as `fit` has them.
    """
    batch_size = as_count(batch_size, "batch_size")

    if stays_on_host(*arrays) and on_host(model, key):
        data, batches = None, in_place(model, *arrays, batch_size)
    else:
        data = check_problem(model, *arrays)[1].filled()
        strata, sizes = Strata.of(sizes_of(data.X), batch_size)
        batches = Batches(strata, functools.partial(taken, to_host(data), sizes=sizes))
    problem = problem_of(batches.take(batches.strata.first))
    fixed = _Fixed(problem, traced_optimizer(optimizer, problem, whole=False), batches.strata, key)
    if on_host(fixed, data):
        return problem, _on_host(fixed, batches.take, steps, progress)
    if data is None:  # a traced prior or schedule
        data, sizes = check_problem(model, *arrays)[1].filled(), (len(batches.strata.first),)
        fixed = fixed._replace(strata=Strata.of((len(data.X),), sizes[0])[0])
    return problem, _traced(fixed, data, steps=steps, sizes=sizes)
