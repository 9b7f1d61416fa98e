"""Derivatives of a fit in its data, by the implicit function theorem at the optimum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.errors import is_traced
from jaxkern.fitting.coordinates import Coordinates
from jaxkern.fitting.problem import Problem
from jaxkern.numerics.optimise import lbfgs
from jaxkern.numerics.optimise.implicit import Optimum, differentiable
from jaxkern.numerics.poison import undefined_at


class _Stationary(Optimum):
    """The conditions on (x, loss) at a minimum."""

    problem: Problem
    coordinates: Coordinates

    def _loss(self, x: Array) -> Array:
        return self.problem.loss(self.coordinates.raw(x))[0]

    def conditions(self, point: tuple[Array, Array]) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self._loss)(point[0])
        return gradient, point[1] - value

    def solve(self, point: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        # A column at a time, so that memory is that of a few gradients.
        x, slope = point[0], jax.grad(self._loss)
        H = jax.lax.map(lambda v: jax.jvp(slope, (x,), (v,))[1], jnp.eye(len(x), dtype=x.dtype))
        # Along a direction that changes nothing, such as c·k's two variances, x stays put.
        dx = jnp.linalg.pinv(H, rtol=np.finfo(x.dtype).eps ** 0.7, hermitian=True) @ right[0]
        return dx, right[1] + slope(x) @ dx


@jax.custom_jvp
def _ending_at(value: Float[Array, ""], losses: Array, earlier: Array) -> Array:
    return losses


@_ending_at.defjvp
def _ending_at_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    change = jnp.broadcast_to(tangents[0], primals[1].shape)
    return _ending_at(*primals), undefined_at(primals[2], change)


def with_derivatives(path: lbfgs.Path, problem: Problem, coordinates: Coordinates) -> lbfgs.Path:
    """The path, whose end moves with the problem. The losses before its end have no derivative."""
    if not is_traced(path):
        return path
    optimum = _Stationary(problem, coordinates)
    x, value = differentiable(optimum, (path.x, path.value), path.converged)
    earlier = np.arange(len(path.losses)) < path.steps - 1
    return path._replace(x=x, value=value, losses=_ending_at(value, path.losses, earlier))
