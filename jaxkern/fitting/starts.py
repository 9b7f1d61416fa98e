"""Where L-BFGS starts: at the given values, and at those that the data's scales suggest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.parameters import Module, Scales, cast, modules_in, start
from jaxkern.fitting.objective import Coordinates, Problem, rough_data, spread
from jaxkern.gp.model import Model
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.pinning import is_ours, pinned_to, unpinned
from jaxkern.runtime.programs import program

# Pairs of a lengthscale, as a share of the inputs' spread, and the noise's share of the variance.
# The last two are for kernels that have a second guess.
_STARTS = ((1.0, 0.1), (0.25, 0.1), (0.05, 0.02), (1.0, 0.1), (0.25, 0.1))


_RANDOM_STARTS = 5


def _has_users_start(module: Module) -> bool:
    return not is_ours(type(module)._start)


def _guesses_twice(module: Module) -> bool:
    return module._has_second_guess or _has_users_start(module)


def _from_data(problem: Problem, coordinates: Coordinates) -> Any:
    model = pinned_to(cast(problem.model, problem.dtype), problem.traces)
    X, y = rough_data(problem)

    def one(shares: Array, attempt: Array) -> Array:
        scales = Scales(X, y, shares[0], spread(y) ** 2, shares[1], attempt)
        found = (
            model._start_on(problem.data, scales)
            if isinstance(model, Model)
            else start(model, scales)
        )
        return coordinates.vector(problem.raw(unpinned(found)))

    count = len(_STARTS) - 2 * (not any(map(_guesses_twice, modules_in(problem.model))))
    each: Any = np.array(_STARTS[:count], problem.dtype), np.arange(count)
    return jax.vmap(one)(*each) if namespace(y) is jnp else np.stack(list(map(one, *each)))


_from_data_compiled = program(_from_data)


def starting_points(problem: Problem, coordinates: Coordinates, key: PRNGKeyArray | None) -> Array:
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
