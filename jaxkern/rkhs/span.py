"""Features for the span of a few centres Z, whose products are summed over blocks of rows.

With k(Z, Z)⁻¹ = UUᵀ, the function k(·, Z) U w has the norm ‖w‖ and the values Aw at the rows, where
A = k(X, Z) U. So a kernel machine over that span is a linear one in A, which is never stored.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.frames import Schema
from jaxkern.core.parameters import checked
from jaxkern.covariance.matrices import check_like
from jaxkern.covariance.nystrom import block_size, landmark_gram, spread_rows, whitener
from jaxkern.inference.sparse import Sparse, with_points_as
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import mirror, symmetric_product
from jaxkern.observe.functionals import Rows
from jaxkern.observe.kernels import on_arrays
from jaxkern.runtime.tiles import require_automatic, stream, to_tiles


def centres_of(solver: Any, kernel: Kernel, X: Rows, schema: Schema) -> Array:
    """A user's `Sparse` as checked points with the columns of X."""
    if not isinstance(solver, Sparse):
        raise ValueError(f"solver is {solver!r}, but must be Sparse(points) or None.")
    require_automatic(jax.tree.leaves(X)[0], solver.mesh)
    points = with_points_as(checked(solver), schema).inducing_points
    return check_like(kernel, points, X, "inducing_points", "X has shape")


class Span(eqx.Module):
    """The rows X, and the features G of the centres, in the order that `spread_rows` explains."""

    kernel: Kernel
    X: Array
    G: Any
    U: Float[Array, "m m"]
    mesh: Any = eqx.field(static=True)

    def __init__(self, kernel: Kernel, X: Rows, Z: Array, mesh: Any):
        self.kernel, self.X, Z = on_arrays(kernel, X, Z[_order(len(Z))])
        self.G, self.mesh = self.kernel._features(Z), mesh
        self.U = whitener(self.kernel, self.G)

    def coefficients(self, w: Float[Array, "m p"]) -> Float[Array, "m p"]:
        """Those of the function with these weights on the features, in the order of Z."""
        return (self.U @ w)[np.argsort(_order(len(w)))]

    def summed(self, term: Callable[..., Any], rows: Array, *shared: Any) -> Any:
        """The sum over blocks of `term(k(Z, X), rows, *shared)`, with zeros for padding in both."""

        def block(known: Any, tile: Any) -> tuple[Any, None]:
            (kernel, G, shared), (X, real, rows) = known, tile
            return term(real * kernel._block(G, kernel._features(X)), rows, *shared), None

        real = jnp.ones(len(rows), rows.dtype)
        X = to_tiles(self.X, block_size(), self.mesh, "edge")
        tiles = X, *to_tiles((real, rows), block_size(), self.mesh)
        return stream(block, (self.kernel, self.G, shared), tiles, self.mesh)[0]

    def products(self, R: Float[Array, "n *r"]) -> tuple[Float[Array, "m m"], Float[Array, "m *r"]]:
        """AᵀA and AᵀR.

        Whitening the sums takes half the time of whitening each row, but their rounding then grows
        with the square of k(Z, Z)'s condition number. So it is done only where that is small.
        """
        U, K = self.U, landmark_gram(self.kernel, self.G)
        condition = jnp.linalg.norm(K) * jnp.linalg.norm(U @ U.T)
        at_the_end = jax.lax.stop_gradient(condition**2 * jnp.finfo(U.dtype).eps < 0.01)

        def term(cross: Array, R: Array, U: Array, at_the_end: Array) -> tuple[Array, Array]:
            def sums(B: Array) -> tuple[Array, Array]:
                return symmetric_product(B, B), B @ R

            return jax.lax.cond(at_the_end, sums, lambda cross: sums(U.T @ cross), cross)

        inner, outer = self.summed(term, R.reshape(len(R), -1), U, at_the_end)
        W = jnp.where(at_the_end, U, jnp.eye(len(U), dtype=U.dtype))
        return mirror(W.T @ inner @ W), (W.T @ outer).reshape(len(U), *R.shape[1:])


def _order(m: int) -> np.ndarray:
    return spread_rows(m, m, 0)
