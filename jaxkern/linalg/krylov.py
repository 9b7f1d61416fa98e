"""Solves, logarithms and square roots of a matrix that is known only by its products."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import namespace
from jaxkern.runtime.loops import TRUE, int32, repeat_while, select

# log λ = ∫ t/(1 + t) − t/(λ + t) d(log t). The integrand's poles are π from the real line, so the
# trapezoidal rule's error is exp(−2π²/step): 4e-12.
_STEP = 0.75
_SHIFTS = np.exp(_STEP * np.arange(-56, 57))[:, None]


class _Quadrature(NamedTuple):
    """e₁ᵀ(T + t)⁻¹e₁ at each shift t, for the Lanczos matrix T that CG's coefficients define.

    T = LDLᵀ with pivots 1/αⱼ. The pivots of T + t exceed those by `excess`, whose recurrence has
    only positive terms. So T is never stored, and no eigenvalue problem is solved.
    """

    excess: Float[Array, "t k"]
    weight: Float[Array, "t k"]
    resolvent: Float[Array, "t k"]

    def extended(self, alpha: Array, beta: Array) -> "_Quadrature":
        ratio = 1 / (1 + alpha * self.excess)
        return _Quadrature(
            _SHIFTS.astype(alpha.dtype) + beta * self.excess * ratio,
            self.weight * beta * ratio**2,
            self.resolvent + self.weight * alpha * ratio,
        )

    def logarithm(self) -> Float[Array, " k"]:
        """e₁ᵀ log(T) e₁."""
        t = _SHIFTS.astype(self.resolvent.dtype)
        return _STEP * jnp.sum(t / (1 + t) - t * self.resolvent, axis=0)


class Iterate(NamedTuple):
    """An approximate solution of CA = B, with its residual R = B − CA and each column's RᵀP⁻¹R.

    The solution may be any pytree that is linear in A.
    """

    solution: Any
    residual: Float[Array, "n *k"]
    energy: Float[Array, "*k"]


class Conjugate(NamedTuple):
    """The state of conjugate gradients, for one vector or for columns side by side."""

    now: Iterate
    direction: Any  # shaped as the solution is
    first_energy: Float[Array, "*k"]
    active: Bool[Array, "*k"]
    steps: Int[Array, ""]
    quadrature: _Quadrature | None = None

    @classmethod
    def from_guess(cls, guess: Any, b: Float[Array, " n"]) -> Self:
        """Step −1 goes from zero to the guess. Finding its residual then compiles nothing more."""
        zero: Any = b.dtype.type(0)
        origin = Iterate(jax.tree.map(lambda leaf: 0 * leaf, guess), b, zero)
        return cls(origin, guess, zero, TRUE, int32(-1))

    def run(
        self,
        multiply: Callable[[Any], tuple[Array, Array]],
        precondition: Callable[[Any, Array], tuple[Iterate, Any]],
        enough: Callable[[Iterate, Array], Array],
        max_steps: int,
    ) -> "Conjugate":
        """Iterate, on the host or under a trace.

        Args:
            multiply: From a direction d: Cd and the curvature dᵀCd.
            precondition: From a solution and its residual: their `Iterate`, and P⁻¹R.
            enough: From an iterate and the first energy: which columns stop, for good. A column
                also stops where C or P proves not to be positive.
            max_steps: The limit on steps.
        """

        def plus(u: Any, weight: Array, v: Any) -> Any:
            return jax.tree.map(lambda a, b: a + weight * b, u, v)

        def step(last: Conjugate) -> Conjugate:
            (solution, residual, energy), to_guess = last.now, last.steps < 0
            image, curvature = multiply(last.direction)
            xp, moves = namespace(curvature), last.active & (curvature > 0) & (energy > 0)
            alpha = select(to_guess, 1, xp.where(moves, energy / curvature, 0))
            now, Z = precondition(plus(solution, alpha, last.direction), residual - alpha * image)
            beta = xp.where(moves, now.energy / energy, 0)

            first_energy = select(to_guess, now.energy, last.first_energy)
            active = (moves | to_guess) & ~enough(now, first_energy)
            direction = plus(Z, beta, last.direction)
            quadrature = last.quadrature and last.quadrature.extended(alpha, beta)
            return Conjugate(now, direction, first_energy, active, last.steps + 1, quadrature)

        start: Conjugate = self
        return repeat_while(lambda s: (s.steps < max_steps) & s.active.any(), step, start)


class Run(NamedTuple):
    """What `conjugate_gradients` returns."""

    solution: Float[Array, "n k"]
    residual: Float[Array, "n k"]  # B − CA from a fresh product, not from the recurrence
    finished: Bool[Array, " k"]  # whether the column met its rule before the steps ran out
    steps: Int[Array, ""]
    log_form: Float[Array, " k"]  # wᵀ log(P^-½ C P^-½) w, with w = P^-½ b


def conjugate_gradients(
    multiply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    B: Float[Array, "n k"],
    enough: Callable[[Iterate, Array], Bool[Array, " k"]],
    max_steps: int,
) -> Run:
    """Solve CA = B from zero, where `multiply` applies C and `precondition` applies P⁻¹."""

    def along(direction: Array) -> tuple[Array, Array]:
        image = multiply(direction)
        return image, jnp.sum(direction * image, axis=0)

    def at(A: Array, R: Array) -> tuple[Iterate, Array]:
        Z = precondition(R)
        return Iterate(A, R, jnp.sum(R * Z, axis=0)), Z

    shifts = jnp.broadcast_to(_SHIFTS.astype(B.dtype), (len(_SHIFTS), B.shape[1]))
    quadrature = _Quadrature(shifts, jnp.ones_like(shifts), jnp.zeros_like(shifts))
    first, Z = at(jnp.zeros_like(B), B)
    start = Conjugate(first, Z, first.energy, ~enough(first, first.energy), int32(0), quadrature)
    end: Any = start.run(along, at, enough, max_steps)
    A, log_form = end.now.solution, first.energy * end.quadrature.logarithm()
    return Run(A, B - multiply(A), enough(end.now, first.energy), end.steps, log_form)


def within(tol: float, B: Float[Array, "n k"]) -> Callable[[Iterate, Array], Array]:
    """The rule that the residual has fallen to `tol` of B, in the plain norm and in that of P⁻¹.

    The second sees an error in the small eigenvalues, which a large offset in B hides from the
    first. The margin leaves room for the recurrence to drift from the true residual.
    """
    share, squares = (0.9 * tol) ** 2, jnp.sum(B**2, axis=0)

    def enough(now: Iterate, first_energy: Array) -> Array:
        plain = jnp.sum(now.residual**2, axis=0) <= share * squares
        return plain & (jnp.abs(now.energy) <= share * first_energy)

    return enough


# S^½ B from products with a positive semi-definite S, by a Chebyshev polynomial.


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
