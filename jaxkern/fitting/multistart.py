"""The default fit: L-BFGS from the given values, and from starts that the data's scales suggest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxkern.fitting.coordinates import Coordinates, latent_targets, spread
from jaxkern.fitting.problem import Problem, natural
from jaxkern.gp.inference.base import TOO_LARGE
from jaxkern.host import namespace, to_host
from jaxkern.numerics.optimise import lbfgs
from jaxkern.numerics.optimise.implicit import constant
from jaxkern.numerics.programs import driver, for_loop, program
from jaxkern.parameters import Module, Scales, cast, start
from jaxkern.progress import watching
from jaxkern.usercode.pinning import is_ours, replaying, unpinned

# Pairs of a lengthscale, as a share of the inputs' spread, and the noise's share of the variance.
_STARTS = ((1.0, 0.1), (0.25, 0.1), (0.05, 0.02))
_RANDOM_STARTS = 5


def _from_data(problem: Problem, coordinates: Coordinates) -> Any:
    model, y = (
        replaying(cast(problem.model, problem.dtype), problem.traces),
        latent_targets(problem),
    )

    def one(shares: Array) -> Array:
        scales = Scales(problem.data.X, y, shares[0], spread(y) ** 2, shares[1])
        return coordinates.vector(problem.raw(unpinned(start(model, scales))))

    shares: Any = np.array(_STARTS, problem.dtype)
    return jax.vmap(one)(shares) if namespace(y) is jnp else np.stack(list(map(one, shares)))


_from_data_compiled = program(_from_data)


def _starts(problem: Problem, coordinates: Coordinates, key: PRNGKeyArray | None) -> Array:
    """The given values, those from the data's scales, and with a key some random ones."""
    # A user's `_start` is written for JAX's arrays.
    if _has_users_start(problem.model):
        found = to_host(_from_data_compiled(problem, coordinates))
    else:
        found = _from_data(problem, coordinates)
    rows = [coordinates.vector(coordinates.template), found]
    if key is not None:
        noise = jax.random.normal(key, (_RANDOM_STARTS, found.shape[1]), found.dtype)
        rows.append(found[1] + to_host(noise))
    return constant(namespace(found).vstack(rows))


def _has_users_start(model: Any) -> bool:
    modules: list[Any] = []
    jax.tree.leaves(model, is_leaf=lambda node: modules.append(node) or False)  # type: ignore[func-returns-value]
    return any(isinstance(node, Module) and not is_ours(type(node)._start) for node in modules)


@program(mend=TOO_LARGE)
def _loss(problem: Problem, coordinates: Coordinates, x: Array) -> tuple[Array, Array, Array]:
    found, gradient = jax.value_and_grad(lambda x: problem.loss(coordinates.raw(x)), has_aux=True)(
        x
    )
    return *found, gradient


@driver(mend=TOO_LARGE)
def from_starts(
    problem: Problem, key: PRNGKeyArray | None, *, steps: int, progress: bool | None
) -> lbfgs.Path:
    """The best path from any start. It ends at the trained leaves, in natural units."""
    problem = to_host(problem)
    coordinates = Coordinates.of(problem)
    limits = lbfgs.Limits(
        coordinates.each(lambda _, role: 3 if role.positive else np.inf),
        # Shorter lengthscales take a Gram matrix away from being singular.
        coordinates.each(lambda _, role: -1 if role.positive and role.units == "x" else 0),
    )
    loss, starts = (
        for_loop(_loss, problem.padded(), coordinates),
        _starts(problem, coordinates, key),
    )
    with watching("fit", None, progress, starts) as watch:
        path = lbfgs.minimise(loss, starts, steps, limits, watch)
    return path._replace(x=natural(coordinates.raw(path.x)))
