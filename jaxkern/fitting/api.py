"""`fit`: hyperparameters by optax."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxkern.callables import UserFunction
from jaxkern.errors import ConvergenceWarning, is_traced
from jaxkern.fitting import descent
from jaxkern.fitting.problem import Problem
from jaxkern.fitting.starts import Coordinates
from jaxkern.gp.inference.base import TOO_LARGE
from jaxkern.gp.model import Model
from jaxkern.gp.verbs import check_problem
from jaxkern.inputs import as_count, as_inputs, as_nonnegative, as_targets, require_key
from jaxkern.numerics.optimise import lbfgs
from jaxkern.numerics.programs import program
from jaxkern.parameters import Module, checked, constrain, hold, trainable
from jaxkern.progress import progress_bar


class FitResult(Module):
    """What `fit` found.

    Attributes:
        model: The best finite iterate, in natural units and the structure that was given.
        losses: The negative objective at the beginning of each step from the winning start. Under
            `jit` its length is the limit on steps, and its last value fills the rest.
        steps: How many steps that start took.
        converged: Whether it ended at a stationary point.
    """

    model: Any
    losses: Float[Array, " steps"]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]


@program
def _begin(problem: Problem, optimizer: Any, key: PRNGKeyArray | None, *, steps: int) -> Any:
    if optimizer is not None:
        return descent.begin(problem, optimizer, steps)
    return lbfgs.begin(Coordinates(problem).starts(key), steps)


@program(mend=TOO_LARGE)
def _advance(problem: Problem, optimizer: Any, state: Any) -> Any:
    if optimizer is not None:
        return descent.advance(problem, optimizer, state)
    coordinates = Coordinates(problem)
    reach = coordinates.each(lambda _, role: 3 if role.positive else jnp.inf)
    # Shorter lengthscales take a Gram matrix away from being singular.
    retreat = coordinates.each(lambda _, role: -1 if role.positive and role.units == "x" else 0)
    return lbfgs.advance(lambda x: problem.loss(coordinates.raw(x)), state, reach, retreat)


@program
def _trained(problem: Problem, optimizer: Any, x: Any) -> Any:
    return constrain(Coordinates(problem).raw(x) if optimizer is None else x)


def _run(problem: Problem, optimizer: Any, state: Any, progress: bool | None) -> lbfgs.Path:
    total = None if optimizer is None else len(state.best.losses)
    with progress_bar("fit", total, False if is_traced(state) else progress) as bar:
        while not is_traced(state) and not state.done:
            state = _advance(problem, optimizer, state)
            if not bar.disable and not is_traced(state) and not state.done:
                current = state.search.path if optimizer is None else state.best
                lowest = min(float(current.value), float(state.best.value))
                bar.set_postfix_str(f"loss {lowest:.6g}", refresh=False)
                bar.update()
    if is_traced(state):
        step = functools.partial(_advance, problem, optimizer)
        state = jax.lax.while_loop(lambda state: ~state.done, step, state)
    return state.best


def _held(function: Any, name: str) -> Any:
    """A plain function as structure. A callable pytree keeps its arrays as leaves."""
    is_plain = jax.tree_util.all_leaves([function])
    return UserFunction(function, name, "that returns a scalar") if is_plain else hold(function)


def _warn(path: lbfgs.Path, limit: int) -> None:
    if not np.isfinite(path.value):
        cause = (
            "the objective or its gradient was not finite at any point tried. Repeated rows need a "
            "positive noise_variance; a kernel of your own must have a derivative at x = z, which "
            "a square root has not; and Iterative may need a higher rank or max_steps"
        )
    elif path.steps == limit:
        cause = f"it is not stationary after {limit} steps. Raise steps, or fit the result again"
    else:
        cause = (
            "no step improves the objective, although its gradient is not small. The optimum may "
            "lie where the Gram matrix is singular, as for data without noise: freeze a small "
            "noise_variance, or work in float64. With Iterative, raise rank or max_steps"
        )
    message = f"fit did not converge, and returns its best iterate: {cause}."
    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def fit(
    model: Any,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    frozen: Callable[[Any], Any] | None = None,
    log_prior: Callable[[Any], Any] | None = None,
    objective: Callable[..., Any] | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Maximise the log marginal likelihood, or another objective, over a model's leaves.

    By default L-BFGS runs from the given values and from three starts taken from the data's own
    scales, and the best result is kept, so the data need no standardising. It works under `jit`
    and `vmap`; outside them, a `ConvergenceWarning` tells when it did not converge.

    Args:
        model: A `GP` or `LatentGP`; with an `objective`, any pytree.
        X: Inputs of shape `(n, d)` or `(n,)`.
        y: Targets of shape `(n,)` or `(n, p)`.
        y_variance: The known noise variance of each row.
        optimizer: Any optax optimizer. It takes exactly `steps` steps from the given values, on
            the leaves of `unconstrain(model)`.
        steps: The optimizer's steps, or the limit for each start of L-BFGS. By default 1,000.
        frozen: Selects leaves or subtrees to hold, as `lambda gp: gp.kernel.period` does. They
            come back bit-identical.
        log_prior: `log_prior(model)`, in natural units, is added to the objective.
        objective: `objective(model, X, y)` is maximised in place of the likelihood. It gets
            `y_variance=` when that is given.
        key: Adds five random starts to those of L-BFGS.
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
    if objective is None or isinstance(model, Model):
        model, X, y, y_variance = check_problem(model, X, y, y_variance)
    else:
        model, X = checked(model), as_inputs(X)
        y = as_targets(y, X)
        if y_variance is not None:
            y_variance = as_nonnegative(y_variance, "y_variance", y.dtype)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer is {optimizer!r}, but must be optax's, as optax.adam(0.1) is.")
    if key is not None:
        require_key(key)
    steps = 1000 if steps is None else as_count(steps, "steps")
    objective, log_prior = _held(objective, "objective"), _held(log_prior, "log_prior")
    problem = Problem(model, X, y, y_variance, objective, log_prior, trainable(model, frozen))
    optimizer = hold(optimizer)

    path = _run(problem, optimizer, _begin(problem, optimizer, key, steps=steps), progress)
    fitted, losses = eqx.combine(_trained(problem, optimizer, path.x), model), path.losses
    if not is_traced(path):
        # Cut in NumPy: JAX would compile a slice for each length.
        losses = jax.device_put(np.asarray(losses)[: max(1, int(path.steps))])
        if not path.converged:
            _warn(path, steps)
    return FitResult(fitted, losses, path.steps, path.converged)
