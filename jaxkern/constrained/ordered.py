"""Newton's model for Q curves on n rows that keep their order, in O(Q·n³) and not O(Q³n³).

The unknowns are x = (Z, β, S), and the curves are F = LZ + Bβ plus a constant. The loss is linear.
The inequalities are S, then S − F plus a constant, and then the gaps between neighbouring curves.
Once S is eliminated, each row ties only neighbours together, so the system is block tridiagonal.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained import qp
from jaxkern.constrained.dense import Dense
from jaxkern.constrained.problem import (
    Local,
    Plan,
    Problem,
    Scaling,
    Sums,
    loss_goal,
    penalised_part,
    probes,
    units,
)
from jaxkern.core.arrays import namespace, to_host
from jaxkern.linalg.cholesky import column_products, regularised_factor, solve_factored, solve_lower
from jaxkern.runtime.loops import repeat_for
from jaxkern.runtime.programs import for_loop, program


@program(mend="Use fewer rows.")
def _probed(problem: Problem, x: Array, *, n: int, Q: int) -> tuple[Array, Array, Array]:
    """L, B, and the rounding error in a row of their products."""
    k, probe = n * Q, probes(len(x), n * Q, x.dtype)[0]
    chosen = np.append(np.arange(0, k, Q), np.arange(k, len(x) - k))
    V = jnp.vstack([probe, jax.nn.one_hot(chosen, len(x), dtype=x.dtype)])
    F = -jax.vmap(lambda v: jax.jvp(problem.values, (x,), (v,))[1][k : 2 * k].reshape(n, Q))(V)
    L = F[1 : n + 1, :, 0].T
    return L, F[n + 1 :].T, jnp.max(jnp.abs(F[0] - L @ probe[:k].reshape(n, Q)))


@program
def _with_slope(problem: Problem, x: Array) -> tuple[Array, Array]:
    values, pullback = jax.vjp(problem.values, x)
    return values, pullback(jnp.zeros_like(values).at[-1].set(1))[0]


class _Diagonal(NamedTuple):
    entries: Array

    def __matmul__(self, x: Array) -> Array:
        return self.entries * x


class _Rows:
    """The constraints' matrix C. Inside it, each curve is a row, and they come in their order."""

    __array_ufunc__ = None  # NumPy then leaves `λ @ C` to `__rmatmul__`

    def __init__(self, L: Float[Array, "n n"], B: Float[Array, "Q n q"], order: np.ndarray):
        self.L, self.B, self.order, self.xp = L, B[order], order, namespace(L)
        self.k = B.shape[0] * B.shape[1]

    def _curves(self, v: Array) -> Float[Array, "Q n"]:
        return v.reshape(len(self.L), -1).T[self.order]

    def _flat(self, V: Float[Array, "Q n"]) -> Array:
        return V[np.argsort(self.order)].T.ravel()

    def _unknowns(self, x: Array) -> tuple[Array, Array, Array]:
        return self._curves(x[: self.k]), x[self.k : -self.k], self._curves(x[-self.k :])

    def _groups(self, c: Array) -> tuple[Array, Array, Array]:
        """Of the three kinds of row. The gaps get zeros below and above them."""
        gaps = c[2 * self.k :].reshape(len(self.L), len(self.order) - 1).T
        first, second = (self._curves(c[i * self.k : (i + 1) * self.k]) for i in (0, 1))
        return first, second, self.xp.pad(gaps, ((1, 1), (0, 0)))

    def __matmul__(self, x: Array) -> Array:
        Z, beta, S = self._unknowns(x)
        F = Z @ self.L.T + self.B @ beta
        return self.xp.concatenate([self._flat(S), self._flat(S - F), (F[1:] - F[:-1]).T.ravel()])

    def __rmatmul__(self, c: Array) -> Array:
        first, second, gaps = self._groups(c)
        F = gaps[:-1] - gaps[1:] - second
        beta = self.xp.tensordot(F, self.B, 2)
        return self.xp.concatenate([self._flat(F @ self.L), beta, self._flat(first + second)])

    def _inverse(self, ridge: Array, w: Array, least: Array) -> Callable[[Array], Array]:
        """That of CᵀWC, with the ridge added for Z."""
        xp, L, B, (first, second, gaps) = self.xp, self.L, self.B, self._groups(w)
        own, share = first * second / (first + second), second / (first + second)
        diagonal = own + gaps[:-1] + gaps[1:]

        roots, ties = list[Array](), list[Array]()
        for q, weights in enumerate(diagonal):
            M = column_products(weights[:, None] ** 0.5 * L)
            if q:
                ties.append(solve_lower(roots[-1], L.T @ (-gaps[q, :, None] * L)))
                M -= column_products(ties[-1])
            roots.append(regularised_factor(M, least, ridge))

        def forwards(R: Array) -> Array:
            found = [solve_lower(roots[0], R[0])]
            for root, tie, right in zip(roots[1:], ties, R[1:], strict=True):
                found.append(solve_lower(root, right - tie.T @ found[-1]))
            return xp.stack(found)

        def backwards(R: Array) -> Array:
            found = [solve_lower(roots[-1], R[-1], transpose=True)]
            for root, tie, right in reversed(list(zip(roots[:-1], ties, R[:-1], strict=True))):
                found.insert(0, solve_lower(root, right - tie @ found[0], transpose=True))
            return xp.stack(found)

        pushes = gaps[..., None] * xp.pad(B[1:] - B[:-1], ((1, 1), (0, 0), (0, 0)))
        DB = own[..., None] * B + pushes[:-1] - pushes[1:]
        border, whole = forwards(L.T @ DB), xp.tensordot(B, DB, ((0, 1), (0, 1)))
        rest = whole - xp.tensordot(border, border, ((0, 1), (0, 1)))
        corner = regularised_factor(rest, least, 30 * least * whole.diagonal() + least)

        def solve(top: Array) -> Array:
            Z, beta, S = self._unknowns(top)
            Z, beta = forwards(Z + (share * S) @ L), beta + xp.tensordot(share * S, B, 2)
            beta = solve_factored(corner, beta - xp.tensordot(Z, border, 2))
            Z = backwards(Z - border @ beta)
            S = S / (first + second) + share * (Z @ L.T + B @ beta)
            return xp.concatenate([self._flat(Z), beta, self._flat(S)])

        return solve

    def factor(self, ridge: Array, d: Array, regularisation: Array) -> qp.Solve:
        """As `qp.System.of(...).solve`."""
        eps = float(np.finfo(d.dtype).eps)
        w = 1 / (d + regularisation * eps**0.8)
        inverse = self._inverse(ridge, w, 8 * eps * regularisation)

        def solve(top: Array, bottom: Array) -> tuple[Array, Array]:
            def refine(guess: tuple[Array, Array]) -> tuple[Array, Array]:
                x, pushes = guess
                miss = bottom - self @ x - d * pushes
                dx = inverse(top - ridge * penalised_part(x, self.k) + (pushes + w * miss) @ self)
                return x + dx, pushes + w * (miss - self @ dx)

            return repeat_for(2, refine, (0 * top, 0 * bottom))

        return solve


@dataclasses.dataclass(frozen=True)
class Ordered(Dense):
    """The `Method` for curves on n rows, with their numbers from the lowest to the highest.

    Its steps are those of `Dense`.
    """

    n: int
    order: tuple[int, ...]

    def _local(self, problem: Problem, at: Any, x: Array, multipliers: Array) -> Local:
        L, B, rounding = to_host(_probed(problem, x, n=self.n, Q=len(self.order)))
        (values, slope), xp = at(x), namespace(x)
        (c, loss), k, order = problem.split(values), problem.sizes.penalised, np.array(self.order)
        size, reach = xp.sqrt((L**2).sum() / len(L)), xp.sqrt((B**2).mean(axis=(0, 1)))
        size = xp.where(size > 0, size, 1)
        free = size * xp.append(1 / xp.where(reach > 0, reach, 1), xp.ones(k, x.dtype))
        J = _Rows(L, B, order)
        # The data's size is that of the residuals, which an offset in y does not change.
        residuals = c[k : 2 * k] - c[:k]
        unit, columns = units(problem, x, free, 0 * x[None], slope, -abs(residuals) / size)
        C = _Rows(L / size, B * columns[k:-k] / size, order)
        scales = Scaling(size + 0 * c, columns, rounding + 0 * c, namespace(c).arange(len(c)) >= k)
        terms = abs(B @ x[k:-k]).max() + abs(x[-k:]).max()
        goal = loss_goal(x, problem, unit, columns, loss, slope, rounding * len(L) ** 0.5 + 0 * x)

        def plan(rows: Array, softness: Array, damping: Array, _: Array) -> Plan:
            H: Any = _Diagonal(goal.ridge * penalised_part(xp.ones_like(x), k))
            model = qp.Quadratic(H, goal.g, C, c / rows, softness)  # type: ignore[arg-type]
            d, pushes, _ = qp.solve(model, 0, factor=functools.partial(C.factor, goal.ridge))
            active = qp.active_set(c / rows + C @ d, pushes, 0)
            return Plan(d, C @ d, pushes, qp.length(pushes), active, 0 * unit, lambda _: 0 * d)

        return Local(c, scales, Sums(J @ x, terms + 0 * c, multipliers @ J), goal, plan)

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        return functools.partial(self._local, problem, for_loop(_with_slope, problem))
