"""The dual of the soft-margin classifier, in memory that is linear in its n variables.

    minimise ½ βᵀKβ − yᵀβ   subject to   Σβ = 0   and   lower ≤ β ≤ upper

With the score s = y − Kβ, β is optimal when no variable that can rise has a higher score than one
that can fall. Each step solves for a working set of variables by sequential minimal optimisation,
and then evaluates only the rows of K whose variables moved.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.precision import matmul
from jaxkern.linalg.cholesky import add_diagonal, lower_factor, solve_factored, unless_zero
from jaxkern.runtime.tiles import on_cpu

WORKING = 1024  # variables in a working set
_NEWTON = 256  # of those, the most in a Newton step
_RESTARTS = 4  # from fresh scores; any more would only chase rounding errors


class Bounds(NamedTuple):
    """The bounds on β, with lower ≤ 0 ≤ upper."""

    lower: Float[Array, " n"]
    upper: Float[Array, " n"]

    def part(self, rows: Array) -> "Bounds":
        """The bounds of some of the variables."""
        return Bounds(self.lower[rows], self.upper[rows])

    def free(self, beta: Array) -> Bool[Array, " n"]:
        """Which variables are at neither bound."""
        return (beta > self.lower) & (beta < self.upper)

    def movable(self, beta: Array, score: Array) -> tuple[Array, Array]:
        """The scores of the variables that can rise, and of those that can fall."""
        rising = jnp.where(beta < self.upper, score, -jnp.inf)
        return rising, jnp.where(beta > self.lower, score, jnp.inf)

    def gap(self, beta: Array, score: Array) -> Float[Array, ""]:
        """The largest violation of optimality, which is zero or less at the optimum."""
        rising, falling = self.movable(beta, score)
        return jnp.max(rising) - jnp.min(falling)


class Dual(NamedTuple):
    """An iterate, its scores y − Kβ, and the number of working sets solved so far."""

    beta: Float[Array, " n"]
    score: Float[Array, " n"]
    steps: Int[Array, ""]


def solve_on_face(K: Float[Array, "n n"], free: Bool[Array, " n"], r: Array) -> Array:
    """The d that minimises ½ dᵀKd − rᵀd, sums to zero and moves only the free variables.

    A ridge of the size of K's rounding error stands in for the rank that repeated rows take away.
    """
    mask = free.astype(K.dtype)
    weights = mask / jnp.maximum(jnp.sum(mask), 1)

    def project(v: Array) -> Array:
        return mask * (v - matmul(weights, v))

    means = matmul(K, weights)
    centred = K - means[:, None] - means + matmul(weights, means)
    trace = matmul(mask, jnp.diagonal(K))
    trace = jnp.where(trace > 0, trace, 1)
    # The constant direction, which centring removed, gets a curvature of its own.
    A = jnp.outer(mask, mask) * (centred + trace * jnp.max(weights) ** 2)
    A = add_diagonal(A, jnp.where(free, 4 * jnp.finfo(K.dtype).eps * trace, 1))
    return project(solve_factored(lower_factor(A), project(r)))


def _move(bounds: Bounds, beta: Array, direction: Array, length: Array) -> tuple[Array, Array]:
    """Go `length` along `direction` or as far as the bounds allow, and say how far that was."""
    wall = jnp.where(direction > 0, bounds.upper, bounds.lower)
    room = jnp.where(direction == 0, jnp.inf, (wall - beta) / direction)
    length = jnp.minimum(length, jnp.min(room))
    # A variable within rounding of its bound must land on it, or it would count as free.
    arrived = room <= length * (1 + 8 * jnp.finfo(beta.dtype).eps)
    return jnp.where(arrived, wall, beta + length * direction), length


def _largest(values: Float[Array, " n"]) -> Int[Array, ""]:
    """Where a value is largest, but for its last bits. Unlike `argmax`, XLA vectorises it."""
    if not on_cpu():
        return jnp.argmax(values)
    kind: Any = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(values, kind)
    ordered = jnp.where(bits < 0, bits ^ jnp.iinfo(kind).max, bits)
    return jnp.max(ordered & -WORKING | jnp.arange(len(values), dtype=kind)) & WORKING - 1


def _pair_steps(
    K: Array, bounds: Bounds, beta: Array, score: Array, tol: Array
) -> tuple[Array, Array]:
    """Move one pair at a time: the worst violator, and the partner that gains most with it."""
    diagonal, index = jnp.diagonal(K), jnp.arange(len(K))
    flat = unless_zero(jnp.finfo(K.dtype).eps * jnp.max(diagonal))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        beta, score, _, count = state
        rising, falling = bounds.movable(beta, score)
        i = _largest(rising)
        slope = jnp.maximum(rising[i] - falling, 0)
        j = _largest(slope**2 / jnp.maximum(diagonal[i] + diagonal - 2 * K[i], flat))
        pair, signs = jnp.stack([i, j]), jnp.array([1, -1], K.dtype)
        curvature = jnp.maximum(diagonal[i] + diagonal[j] - 2 * K[i, j], flat)
        moved, length = _move(bounds.part(pair), beta[pair], signs, slope[j] / curvature)
        beta = jnp.where(index == i, moved[0], jnp.where(index == j, moved[1], beta))
        return beta, score - length * (K[i] - K[j]), jnp.max(slope), count + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, _, gap, count = state
        return (gap > tol) & (count < 8 * len(K))

    first: tuple[Array, ...] = beta, score, bounds.gap(beta, score), jnp.asarray(0)
    beta, score, _, _ = jax.lax.while_loop(unfinished, step, first)
    return beta, score


def _newton_steps(K: Array, bounds: Bounds, beta: Array, score: Array, wanted: Array) -> Array:
    """Minimise over the free variables at once, holding each one that meets a bound.

    Where K is ill-conditioned, this does the work of millions of pair steps.
    """
    rows = jnp.argsort(~bounds.free(beta))[:_NEWTON]
    K, bounds = K[rows[:, None], rows], bounds.part(rows)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        beta, score, _ = state
        free = bounds.free(beta)
        direction = solve_on_face(K, free, score)
        change = matmul(K, direction)
        slope, curvature = matmul(score, direction), matmul(direction, change)
        moved, length = _move(bounds, beta, direction, slope / jnp.maximum(curvature, 0))
        usable = (slope > 0) & jnp.isfinite(length) & (jnp.sum(free) > 1)
        blocked = usable & (jnp.sum(bounds.free(moved)) < jnp.sum(free))
        return jnp.where(usable, moved, beta), score - length * change, blocked

    first = beta[rows], score[rows], wanted
    moved, _, _ = jax.lax.while_loop(lambda state: state[-1], step, first)
    return beta.at[rows].set(moved)


def _working_set(bounds: Bounds, dual: Dual, chosen_at: Array) -> tuple[Array, Array]:
    """Half the worst violators; then the free variables and the latest, which stops zigzags."""
    n = len(dual.beta)
    if n <= WORKING:
        return jnp.arange(n), chosen_at
    rising, falling = bounds.movable(dual.beta, dual.score)
    middle = (jnp.max(rising) + jnp.min(falling)) / 2
    # XLA has a fast top_k for float32 alone, and distances from the middle survive that cast.
    violations = jnp.stack([rising - middle, middle - falling]).astype(jnp.float32)
    worst = jax.lax.top_k(violations, WORKING // 4)[1].reshape(-1)
    chosen_at = chosen_at.at[worst].set(dual.steps)
    age = (dual.steps - chosen_at).astype(jnp.float32)
    priority = 1 / (1 + age) + bounds.free(dual.beta) + 2 * (age == 0)
    return jax.lax.top_k(priority, WORKING)[1], chosen_at


def _sparse_product(block: Callable[..., Array], n: int, rows: Array, weights: Array) -> Array:
    """K[:, rows] @ weights, at a cost in proportion to the weights that are not zero."""
    size = min(32 if on_cpu() else 256, len(rows))
    places = jnp.pad(jnp.argsort(weights == 0), (0, size), constant_values=len(rows))
    rows, padded = jnp.append(rows, rows[0]), jnp.append(weights, 0)

    def add(i: Array, total: Array) -> Array:
        some = places[i * size + jnp.arange(size)]
        return total + matmul(padded[some], block(rows[some], slice(None)))

    batches = -(-jnp.count_nonzero(weights) // size)
    return jax.lax.fori_loop(0, batches, add, jnp.zeros(n, weights.dtype))


class _Sweep(NamedTuple):
    dual: Dual
    chosen_at: Int[Array, " n"]  # the last step at which each variable was a worst violator
    worthwhile: Bool[Array, ""]


def solve_dual(K: Any, y: Float[Array, " n"], bounds: Bounds, tol: Array, max_steps: Array) -> Dual:
    """Solve the dual until `bounds.gap` is at most `tol`. The scores returned are computed afresh.

    Args:
        K: The matrix, if it has at most `WORKING` rows. Otherwise a function `K(rows, columns)`
            that gives a part of it, from index arrays or slices.
        y: The labels, −1 or 1.
        bounds: The bounds.
        tol: The largest gap to accept.
        max_steps: The most working sets to solve.
    """
    n = len(y)

    def product(rows: Array, weights: Array) -> Array:
        return matmul(K, weights) if n <= WORKING else _sparse_product(K, n, rows, weights)

    def unfinished(dual: Dual) -> Array:
        return (bounds.gap(dual.beta, dual.score) > tol) & (dual.steps < max_steps)

    def step(sweep: _Sweep) -> _Sweep:
        dual = sweep.dual
        rows, chosen_at = _working_set(bounds, dual, sweep.chosen_at)
        block, part = K if n <= WORKING else K(rows, rows), bounds.part(rows)
        before, score = dual.beta[rows], dual.score[rows]
        # The other variables will move too, so solving for these exactly would be wasted.
        target = jnp.maximum(0.5 * tol, 0.1 * part.gap(before, score) * (n > WORKING))
        after, score = _pair_steps(block, part, before, score, target)
        after = _newton_steps(block, part, after, score, part.gap(after, score) > 2 * target)
        score = dual.score - product(rows, after - before)
        beta = dual.beta.at[rows].set(after)
        rounding = jnp.finfo(y.dtype).eps * jnp.linalg.norm(beta) * jnp.max(jnp.diagonal(block))
        worthwhile = jnp.any(after != before) & (bounds.gap(beta, score) > rounding)
        return _Sweep(Dual(beta, score, dual.steps + 1), chosen_at, worthwhile)

    def run(state: tuple[Dual, Any]) -> tuple[Dual, Any]:
        dual, restarts_left = state
        first = _Sweep(dual, jnp.full(n, -n, jnp.int32), jnp.asarray(True))
        dual = jax.lax.while_loop(lambda s: unfinished(s.dual) & s.worthwhile, step, first).dual
        dual = dual._replace(score=y - product(jnp.arange(n), dual.beta))
        return dual, (restarts_left - 1) * unfinished(dual)

    start = Dual(jnp.zeros_like(y), y, jnp.zeros((), jnp.int32))
    dual, _ = jax.lax.while_loop(lambda s: s[-1] > 0, run, (start, _RESTARTS * unfinished(start)))
    return dual
