"""`fit`: hyperparameters by optax."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxkern.core.arrays import is_traced, to_device, to_host
from jaxkern.core.errors import ConvergenceWarning, about_precision, warn
from jaxkern.core.inputs import (
    as_count,
    as_inputs,
    as_mask,
    as_nonnegative,
    as_targets,
    require_key,
    without_gaps,
)
from jaxkern.core.parameters import Frozen, Module, checked, replace, trainable
from jaxkern.core.paths import describe, leaf_paths, shown, with_leaves
from jaxkern.core.statics import require_callable
from jaxkern.fitting.batches import in_batches, require_batches
from jaxkern.fitting.bounds import as_boxes
from jaxkern.fitting.descent import descend, traced_optimizer
from jaxkern.fitting.objective import Coordinates, Problem
from jaxkern.fitting.search import from_starts, sketched
from jaxkern.fitting.starts import filled_in, left_out, with_column_lengthscales
from jaxkern.gp.model import Data, Model, prepared, sized
from jaxkern.gp.posterior import noting_model
from jaxkern.gp.reading import Arrays, read_to_fit
from jaxkern.gp.suiting import chooses, method_of, revised, with_method
from jaxkern.gp.verbs import check_problem
from jaxkern.likelihoods.given import Key, as_given
from jaxkern.optimise import lbfgs
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import record
from jaxkern.runtime.traces import Traced, abstract_in, trace

_STEPS = 1000


class FitResult(Module):
    """What `fit` found.

    Attributes:
        model: The best finite iterate, or with batches the last, in natural units.
        losses: The negative objective at the beginning of each step from the winning start. Under
            `jit` its length is the limit on steps, and its last value fills the rest.
        steps: How many steps that start took.
        converged: Whether it ended at a stationary point.
    """

    model: Any
    losses: Float[Array, " steps"]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    _value: Float[Array, ""] | None = None  # of what was maximised, at `model`
    _measure: str = eqx.field(static=True, default="objective")

    def __repr__(self) -> str:
        value = f"FitResult with a final {self._measure} of {shown(self._value, 8)}"
        return describe(self).replace("FitResult", value, 1)


def _scalar_function(
    function: Any, name: str, call: Callable[..., Any], *args: Any
) -> Traced | None:
    """What a user's objective or prior computes now, where `call` applies it to `args`."""
    if function is None:
        return None
    require_callable(function, name, "that returns a scalar")
    traced = trace(lambda *args: jnp.asarray(call(*args)), *args, origin=function)
    if traced.shapes.shape != ():
        raise ValueError(
            f"{name} returned shape {traced.shapes.shape}, but must return a scalar. Sum it."
        )
    return traced


def as_problem(model: Any, data: Data, frozen: Any, objective: Any, log_prior: Any) -> Problem:
    """What to minimise, for a checked model and data."""
    mask = model._trained(frozen, data) if isinstance(model, Model) else trainable(model, frozen)
    if isinstance(model, Model) and (ready := prepared(model, data.X)) is not model:
        # Whatever the method has added is held.
        trained = jax.tree.unflatten(jax.tree.structure(model), mask)
        held = jax.tree.map(lambda _: False, ready)
        model, mask = ready, tuple(jax.tree.leaves(with_leaves(held, trained)))

    def on_data(model: Any, data: Data) -> Any:
        rows = {"y_variance": data.y_variance, "where": data.where, "given": data.given or None}
        extra = {name: value for name, value in rows.items() if value is not None}
        return objective(model, data.X, data.y, **extra)

    shapes = abstract_in(model, data.y.dtype)
    return Problem(
        model,
        data,
        record((model,), data.X) if isinstance(model, Model) else None,
        _scalar_function(objective, "objective", on_data, shapes, data),
        _scalar_function(log_prior, "log_prior", log_prior, shapes),
        mask,
        pads=objective is None,
    )


def _bounded(problem: Problem, bounds: Any) -> Problem:
    with np.errstate(all="ignore"):
        coordinates = Coordinates.of(to_host(constant(problem)))
    found = iter(jax.tree.leaves(coordinates.unravel(coordinates.units)))
    units = [next(found) if moves else None for moves in problem.mask]
    boxes = as_boxes(bounds, problem.model, units)
    return replace(problem, boxes=tuple(itertools.compress(boxes, problem.mask)))


def _as_data(model: Any, objective: Any, rows: Arrays) -> Data:
    if objective is None or isinstance(model, Model):
        return check_problem(model, rows.X, rows.y, rows.y_variance, rows.where, rows.given)[1]
    X, known = as_inputs(rows.X), rows.y_variance
    where = None if rows.where is None else as_mask(rows.where, (len(X),))
    y = as_targets(without_gaps(rows.y, where), X)
    known = None if known is None else as_nonnegative(known, "y_variance", y.dtype)
    keys = dict.fromkeys(rows.given, Key())
    return Data(X, y, known, where, as_given(rows.given, keys, "", len(X), y.dtype, where, False))


def _sized(model: Any) -> Any:
    return sized(model) if isinstance(model, Model) else model


def _at_end(model: Any, problem: Problem, path: lbfgs.Path) -> Any:
    """The user's model, with the values that the path has reached."""
    return to_device(with_leaves(model, problem.snapped(path.x)))


def warned(result: FitResult, steps: int | None = None) -> FitResult:
    """The result, after a warning if it has not converged within this limit on steps."""
    if is_traced((result.losses, result.converged)) or result.converged:
        return result
    if not math.isfinite(result._value):  # type: ignore[arg-type]
        cause = (
            "the objective or its gradient was not finite at any point tried. Repeated rows need a "
            "positive noise_variance; a kernel of your own must have a derivative at x = z, which "
            "a square root has not; and Iterative may need a higher rank or max_steps"
        )
    elif result.steps == (limit := steps or _STEPS):
        cause = (
            f"it is at no optimum after {limit} steps. Raise steps, or fit the result again. With "
            "an optimizer, leave out any value that is far from the data's scale"
        )
    else:
        cause = (
            "rounding hides the way on, or no step improves the objective. The optimum may "
            "lie where the Gram matrix is singular, as for data without noise: freeze a small "
            "noise_variance, or work in float64. With Iterative, raise rank or max_steps, and with "
            "StateSpace leave out harmonics"
        )
    message = f"fit did not converge, and returns its best iterate: {cause}."
    warn(about_precision(message), ConvergenceWarning)
    return result


@noting_model
@follows_data
def fit(
    model: Any,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    given: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    frozen: Frozen = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    log_prior: Callable[[Any], Any] | None = None,
    objective: Callable[..., Any] | None = None,
    key: PRNGKeyArray | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Maximise the log marginal likelihood, or another objective, over a model's leaves.

    By default L-BFGS runs from the given values and from starts taken from the data's own scales,
    and the best result is kept, so the data need no standardising. A lengthscale that was left out
    is learnt for each column. It works under `jit`, `vmap`
    and `grad`; outside them, a `ConvergenceWarning` tells when it did not converge.

    Args:
        model: A `GP`, `MultiOutputGP` or `LatentGP`; with an `objective`, any pytree.
        X: Inputs of shape `(n, d)` or `(n,)`.
        y: Targets of shape `(n,)` or `(n, p)`.
        y_variance: The known noise variance of each row.
        where: Booleans that say which targets count. The others may be NaN.
        given: The data that come with each row, as in `log_marginal_likelihood`.
        optimizer: Any optax optimizer. It takes exactly `steps` steps, on the leaves of
            `unconstrain(model)`. It starts from the values that were given, and from the data's
            scales for those that were left out.
        steps: The optimizer's steps, or the limit for each start of L-BFGS. By default 1,000.
        frozen: Leaves or subtrees to hold: a path such as `"kernel.period"`, a list of paths, or a
            function such as `lambda gp: gp.kernel.period`. They come back bit-identical.
        bounds: `{path: (lower, upper)}` in natural units, with None for no limit. A fit that ends
            on a bound has converged.
        log_prior: `log_prior(model)`, in natural units, is added to the objective.
        objective: `objective(model, X, y)` is maximised in place of the likelihood. It gets
            `y_variance=`, `where=` and `given=` when those are passed.
        key: Adds five random starts to those of L-BFGS, or draws the batches.
        batch_size: With `Sparse` or `Variational` on inducing points, the rows that each step of
            `optimizer` sees. Large NumPy arrays and memory maps then stay where they are.
        progress: Force the progress bar on or off. By default a long fit shows it in a terminal
            or a notebook.

    Example:
        ```python
        X = jnp.linspace(0, 10, 30)
        y = jnp.sin(X) + 0.1 * jax.random.normal(jax.random.key(0), (30,))
        result = jk.fit(jk.GP(jk.RBF()), X, y)
        posterior = jk.condition(result.model, X, y)
        ```
    """
    options: dict[str, Any] = {
        "frozen": frozen,
        "bounds": bounds,
        "log_prior": log_prior,
        "objective": objective,
    }
    options |= {"optimizer": optimizer, "steps": steps, "key": key, "batch_size": batch_size}
    arrays = Arrays(X, y, y_variance, where, given)
    return warned(fitted_by(from_starts, model, arrays, progress=progress, **options), steps)


def fitted_by(
    search: Callable[..., lbfgs.Path],
    model: Any,
    arrays: Arrays,
    *,
    optimizer: Any = None,
    steps: int | None = None,
    frozen: Frozen = None,
    bounds: Any = None,
    log_prior: Any = None,
    objective: Any = None,
    key: Any = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> FitResult:
    """`fit`, with this search in the place of `from_starts`, and with no warning."""
    if key is not None:
        require_key(key)
    steps = _STEPS if steps is None else as_count(steps, "steps", maximum=10**7)
    model, arrays = read_to_fit(model, arrays, frozen)
    unset, model = left_out(model), _sized(checked(model))

    def problem_of(data: Data, method: Any = None) -> Problem:
        wide = model
        if isinstance(model, Model):
            trained = itertools.compress(leaf_paths(model), trainable(model, frozen))
            wide = with_column_lengthscales(model, unset.intersection(trained), data.X.shape[1])
        problem = as_problem(with_method(wide, method), data, frozen, objective, log_prior)
        return filled_in(problem if bounds is None else _bounded(problem, bounds), unset)

    if batch_size is not None:
        require_batches(model, optimizer, objective, key)
        problem, path = in_batches(
            model, arrays, problem_of, batch_size, optimizer, key, steps=steps, progress=progress
        )
        fitted = _at_end(model, problem, path)
    else:
        data = _as_data(model, objective, arrays)
        options = {"rows": len(data.X), "steps": steps, "progress": progress}
        method = None
        for attempt in itertools.count():
            problem = problem_of(data, method)
            # A method that chooses how much to spend does so at the optimum of its sketch.
            roughly = not attempt and not optimizer and chooses(model) and bool(sketched(problem))
            if optimizer is None:
                path = search(problem, key, resumes=attempt > 0, roughly=roughly, **options)
            else:
                path = descend(problem, traced_optimizer(optimizer, problem), **options)
            fitted = _sized(found := _at_end(model, problem, path))
            method = revised(problem.model, fitted, data, attempt)
            method = method or (method_of(problem.model) if roughly else None)
            if method is None and (fitted is found or path.converged):
                break
            # The method no longer suits the search. An optimizer's steps are counted afresh.
            if optimizer is None:
                model, unset = fitted, set()
            else:
                model = replace(model, inference=fitted.inference)
    losses = path.losses
    if not is_traced(path):
        seen = to_host(path)
        losses = seen.losses[: max(1, seen.steps)]
    measure = "objective" if objective or log_prior else "log marginal likelihood"
    course = losses, path.steps, path.converged, -to_host(path.value)
    return FitResult(fitted, *to_device(course), measure)
