"""The saddle-point system behind each step of a constrained optimiser.

    H x − Cᵀ λ      = top
    C x + diag(d) λ = bottom

H may be singular, or indefinite away from the null space of C, and rows of C may repeat. Rows and
columns are taken to be scaled to about unit size. Only Cholesky factors are used, so success also
shows that H is positive on that null space.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxkern.numerics.linalg.cholesky import add_diagonal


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
        return jnp.isfinite(self.L[-1, -1] + jnp.sum(self.L_schur[-1:, -1:]))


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
    eps = float(jnp.finfo(H.dtype).eps)
    equality = jnp.arange(len(C)) < n_equalities
    least = regularisation * eps**0.8
    moderate = 10 * eps**0.5
    weights = 1 / (d + jnp.where(equality, moderate, least))
    L = _cholesky(H + C.T @ (weights[:, None] * C), 8 * eps * regularisation, eps)

    d_equality = jnp.sum(d[: min(n_equalities, 1)])
    share = moderate / (d_equality + moderate)
    B = solve_triangular(L, C[:n_equalities].T, lower=True)
    L_schur = _cholesky(share * (B.T @ B), 8 * eps * len(H), d_equality + 4 * eps)
    return System(H, C, d, weights, share, L, B, L_schur)


def unfactored(H: Float[Array, "n n"], A: Float[Array, "e n"]) -> System:
    """A failed system with equalities alone, for a loop to start from."""
    shapes = jax.eval_shape(lambda: factor(H, A, A[:, 0], len(A)))
    return jax.tree.map(lambda like: jnp.full(like.shape, jnp.nan, like.dtype), shapes)._replace(
        C=A
    )


def solve(
    system: System, top: Float[Array, " n"], bottom: Float[Array, " m"], passes: int
) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
    """Solve for (x, λ); each pass after the first refines away more of the regularisation."""
    H, C, d, weights, share, L, B, L_schur = system
    e = B.shape[1]

    def refine(_: int, guess: tuple[Array, Array]) -> tuple[Array, Array]:
        x, multipliers = guess
        r_top = top - H @ x + multipliers @ C
        r_bottom = bottom - C @ x - d * multipliers
        u = solve_triangular(L, r_top + (weights * r_bottom) @ C, lower=True)
        equalities = jax.scipy.linalg.cho_solve((L_schur, True), r_bottom[:e] - u @ B)
        dx = solve_triangular(L, u + share * (B @ equalities), lower=True, trans=1)
        others = weights[e:] * (r_bottom - C @ dx)[e:]
        return x + dx, multipliers + jnp.concatenate([equalities, others])

    return jax.lax.fori_loop(0, passes, refine, (jnp.zeros_like(top), jnp.zeros_like(bottom)))


def _cholesky(
    M: Float[Array, "n n"], relative: Array | float, absolute: Array | float
) -> Float[Array, "n n"]:
    shifted = add_diagonal(M, relative * jnp.abs(M) + absolute)
    return jax.lax.linalg.cholesky(shifted.T, symmetrize_input=False)


def dual_solver(
    C: Float[Array, "m n"],
    products: Float[Array, "m m"],
    d: Float[Array, " m"],
    regularisation: Float[Array, ""],
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """`solve` for H = I, given `products` = CCᵀ. A new d then costs one factor and no product."""
    L = _cholesky(products, 0.0, d + regularisation * jnp.finfo(d.dtype).eps ** 0.85)

    def solve(top: Array, bottom: Array) -> tuple[Array, Array]:
        multipliers = jax.scipy.linalg.cho_solve((L, True), bottom - C @ top)
        return top + multipliers @ C, multipliers

    return solve
