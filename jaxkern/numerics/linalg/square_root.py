"""S^½ B from products with a positive semi-definite S, by a Chebyshev polynomial."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_POWER_STEPS = 20
_LEAST_DEGREE = 32


def _largest_eigenvalue(multiply: Callable[[Array], Array], start: Array) -> Array:
    def step(_: int, v: Array) -> Array:
        length = jnp.linalg.norm(v)
        return multiply(v / jnp.where(length == 0, 1, length))

    return jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, step, start))


def square_root_times(
    multiply: Callable[[Array], Array],
    B: Float[Array, "n k"],
    accuracy: Array,
    rounding: Array,
    max_steps: int,
) -> Float[Array, "n k"]:
    """p(S) B for a polynomial with ‖p(S)² − S‖₂ ≤ `accuracy`, or NaN if `max_steps` are too few.

    On [0, 1], √x = 2/π − (4/π) Σ Tⱼ(1 − 2x) / (4j² − 1). The series is cut after k terms, and a
    Dirichlet kernel is taken off to make p(0) = 0, so that a null space gets no noise. Then
    |p(x)² − x| ≤ 2.6 / (2k + 1)². Eigenvalues of S may be negative by `rounding`.
    """
    top = jax.lax.stop_gradient(1.5 * _largest_eigenvalue(multiply, B[:, :1]))
    accuracy, rounding = jax.lax.stop_gradient((jnp.maximum(accuracy, rounding), rounding))
    degree = jnp.maximum(jnp.ceil(jnp.sqrt(0.65 * top / accuracy)), min(_LEAST_DEGREE, max_steps))
    affordable = degree <= max_steps
    top = jnp.maximum(top, rounding * degree**2)
    correction = 1 / (2 * degree + 1) ** 2

    def step(state: tuple) -> tuple:
        j, before, now, total = state
        image = now - (2 / top) * multiply(now)
        following = jnp.where(j == 1, image, 2 * image - before)
        return j + 1, now, following, total - 2 * (1 / (4 * j**2 - 1) + correction) * following

    first = jnp.ones((), B.dtype), B, B, (1 - correction) * B
    _, _, last, total = jax.lax.while_loop(lambda s: affordable & (s[0] <= degree), step, first)
    # |Tₖ| ≤ 1 on the interval, and it soars at an eigenvalue outside.
    bounded = jnp.linalg.norm(last) <= 2 * jnp.linalg.norm(B)
    return jnp.where(affordable & bounded, (2 / math.pi) * jnp.sqrt(top) * total, jnp.nan)
