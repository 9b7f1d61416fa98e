"""Pairs a ≥ 0, b ≥ 0, a·b = 0, as one equality each.

No point that meets such a pair has independent active constraints, so Newton's method cannot be
given the three as they are. Fischer and Burmeister's φ = a + b − √(a² + b²) is zero exactly where
they hold, and lies between 0.58 and 3.42 times min(a, b). So a pair is judged by min(a, b).

The problem's last 2p inequalities are a and then b.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.constrained.problem import Problem, Sizes, probes
from jaxkern.constrained.qp import violation
from jaxkern.core.arrays import namespace
from jaxkern.runtime.programs import program


def _sides(c: Float[Array, " m"], p: int) -> Float[Array, "2 p"]:
    return c[len(c) - 2 * p :].reshape(2, p)


class _Paired(eqx.Module):
    """φ for each pair, and then the problem's other values."""

    problem: Problem
    weights: Float[Array, "2 p"]

    def __call__(self, x: Array) -> Array:
        values, p = self.problem.values(x), self.weights.shape[1]
        c, _ = self.problem.split(values)
        sides = self.weights * _sides(c, p)
        # φ is its gradient times (a, b). Holding that gradient drops only φ's own curvature, which
        # has no bound near the corner and no effect at a solution.
        held = jax.lax.stop_gradient(sides)
        radius = jnp.sqrt(jnp.sum(held**2, axis=0))
        phi = jnp.sum(jnp.where(radius > 0, 1 - held / radius, 1) * sides, axis=0)
        return jnp.concatenate([phi, c[: len(c) - 2 * p], values[len(c) :]])


@program
def measured(problem: Problem, x: Array, *, p: int) -> tuple[Array, Float[Array, "2 p"]]:
    """The constraints at x, and weights that make each pair's sides alike in value and slope."""

    def along(v: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: problem.split(problem.values(x))[0], (x,), (v,))

    V = probes(len(x), problem.sizes.penalised or len(x), x.dtype)
    c, slopes = jax.vmap(along, out_axes=(None, 0))(V)  # type: ignore[arg-type]
    sizes = _sides(abs(c) + abs(slopes).mean(axis=0), p)
    # A side that has cancelled to rounding error is not in smaller units than its fellows.
    sizes += jnp.finfo(x.dtype).eps ** 0.5 * sizes.max(axis=1, keepdims=True)
    return c, jnp.where((sizes > 0).all(axis=0), sizes.min(axis=0) / sizes, 1)


def paired(problem: Problem, weights: Float[Array, "2 p"]) -> Problem:
    """The problem with an equality for each pair, in the first rows."""
    sizes = Sizes(problem.sizes.penalised, weights.shape[1] + problem.sizes.equalities)
    return Problem(_Paired(problem, weights), problem.penalty, sizes, paired=True)


def misses(c: Float[Array, " m"], e: int, p: int) -> Float[Array, " m-p"]:
    """By how much each equality, inequality and pair fails to hold."""
    ordinary = violation(c[: len(c) - 2 * p], e)
    return abs(namespace(c).append(ordinary, _sides(c, p).min(axis=0)))
