"""The saddle-point system behind each step of a constrained optimiser.

    H x − Cᵀ λ      = top
    C x + diag(d) λ = bottom

H may be singular, or indefinite away from the null space of C, and rows of C may repeat. Rows and
columns are taken to be scaled to about unit size. Only Cholesky factors are used, so success also
shows that H is positive on that null space.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import namespace
from jaxkern.linalg.cholesky import (
    column_products,
    lower_factor,
    plus_diagonal,
    solve_factored,
    solve_lower,
)
from jaxkern.runtime.loops import repeat_for


class System(NamedTuple):
    """A system, and the factors of a slightly regularised copy of it."""

    H: Float[Array, "n n"]
    C: Float[Array, "m n"]
    d: Float[Array, " m"]
    weights: Float[Array, " m"]
    share: Float[Array, ""]
    L: Float[Array, "n n"]
    B: Float[Array, "n e"]
    L_schur: Float[Array, "e e"]

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether both factorisations succeeded."""
        return namespace(self.L).isfinite(self.L[-1, -1] + self.L_schur[-1:, -1:].sum())


def factor(
    H: Float[Array, "n n"],
    C: Float[Array, "m n"],
    d: Float[Array, " m"],
    n_equalities: int,
    regularisation: Float[Array, ""] | float = 1.0,
) -> System:
    """Factorise the system. The first `n_equalities` entries of `d` must be equal.

    A row is eliminated by adding CᵢᵀCᵢ/dᵢ to H, which drowns H as dᵢ nears zero. So an equality
    enters with a moderate weight only, and a Schur complement enforces the rest of it.
    """
    eps = float(np.finfo(H.dtype).eps)
    equality = (np.arange(len(C)) < n_equalities).astype(H.dtype)
    least = regularisation * eps**0.8
    moderate = 10 * eps**0.5
    weights = 1 / (d + equality * moderate + (1 - equality) * least)
    L = _cholesky(H + column_products(weights[:, None] ** 0.5 * C), 8 * eps * regularisation, eps)

    d_equality = d[: min(n_equalities, 1)].sum()
    share = moderate / (d_equality + moderate)
    B = solve_lower(L, C[:n_equalities].T)
    L_schur = _cholesky(share * column_products(B), 8 * eps * len(H), d_equality + 4 * eps)
    return System(H, C, d, weights, share, L, B, L_schur)


def unfactored(H: Float[Array, "n n"], A: Float[Array, "e n"]) -> System:
    """A failed system with equalities alone, for a loop to start from."""
    (e, n), nan = A.shape, H.dtype.type(np.nan)
    blank = functools.partial(namespace(H).broadcast_to, nan)
    return System(H, A, blank((e,)), blank((e,)), nan, blank((n, n)), blank((n, e)), blank((e, e)))


def solve(
    system: System, top: Float[Array, " n"], bottom: Float[Array, " m"], passes: int
) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
    """Solve for (x, λ); each pass after the first refines away more of the regularisation."""
    H, C, d, weights, share, L, B, L_schur = system
    e, xp = B.shape[1], namespace(L, top, bottom)

    def refine(guess: tuple[Array, Array]) -> tuple[Array, Array]:
        x, multipliers = guess
        r_top = top - H @ x + multipliers @ C
        r_bottom = bottom - C @ x - d * multipliers
        u = solve_lower(L, r_top + (weights * r_bottom) @ C)
        equalities = solve_factored(L_schur, r_bottom[:e] - u @ B)
        dx = solve_lower(L, u + share * (B @ equalities), transpose=True)
        others = weights[e:] * (r_bottom[e:] - C[e:] @ dx)
        return x + dx, multipliers + xp.concatenate([equalities, others])

    return repeat_for(passes, refine, (xp.zeros_like(top), xp.zeros_like(bottom)))


def _cholesky(
    M: Float[Array, "n n"], relative: Array | float, absolute: Array | float
) -> Float[Array, "n n"]:
    return lower_factor(plus_diagonal(M, relative * abs(M.diagonal()) + absolute))


def dual_solver(
    C: Float[Array, "m n"],
    products: Float[Array, "m m"],
    d: Float[Array, " m"],
    regularisation: Float[Array, ""],
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """`solve` for H = I, given `products` = CCᵀ. A new d then costs one factor and no product."""
    L = _cholesky(products, 0.0, d + regularisation * np.finfo(d.dtype).eps ** 0.85)

    def solve(top: Array, bottom: Array) -> tuple[Array, Array]:
        multipliers = solve_factored(L, bottom - C @ top)
        return top + multipliers @ C, multipliers

    return solve
