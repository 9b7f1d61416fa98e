"""Penalised nonlinear least squares: minimise ‖r(x)‖² + ridge·‖x[:k]‖².

Steps come from a QR factorisation, because a small ridge makes the normal equations lose half the
digits. They are Newton's where its Hessian is safely positive, and Gauss-Newton's elsewhere.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from jaxkern.core.precision import default_tolerance
from jaxkern.optimise import implicit, newton
from jaxkern.optimise.implicit import unless_ran_away
from jaxkern.runtime.jaxprs import is_affine
from jaxkern.runtime.loops import select
from jaxkern.runtime.programs import applied, for_loop
from jaxkern.runtime.status import Report

Residuals = Callable[[Array], Array]


class _Factors(NamedTuple):
    """Half the Hessian as RᵀMR, where M = I + R⁻ᵀSR⁻¹ holds the residuals' own curvature S."""

    J: Float[Array, "m n"]
    R: Float[Array, "n n"]
    M: Float[Array, "n n"]


def _factor(
    residuals: Residuals, x: Array, k: int, ridge: Array, damping: Array | float, affine: bool
) -> _Factors:
    J, penalised = jax.jacfwd(residuals)(x), jnp.arange(len(x)) < k
    # The penalised unknowns share one scale, so that damping favours a small norm.
    squares = jax.lax.stop_gradient(jnp.sum(J**2, axis=0))
    squares = jnp.where(penalised, jnp.max(squares[:k], initial=0), squares)
    # A floor keeps rounding out of the step, but would swamp a tiny ridge that does so itself.
    eps, own = jnp.finfo(x.dtype).eps, ridge * penalised
    weights = own + (damping + eps * (own < eps**1.5 * squares)) * squares
    weights = jnp.where(weights > 0, weights, 1)
    R = jnp.linalg.qr(jnp.vstack([J, jnp.diag(jnp.sqrt(weights))]), mode="r")
    M = jnp.eye(len(x), dtype=x.dtype)
    if not affine:
        # Off the floor of a narrow valley, r is mostly what the next step will remove.
        r = residuals(x)
        r -= J @ cho_solve((R, False), r @ J + ridge * penalised * x)
        S = jax.hessian(lambda x: r @ residuals(x))(x)
        M += solve_triangular(R, solve_triangular(R, S, trans=1).T, trans=1)
    return _Factors(J, R, M)


class _Reached(NamedTuple):
    x: Float[Array, " n"]
    r: Float[Array, " m"]
    value: Float[Array, ""]


class _Squares(eqx.Module):
    """The objective. Its residual is the Newton decrement, relative to √objective."""

    residuals: Residuals
    ridge: Float[Array, ""]
    k: int = eqx.field(static=True)
    affine: bool = eqx.field(static=True)

    def objective(self, x: Array, r: Array) -> Array:
        return r @ r + self.ridge * jnp.sum(x[: self.k] ** 2)

    def model(self, x: Array, damping: Array) -> tuple[newton.Expansion, Any]:
        damping *= jnp.minimum(1e6 * damping, 1)  # the last decades pass twice as fast
        J, R, M = _factor(self.residuals, x, self.k, self.ridge, damping, self.affine)
        r, eps = self.residuals(x), float(jnp.finfo(x.dtype).eps)
        value = self.objective(x, r)
        u = whitened = solve_triangular(R, r @ J + self.ridge * x.at[self.k :].set(0), trans=1)
        if not self.affine:
            L = jnp.linalg.cholesky(M)
            u = jnp.where(jnp.all(jnp.diag(L) > 0.1), cho_solve((L, True), whitened), whitened)
        d = -solve_triangular(R, u)

        rounding = self._rounding(x, r, J, value)
        scale = jnp.sqrt(value) + 10 * rounding / default_tolerance(x.dtype)
        decrement = jnp.maximum(whitened @ u, 0)
        residual = jnp.sqrt(decrement) / jnp.where(scale > 0, scale, 1)
        roundoff = 10 * eps * value + rounding * (2 * jnp.linalg.norm(r) + rounding)
        return newton.Expansion(value, -2 * decrement, residual, roundoff), (x, d, r, J, R)

    def _rounding(self, x: Array, r: Array, J: Array, value: Array) -> Array:
        # Large coefficients cancel inside r, out of J's sight, so that rounding is measured, over a
        # step too short to bend. Only a small amount of it is an excuse.
        eps = float(jnp.finfo(x.dtype).eps)
        tiny = eps**0.75 * x.at[self.k :].set(0)
        measured = jnp.linalg.norm(self.residuals(x + tiny) - r - J @ tiny)
        terms = jnp.linalg.norm(jnp.abs(J) @ jnp.abs(x))
        excuse = eps**0.25 * jnp.sqrt(value) + eps**0.5 * terms
        return 10 * eps * terms + jnp.fmin(measured, excuse)

    def _at(self, x: Array) -> _Reached:
        r = self.residuals(x)
        return _Reached(x, r, self.objective(x, r))

    def arc(self, step: Any, t: Array) -> tuple[Array, Array]:
        x, d, r, J, R = step

        # A small ridge makes a narrow, curved valley: undo the step's miss, again and again.
        def correct(state: tuple[Any, _Reached]) -> tuple[Any, _Reached]:
            turns_left, last = state
            bent = self._at(last.x - cho_solve((R, False), (last.r - r - t * (J @ d)) @ J))
            is_near = jnp.sum((R @ (bent.x - last.x)) ** 2) < 4 * last.value
            better = (bent.value < last.value) & is_near
            goes_on = better & (bent.value < 0.99 * last.value)
            return (turns_left - 1) * goes_on, select(better, bent, last)

        reached = self._at(x + t * d)
        if not self.affine:
            _, reached = jax.lax.while_loop(lambda state: state[0] > 0, correct, (12, reached))
        return reached.x, reached.value


def minimise(
    residuals: Residuals,
    start: Float[Array, " n"],
    k: int,
    ridge: Float[Array, ""],
    tol: Array | float,
    max_steps: Array | int,
    watch: Callable[[Any], None] | None = None,
) -> tuple[Float[Array, " n"], Report]:
    """Find a local minimum, for residuals that are a callable pytree."""
    problem = _Squares(residuals, ridge, k, is_affine(residuals, start))
    damping = 0.0 if problem.affine else 1e-4
    x, report = newton.minimise(
        problem, start, tol, max_steps, damping=damping, least_damping=5e-11, watch=watch
    )
    if problem.affine:
        return x, report
    return x, unless_ran_away(report, for_loop(applied, residuals), x, start, k)


class LeastSquaresOptimum(implicit.Optimum):
    """Stationarity in x.

    Attributes:
        gradient: The gradient of half the penalised norm, whose parameters may move it away from
            ½‖x[:k]‖².
    """

    gradient: Callable[[Array], Array]
    residuals: Residuals
    ridge: Float[Array, ""]
    k: int = eqx.field(static=True)

    def conditions(self, point: Array) -> Array:
        r, pullback = jax.vjp(self.residuals, point)
        return pullback(r)[0] + self.ridge * self.gradient(point)

    def solve(self, point: Array, right: Array) -> Array:
        affine = is_affine(self.residuals, point)
        _, R, M = _factor(self.residuals, point, self.k, self.ridge, 0.0, affine)
        hessian_times = jax.linearize(self.conditions, point)[1]

        def inverse(v: Array) -> Array:
            return solve_triangular(R, jnp.linalg.solve(M, solve_triangular(R, v, trans=1)))

        def refined(matvec: Callable[[Array], Array], v: Array) -> Array:
            first = inverse(v)
            return first + inverse(v - matvec(first))

        return jax.lax.custom_linear_solve(hessian_times, right, refined, symmetric=True)
