"""The default fit: L-BFGS from the given values, and from starts that the data's scales suggest."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxkern.errors import is_traced
from jaxkern.fitting.coordinates import Coordinates, latent_targets, spread
from jaxkern.fitting.derivatives import with_derivatives
from jaxkern.fitting.problem import Problem, natural
from jaxkern.gp.inference.base import TOO_LARGE
from jaxkern.gp.verbs import evidence
from jaxkern.host import namespace, to_device, to_host
from jaxkern.numerics.optimise import lbfgs, lockstep
from jaxkern.numerics.optimise.implicit import constant
from jaxkern.numerics.programs import driver, for_loop, program
from jaxkern.parameters import Module, Scales, cast, modules_in, start, without_aliases
from jaxkern.progress import watching
from jaxkern.usercode.pinning import is_ours, replaying, unpinned

# Pairs of a lengthscale, as a share of the inputs' spread, and the noise's share of the variance.
# The last two are for kernels that have a second guess.
_STARTS = ((1.0, 0.1), (0.25, 0.1), (0.05, 0.02), (1.0, 0.1), (0.25, 0.1))
_RANDOM_STARTS = 5


def _has_users_start(module: Module) -> bool:
    return not is_ours(type(module)._start)


def _guesses_twice(module: Module) -> bool:
    return module._has_second_guess or _has_users_start(module)


def _from_data(problem: Problem, coordinates: Coordinates) -> Any:
    model, y = (
        replaying(cast(problem.model, problem.dtype), problem.traces),
        latent_targets(problem),
    )

    def one(shares: Array, attempt: Array) -> Array:
        scales = Scales(problem.data.X, y, shares[0], spread(y) ** 2, shares[1], attempt)
        return coordinates.vector(problem.raw(unpinned(start(model, scales))))

    count = len(_STARTS) - 2 * (not any(map(_guesses_twice, modules_in(problem.model))))
    each: Any = np.array(_STARTS[:count], problem.dtype), np.arange(count)
    return jax.vmap(one)(*each) if namespace(y) is jnp else np.stack(list(map(one, *each)))


_from_data_compiled = program(_from_data)


def _starts(problem: Problem, coordinates: Coordinates, key: PRNGKeyArray | None) -> Array:
    """The given values, those from the data's scales, and with a key some random ones."""
    # A user's `_start` is written for JAX's arrays.
    if any(map(_has_users_start, modules_in(problem.model))):
        found = to_host(_from_data_compiled(problem, coordinates))
    else:
        found = _from_data(problem, coordinates)
    rows = [coordinates.vector(coordinates.template), found]
    if key is not None:
        noise = jax.random.normal(key, (_RANDOM_STARTS, found.shape[1]), found.dtype)
        rows.append(found[1] + to_host(noise))
    return constant(namespace(found).vstack(rows))


@program(mend=TOO_LARGE)
def _loss(problem: Problem, coordinates: Coordinates, x: Array) -> tuple[Array, Array, Array]:
    found, gradient = jax.value_and_grad(lambda x: problem.loss(coordinates.raw(x)), has_aux=True)(
        x
    )
    return *found, gradient


def _inside(problem: Problem, coordinates: Coordinates, x: Array, retreat: Array) -> Array:
    """x, or the nearest point at which `log_marginal_likelihood` itself is finite.

    A search that fails may end at the edge of the finite region, where the last bits decide, and
    that program's need not be this one's.
    """
    for step in [0, *np.logspace(-6, -1, 11, dtype=x.dtype)]:
        moved = x + step * retreat
        trained = natural(coordinates.raw(moved))
        model = replaying(to_device(eqx.combine(trained, problem.model)), problem.traces)
        if np.isfinite(evidence(model, problem.padded().data).value):
            return moved
    return x


def _lowest_frequencies(problem: Problem, trained: Any) -> Any:
    """The trained leaves, with the lowest of any frequencies that fit the data alike."""
    guessed = any(module._has_second_guess for module in modules_in(trained))  # as periods are
    if not guessed or problem.objective is not None or problem.log_prior is not None:
        return trained
    model = replaying(eqx.combine(trained, cast(problem.model, problem.dtype)), problem.traces)
    return problem.trained(unpinned(without_aliases(model, problem.data.X)))


@driver(mend=TOO_LARGE)
def from_starts(
    problem: Problem,
    key: PRNGKeyArray | None,
    *,
    steps: int,
    progress: bool | None,
    one_of_many: bool = False,
) -> lbfgs.Path:
    """The best path from any start. It ends at the trained leaves, in natural units.

    `one_of_many` says that small fits like this will follow, which repay more compilation.
    """
    problem = to_host(problem)
    held = constant(problem)
    coordinates = Coordinates.of(held)
    limits = lbfgs.Limits(
        coordinates.each(lambda _, role: 3 if role.positive else np.inf),
        # Shorter lengthscales take a Gram matrix away from being singular.
        coordinates.each(lambda _, role: -1 if role.positive and role.units == "x" else 0),
    )
    fixed, starts = (held.padded(), coordinates), _starts(held, coordinates, key)
    if one_of_many:
        path = lockstep.minimise(jax.tree_util.Partial(_loss, *fixed), starts, steps, limits)
        return path._replace(x=natural(coordinates.raw(path.x)))
    with watching("fit", None, progress, starts) as watch:
        path = lbfgs.minimise(for_loop(_loss, *fixed), starts, steps, limits, watch)
    path = with_derivatives(path, problem, coordinates)
    x = path.x
    if not is_traced(x) and problem.objective is None and not path.converged and path.steps:
        x = _inside(problem, coordinates, x, limits.retreat)
    return path._replace(x=_lowest_frequencies(problem, natural(coordinates.raw(x))))
